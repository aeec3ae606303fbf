"""What is done and what is not. It writes nothing, so it may look at a run that is under way."""

from collections.abc import Iterator
from dataclasses import replace

from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import GPU_STAGES, STAGE_NAMES, Context
from snakeclef.runtime.job import FoldJob
from snakeclef.tables.audit import refuse_too_many_bad_photos
from snakeclef.tables.photo_checks import Unchecked

DONE = "up to date"


def status(context: Context) -> tuple[str, bool]:
    """A line for each stage or model, and whether a run would do nothing."""
    rows = list(_states(Pipeline(replace(context, read_only=True))))
    reached = {stage for stage, _, _ in rows}
    rows += [(stage, "", "waiting") for stage in STAGE_NAMES if stage not in reached]
    lines = [f"Recipe {context.name} on {context.data}{' (SYNTHETIC data)' if context.is_synthetic else ''}"]
    lines += [f"  {stage:9}{f'{what}: ' if what else ''}{state}" for stage, what, state in rows]
    return "\n".join(lines), not context.redo and all(state.startswith((DONE, "out of date")) for _, _, state in rows)


def _states(pipeline: Pipeline) -> Iterator[tuple[str, str, str]]:
    """Ends where the later stages' inputs are not known yet."""
    context, prepare = pipeline.context, pipeline.prepare
    state: str
    try:
        state = "not made" if context.is_synthetic and not context.data.exists() else prepare.output.state()
        _ = state == "not made" or prepare.added
    except Unchecked:
        state = "there are photos to check"
    yield "prepare", "", state
    if state not in (DONE, "code changed"):
        return
    refuse_too_many_bad_photos(prepare.dataset, context.recipe.data.max_bad_photos, prepare.output.files[1])
    state = DONE if context.recipe.folds.file else pipeline.folds.output.state()
    yield "folds", str(pipeline.folds.file), state
    if state not in (DONE, "code changed"):
        return
    for stage in GPU_STAGES:
        jobs = getattr(pipeline, stage).jobs
        yield from [(stage, job.name, _job_state(job, stage)) for job in jobs] or [(stage, "", DONE)]
    yield "priors", "", pipeline.priors.output.state()
    yield "ensemble", "", pipeline.ensemble.output.state()
    yield "submit", str(pipeline.submit.output.files[-1]), pipeline.submit.output.state()


def _job_state(job: FoldJob, stage: str) -> str:
    if stage == "train" and job.pending_steps() == ["retrain classifier"]:
        return "fine-tuned, and its classifier is yet to be retrained"
    if stage == "train" and job.pending_steps() and (metrics := job.metrics()):
        return f"begun, last seen at epoch {metrics[-1]['epoch']:.1f} of {job.config.training.epochs}"
    if stage == "train" and not job.pending_steps() and not job.is_trained():
        return "trained, and its teacher's targets are to be made again"
    state = job.result_of(stage).state()
    return f"out of date: the code has changed. Kept; --redo {stage} renews" if state == "code changed" else state
