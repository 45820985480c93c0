"""An inference server for elastic language models."""

__version__ = "0.1.0"
