"""A reader for each kind of file. All of them stream."""
