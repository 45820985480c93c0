"""Models and ladders: their specs and tiers, the reference PyTorch module, checkpoint formats and tokenizers."""
