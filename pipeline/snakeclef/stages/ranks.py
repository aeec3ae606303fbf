"""What the two costly stages share: torchrun, --redo, and saying when the code has moved on."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from snakeclef.artifacts import Artifact, source_digest
from snakeclef.console import is_first_rank, say, some, under_torchrun
from snakeclef.errors import Reported
from snakeclef.stages.host import visible_gpus
from snakeclef.stages.opening import STARTED
from snakeclef.stages.run import Run
from snakeclef.workspace import write_text

if TYPE_CHECKING:
    from snakeclef.vision.machine import Machine


def hand_over_to_torchrun(run: Run, stage: str) -> bool:
    """With several GPUs, run the stage in a process for each. False when this process is to do the work."""
    processes = run.recipe.hardware.processes or visible_gpus()
    if processes < 2 or under_torchrun():
        return False
    from snakeclef.vision.world import launch

    limit = run.recipe.hardware.limit_minutes
    environment = {STARTED: str(run.stop.deadline - 60 * limit)} if limit else {}
    while True:
        failed_before = _out_of_memory(run)
        try:
            launch(processes, [stage, *run.flags, "--lock-is-held"], environment)
            return True
        except Reported:
            if not _out_of_memory(run) - failed_before:
                raise


def _out_of_memory(run: Run) -> set[Path]:
    return {mark for job in run.jobs for mark in job.too_large.glob("*")}


def machine_for(run: Run) -> "Machine":
    from snakeclef.vision.machine import Machine
    from snakeclef.vision.world import join_world

    return Machine(join_world(), run.recipe.hardware, run.stop)


def wait_for_all_ranks(run: Run) -> None:
    if under_torchrun():
        machine_for(run).world.barrier()


def begin_redo(run: Run, stage: str, artifacts: list[Artifact], drafts: Iterable[Path] = ()) -> None:
    """Mark the artifacts and discard their drafts, unless this --redo was begun before, by the same code."""
    source = source_digest(costly=True)
    marks = [artifact.redo_mark for artifact in artifacts]
    if (
        stage in run.redo
        and is_first_rank()
        and not any(mark.exists() and mark.read_text() == source for mark in marks)
    ):
        for draft in drafts:
            draft.unlink(missing_ok=True)
        for mark in marks:
            write_text(mark, source)
    wait_for_all_ranks(run)


def warn_of_older_code(stage: str, artifacts: dict[str, Artifact]) -> None:
    if older := [name for name, artifact in artifacts.items() if artifact.state() == "code changed"]:
        say(f"{stage}: out of date, made by code that has since changed: {some(older)}. Kept; --redo {stage} renews.")
