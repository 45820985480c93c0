"""Bounds on what one request may ask for. Each lies well above real use, and docs/server.md lists them."""

MAX_HEAD_BYTES = 1024 * 1024  # the URL and the headers
MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_HELD_BYTES = 128 * 1024 * 1024  # of all the large bodies in flight together
MAX_BODY_SECONDS = 60
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 256  # prompts times n
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_IDS = 1024  # in logit_bias and in stop_token_ids
MAX_LOGPROBS = 20
MAX_LOGPROB_ENTRIES = 2_000_000  # in one response; each costs about 200 bytes until it is sent
MAX_NAME_LENGTH = 1024
MAX_BUDGET_MS = 86_400_000
MAX_TOKENIZE_LENGTH = 1_000_000  # characters, or ids to detokenize
