"""What a supernet is: its spec and tiers, the plain PyTorch module, and the checkpoint formats."""
