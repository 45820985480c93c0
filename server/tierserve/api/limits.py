"""Bounds on what one request may ask for. Each lies well above real use, and docs/server.md lists them."""

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_BODY_SECONDS = 60
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 256  # prompts times n
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_IDS = 1024  # in logit_bias and in stop_token_ids
MAX_LOGPROBS = 20
MAX_NAME_LENGTH = 1024
MAX_BUDGET_MS = 86_400_000
MAX_TOKENIZE_LENGTH = 1_000_000  # characters, or ids to detokenize
