"""Stage 5: count where each species was seen."""

from snakeclef.cli import run_script
from snakeclef.stages.priors import priors

if __name__ == "__main__":
    run_script(priors)
