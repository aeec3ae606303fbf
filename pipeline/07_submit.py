"""Stage 7: write the submission and its report."""

from snakeclef.cli import run_script
from snakeclef.stages.submit import submit

if __name__ == "__main__":
    run_script(submit)
