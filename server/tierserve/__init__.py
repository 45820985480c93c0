"""An inference server for elastic language models."""
