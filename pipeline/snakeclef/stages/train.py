"""Stage 3: train every member on its folds."""

from snakeclef.artifacts import FORMAT
from snakeclef.console import is_first_rank
from snakeclef.stages.ranks import hand_over_to_torchrun, wait_for_all_ranks, warn_of_older_code
from snakeclef.stages.run import Run
from snakeclef.workspace import write_json


def train(run: Run) -> bool:
    pending = [job for job in run.jobs if "train" in run.redo or not job.is_trained()]
    wait_for_all_ranks(run)
    if is_first_rank():
        models = [job.folder.name for job in run.jobs]
        settings = run.recipe.model_dump(mode="json")
        write_json(run.folder / "recipe.json", {"format": FORMAT, "settings": settings, "models": models})
    if pending and hand_over_to_torchrun(run, "train"):
        return True
    if pending:
        from snakeclef.stages.training import train_jobs

        train_jobs(run, pending)
    warn_of_older_code("train", {job.name: job.weights for job in run.jobs})
    return bool(pending)
