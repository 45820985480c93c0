"""Bounds on what arrives over HTTP. Each lies well above real use, and docs/server.md lists them."""

MAX_HEAD_BYTES = 1024 * 1024  # the URL and the headers
MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_HELD_BYTES = 128 * 1024 * 1024  # of all the large bodies in flight together
MAX_BODY_SECONDS = 60
MAX_NESTING = 64
MAX_TOKENIZE_LENGTH = 1_000_000  # characters, or ids to detokenize
