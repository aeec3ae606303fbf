"""Stage 3: train every member on its folds."""

from snakeclef.artifacts import FORMAT
from snakeclef.console import is_first_rank
from snakeclef.members import Outside
from snakeclef.stages import migration
from snakeclef.stages.evidence import open_outside
from snakeclef.stages.ranks import begin_redo, hand_over_to_torchrun, wait_for_all_ranks, warn_of_older_code
from snakeclef.stages.run import Run
from snakeclef.workspace import write_json


def train(run: Run) -> bool:
    begin_redo(run, "train", [job.weights for job in run.jobs], [job.checkpoint for job in run.jobs])
    pending = [job for job in run.jobs if not job.is_trained()]
    wait_for_all_ranks(run)
    if is_first_rank():
        _record_what_is_used(run)
    for name, member in run.members.items():
        if pending and isinstance(member, Outside):
            open_outside(run, name, member)  # a fault in it is better met before the training than after
    if pending and hand_over_to_torchrun(run, "train"):
        return True
    if pending:
        from snakeclef.stages.training import train_jobs

        train_jobs(run, pending)
    warn_of_older_code("train", {job.name: job.weights for job in run.jobs})
    return bool(pending)


def _record_what_is_used(run: Run) -> None:
    for job in run.jobs:
        if job.start_files:
            migration.record_start(job.folder, job.start_digest)
    if not run.held_out_only:
        # A member may name a file inside another recipe's model, which `clean` must then keep.
        files = [member.scores if isinstance(member, Outside) else member.weights for member in run.members.values()]
        facts = {
            "format": FORMAT,
            "settings": run.recipe.model_dump(mode="json"),
            "models": [job.folder.name for job in run.jobs],
            "files": [str(file.resolve()) for file in files if file],
        }
        write_json(run.folder / "recipe.json", facts)
