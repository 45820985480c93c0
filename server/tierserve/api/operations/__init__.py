"""Operating the server: routes for its health, models and tokenizer, and its metrics, log and traces."""
