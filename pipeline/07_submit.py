"""Stage 7: write the submission and its report."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["submit", *sys.argv[1:]]))
