"""How training and prediction are started: --redo, and a process for each GPU."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from snakeclef.artifacts import Artifact, fingerprint, source_digest
from snakeclef.console import is_first_rank, say, some, under_torchrun
from snakeclef.errors import Reported
from snakeclef.runtime.context import ONE_OF_SEVEN, STARTED, Context
from snakeclef.runtime.host import gpus_to_use, visible_gpus
from snakeclef.runtime.job import FoldJob
from snakeclef.stages.predict import PredictStage
from snakeclef.stages.train import TrainStage
from snakeclef.workspace import write_text


def begin(wanted: Sequence[str], context: Context) -> None:
    """Before the photos are checked, which may take an hour: can torch use the GPUs, and which recipe is it?"""
    will_train = context.recipe.trained_members and ("train" in wanted or ONE_OF_SEVEN in os.environ)
    if will_train and visible_gpus() and not context.workspace.models.exists():  # A rerun need not wait for torch.
        from snakeclef.vision.devices import check_gpus

        check_gpus()
    wait_for_all_ranks()  # Each has made its choice.
    if (choice := context.choice) and choice.reason and (choice.record or "train" in wanted) and is_first_rank():
        say(f"Recipe {choice.recipe}, {choice.reason}. For another, use --recipe.")
        choice.keep()


def run_on_every_gpu(method: Callable[[Any], None], stage: TrainStage | PredictStage, context: Context) -> bool:
    """Return whether there was anything to do."""
    name = method.__name__
    stage.check_inputs()
    if context.redo and is_first_rank():
        redo = _redo_training if isinstance(stage, TrainStage) else _redo_prediction
        redo(stage.jobs, context)
    wait_for_all_ranks()
    has_work = bool(stage.pending)
    wait_for_all_ranks()
    processes = context.recipe.hardware.processes or gpus_to_use()
    if has_work and processes > 1 and not under_torchrun():
        _start_torchrun(name, processes, stage.jobs, context)
        return True
    if has_work:
        method(stage)
    if older := [job.name for job in stage.jobs if job.result_of(name).state() == "code changed"]:
        say(f"{name}: out of date, made by code that has since changed: {some(older)}. Kept; --redo {name} renews.")
    return has_work


def wait_for_all_ranks() -> None:
    if under_torchrun():
        from snakeclef.vision.distributed import join_world

        join_world().barrier()


def _redo_training(jobs: list[FoldJob], context: Context) -> None:
    jobs = [job for job in jobs if _trains_again(job, context)]
    outputs = [output for job in jobs for output in job.outputs.values()]
    if request := _new_request(jobs, outputs):
        for job in jobs:
            job.checkpoint.unlink(missing_ok=True)
            _mark(job.retrained_classifiers(), "")
        _mark(outputs, request)


def _redo_prediction(jobs: list[FoldJob], context: Context) -> None:
    jobs = [job for job in jobs if context.redoes("predict", job.member)]
    outputs = [job.scores for job in jobs]
    if request := _new_request(jobs, outputs):
        _mark(outputs, request)


def _trains_again(job: FoldJob, context: Context) -> bool:
    """A member is trained again with the one that it starts from, and with its teachers."""
    sources = [job.start, *(job.teacher.models if job.teacher else ())]
    return context.redoes("train", job.member) or any(_trains_again(source, context) for source in sources if source)


def _new_request(jobs: list[FoldJob], outputs: list[Artifact]) -> str | None:
    """None if the same --redo was begun before by the same code, and then it goes on where it was."""
    request = fingerprint(source_digest(costly=True), [job.name for job in jobs])
    marks = [output.redo_mark for output in outputs]
    return None if any(mark.exists() and mark.read_text("utf-8") == request for mark in marks) else request


def _mark(outputs: list[Artifact], request: str) -> None:
    for output in outputs:
        write_text(output.redo_mark, request)


def _start_torchrun(stage: str, processes: int, jobs: list[FoldJob], context: Context) -> None:
    """Again after each rank that runs out of memory, since the ranks then take a smaller micro-batch."""
    from snakeclef.vision.distributed import launch

    def out_of_memory() -> set[Path]:
        return {mark for job in jobs for mark in job.out_of_memory_marks.glob("*")}

    limit = context.recipe.hardware.limit_minutes
    environment = {STARTED: str(context.stop.deadline - 60 * limit)} if limit else {}
    while True:
        failed_before = out_of_memory()
        try:
            return launch(processes, [stage, *context.flags, "--lock-is-held"], environment)
        except Reported:
            if not out_of_memory() - failed_before:
                raise
