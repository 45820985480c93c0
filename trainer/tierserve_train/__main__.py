"""`python -m tierserve_train`, which is how torchrun starts it."""

from tierserve_train.cli import main

if __name__ == "__main__":
    main()
