"""Stage 1: find the data, check every photo and print an audit."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", *sys.argv[1:]]))
