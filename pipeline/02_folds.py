"""Stage 2: the split that every member shares."""

from snakeclef.cli import run_script
from snakeclef.stages.folds import folds

if __name__ == "__main__":
    run_script(folds)
