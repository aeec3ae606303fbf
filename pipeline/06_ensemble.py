"""Stage 6: combine members and priors into probabilities."""

import sys

from snakeclef.cli import main

if __name__ == "__main__":
    sys.exit(main(["ensemble", *sys.argv[1:]]))
