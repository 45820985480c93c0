"""Bounds on what one request may ask for. Each lies well above real use, and docs/server.md lists them."""

MAX_JSON_ITEMS = 2**20  # of all arrays and objects; a prompt's token ids are most of them
MAX_JSON_NODES = 2**18  # keys, and values other than integers and null, which cost far more
MAX_N = 128
MAX_CHOICES = 256  # prompts times n
MAX_MESSAGES = 4096
MAX_PARTS = 4096  # of one message's content, and its tool calls
MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_IDS = 1024  # in logit_bias and in stop_token_ids
MAX_LOGPROBS = 20
MAX_LOGPROB_ENTRIES = 2_000_000  # in one response; each costs about 200 bytes until it is sent
MAX_NAME_LENGTH = 1024
MAX_BUDGET_MS = 86_400_000
