"""Stage 3: train every member on its folds."""

from snakeclef.artifacts import FORMAT
from snakeclef.console import is_first_rank
from snakeclef.members import Outside
from snakeclef.stages.evidence import open_outside
from snakeclef.stages.ranks import begin_redo, hand_over_to_torchrun, wait_for_all_ranks, warn_of_older_code
from snakeclef.stages.run import Run
from snakeclef.workspace import write_json


def train(run: Run) -> bool:
    begin_redo(run, "train", [job.weights for job in run.jobs], [job.checkpoint for job in run.jobs])
    pending = [job for job in run.jobs if not job.is_trained()]
    wait_for_all_ranks(run)
    if is_first_rank() and not run.held_out_only:
        models = [job.folder.name for job in run.jobs]
        settings = run.recipe.model_dump(mode="json")
        write_json(run.folder / "recipe.json", {"format": FORMAT, "settings": settings, "models": models})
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
