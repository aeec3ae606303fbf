"""Stage 4: each model's logits for the test photos, and for the photos that it held out."""

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.stages.ranks import begin_redo, hand_over_to_torchrun, wait_for_all_ranks, warn_of_older_code
from snakeclef.stages.run import Run


def predict(run: Run) -> bool:
    if untrained := [job.name for job in run.jobs if not job.is_trained()]:
        raise InputError(f"Not trained on these settings and photos: {some(untrained)}. Run the train stage first.")
    begin_redo(run, "predict", [job.scores for job in run.jobs])
    pending = [job for job in run.jobs if not job.scores.is_usable()]
    wait_for_all_ranks(run)
    if pending and hand_over_to_torchrun(run, "predict"):
        return True
    if pending:
        from snakeclef.stages.predicting import predict_jobs

        predict_jobs(run, pending)
    warn_of_older_code("predict", {job.name: job.scores for job in run.jobs})
    return bool(pending)
