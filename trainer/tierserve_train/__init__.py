"""Trains elastic language models. Its interface is the `tierserve-train` command; every module is private."""
