"""Stage 3: train every member, on every visible GPU."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
