"""Stage 4: store the logits of each TTA view."""

from snakeclef.cli import run_script
from snakeclef.stages.predict import predict

if __name__ == "__main__":
    run_script(predict)
