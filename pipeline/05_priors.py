"""Stage 5: count where each species was seen."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["priors", *sys.argv[1:]]))
