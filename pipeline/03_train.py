"""Stage 3: train every member, on every visible GPU."""

from snakeclef.cli import run_script
from snakeclef.stages.train import train

if __name__ == "__main__":
    run_script(train)
