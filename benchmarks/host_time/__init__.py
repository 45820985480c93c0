"""What the host spends on a GPU step."""
