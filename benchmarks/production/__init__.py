"""Trials of what an operator relies on, each against servers of its own on loopback."""
