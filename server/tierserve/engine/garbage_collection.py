"""Keeps Python's garbage collector out of the steps."""

import gc

YOUNG_OBJECTS = 50_000  # a step makes a few thousand, and no cycles


def freeze_heap() -> None:
    """For a process that runs an engine, once it has loaded. A full collection would walk all of torch."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
