"""`python -m tierserve` is the `tierserve` command."""

import sys

from tierserve.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
