"""What the server says about itself: its models, tokenizer, health, metrics, log and traces."""
