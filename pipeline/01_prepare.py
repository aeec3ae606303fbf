"""Stage 1: find the data, check every photo once, and audit it."""

from snakeclef.cli import run_script
from snakeclef.stages.prepare import prepare

if __name__ == "__main__":
    run_script(prepare)
