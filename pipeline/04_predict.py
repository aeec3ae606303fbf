"""Stage 4: store each model's logits for test and held-out photos."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
