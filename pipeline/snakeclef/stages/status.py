"""What is done and what is not. It writes nothing, so it may look at a run that is under way."""

from collections.abc import Iterator

from snakeclef.stages.job import Job
from snakeclef.stages.run import Run
from snakeclef.stages.sequence import STAGES
from snakeclef.tables.audit import refuse_too_many_bad_photos
from snakeclef.tables.checking import Unchecked

DONE = "up to date"


def status(run: Run) -> tuple[str, bool]:
    """A line for each stage or model, and whether a run would do nothing."""
    run.read_only = True
    rows = list(_states(run))
    reached = {stage for stage, _, _ in rows}
    rows += [(stage, "", "waiting") for stage in STAGES if stage not in reached]
    lines = [f"Recipe {run.name} on {run.data}" + " (SYNTHETIC data)" * run.is_synthetic]
    lines += [f"  {stage:9}{f'{what}: ' if what else ''}{state}" for stage, what, state in rows]
    return "\n".join(lines), not run.redo and all(state.startswith((DONE, "out of date")) for _, _, state in rows)


def _states(run: Run) -> Iterator[tuple[str, str, str]]:
    """Ends where the later stages' inputs are not known yet."""
    state: str
    try:
        state = "not made" if run.is_synthetic and not run.data.exists() else run.audit.state()
    except Unchecked:
        state = "there are photos to check"
    yield "prepare", "", state
    if state not in (DONE, "code changed"):
        return
    refuse_too_many_bad_photos(run.dataset, run.recipe.data.max_bad_photos, run.audit.files[1])
    state = DONE if run.recipe.folds.file else run.split.state()
    yield "folds", str(run.folds_file), state
    if state not in (DONE, "code changed"):
        return
    for stage in ("train", "predict"):
        yield from [(stage, job.name, _job_state(job, stage)) for job in run.jobs] or [(stage, "", DONE)]
    yield "priors", "", run.priors.state()
    yield "ensemble", "", run.ensemble.state()
    yield "submit", str(run.submission.files[-1]), run.submission.state()


def _job_state(job: Job, stage: str) -> str:
    if stage == "train" and not job.is_trained() and (metrics := job.metrics()):
        epoch = metrics[-1]["epoch"]
        return f"begun, last seen at epoch {epoch:.1f} of {job.model.epochs}"
    state = (job.weights if stage == "train" else job.scores).state()
    return f"out of date: the code has changed. Kept; --redo {stage} renews" if state == "code changed" else state
