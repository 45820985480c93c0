"""A training run and the folder that it lives in."""
