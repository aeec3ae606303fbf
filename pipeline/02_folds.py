"""Stage 2: split the training photos."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["folds", *sys.argv[1:]]))
