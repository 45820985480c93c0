import os

import torch

pytest_plugins = ["tests.skips"]

# Triton reads this once, on import, and torch or transformers may import it at any time.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
