"""Stage 6: combine members and priors into probabilities."""

from snakeclef.cli import run_script
from snakeclef.stages.ensemble import ensemble

if __name__ == "__main__":
    run_script(ensemble)
