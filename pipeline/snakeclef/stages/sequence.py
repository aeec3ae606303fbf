"""Run stages in order."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from snakeclef.console import is_first_rank, say, some
from snakeclef.errors import InputError
from snakeclef.stages.ensemble import ensemble
from snakeclef.stages.folds import folds
from snakeclef.stages.predict import predict
from snakeclef.stages.prepare import prepare
from snakeclef.stages.priors import priors
from snakeclef.stages.ranks import wait_for_all_ranks
from snakeclef.stages.run import Run
from snakeclef.stages.submit import submit
from snakeclef.stages.train import train

# Each returns whether it had anything to do.
STAGES: dict[str, Callable[[Run], bool]] = {
    stage.__name__: stage for stage in (prepare, folds, train, predict, priors, ensemble, submit)
}
COSTLY = ("train", "predict")
# run_all.sh gives each stage the same flags, and a --redo is meant for one of them.
ONE_OF_SEVEN = "SNAKECLEF_ONE_OF_SEVEN"


def run_stages(run: Run, wanted: Sequence[str], lock_is_held: bool = False, quiet: bool = False) -> None:
    """A cheap stage before the wanted ones is brought up to date too; a costly one is never started unasked."""
    if strangers := run.redo - set(STAGES):
        raise InputError(f"There is no stage {some(strangers)} to redo. The stages are {some(STAGES, 7)}.")
    if os.environ.get(ONE_OF_SEVEN):
        run.redo &= set(wanted)
    last = max(list(STAGES).index(name) for name in wanted)
    with run.workspace.locked() if is_first_rank() and not lock_is_held else nullcontext():
        for name in list(STAGES)[: last + 1]:
            if name in COSTLY and name not in wanted:
                continue
            wait_for_all_ranks(run)
            if (name in COSTLY or is_first_rank()) and not STAGES[name](run) and name in wanted and not quiet:
                say(f"{name}: nothing to do")
        wait_for_all_ranks(run)
