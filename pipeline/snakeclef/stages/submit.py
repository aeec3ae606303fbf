"""Stage 7: the CSV for Kaggle, and its report."""

import json
from typing import Any

import pandas as pd

from snakeclef.artifacts import FORMAT, Artifact
from snakeclef.console import say
from snakeclef.scoring.metrics import class_scores
from snakeclef.stages.job import Job
from snakeclef.stages.run import Run
from snakeclef.tables.scores import read_scores
from snakeclef.tables.submission import write_submission
from snakeclef.workspace import write_json


def submit(run: Run) -> bool:
    if run.is_done("submit", run.submission):
        return False
    report, csv = run.submission.files[0], run.submission_csv
    _set_aside_another_datas(run)
    with run.submission.making() as manifest:
        manifest["data"] = run.data_name
        answers, cells = _answers(run)
        if len(answers):
            write_submission(csv, run.dataset, cells)
        write_json(report, facts := _report(run, answers))
    if len(answers):
        synthetic = " of SYNTHETIC data" * run.is_synthetic
        say(f"Submission: {csv} ({len(run.dataset.submission.ids):,} rows{synthetic}), and its report {report.name}")
    else:
        say(f"There are no test photos, so no submission. Report: {report}. Models: {run.workspace.models}")
    if "accuracy" in (test := facts["test"]):
        say(f"On the test labels: top-1 accuracy {test['accuracy']:.4f}, macro F1 {test['macro_f1']:.4f}")
    return True


def _set_aside_another_datas(run: Run) -> None:
    """A submission is named for its recipe alone. One for other data, or for a test set that is gone, is kept."""
    earlier = run.submission.manifest().get("data", run.data_name)
    if earlier != run.data_name or (run.dataset.test.empty and run.submission_csv.exists()):
        for path in (run.submission_csv, run.submission.files[0]):
            if path.exists():
                say(f"Kept the earlier {path.name} as {path.replace(path.with_stem(f'{run.name}.{earlier}')).name}")


def _answers(run: Run) -> tuple[pd.Series, pd.DataFrame]:
    """By test observation: its class, and its cells in the submission, which may ask for every probability."""
    classes, header = run.dataset.classes, run.dataset.submission.header
    labels, probabilities = [pd.Series(dtype=str)], []
    for keys, values in read_scores(run.ensemble.files[0], classes, ("observation_id",)):
        labels.append(pd.Series(classes[values.argmax(1)], keys["observation_id"]))
        probabilities += [pd.DataFrame(values, keys["observation_id"], classes)] * (len(header) > 2)
    answers = pd.concat(labels)
    return answers, pd.concat(probabilities) if probabilities else answers.to_frame(header[1])


def _report(run: Run, answers: pd.Series) -> dict[str, Any]:
    ensemble = run.ensemble.manifest()
    stages: dict[str, list[Artifact]] = {
        "prepare": [run.audit],
        "folds": [] if run.recipe.folds.file else [run.split],
        "train": [job.weights for job in run.jobs],
        "predict": [job.scores for job in run.jobs],
        "priors": [run.priors],
        "ensemble": [run.ensemble],
    }
    return {
        "format": FORMAT,
        "recipe": run.name,
        "synthetic": run.is_synthetic,
        "held_out": ensemble["held_out"],
        "test": {
            "observations": len(answers),
            "without_photos": ensemble["test_observations_without_photos"],
            **_scores(
                run.dataset.test.drop_duplicates("observation_id").set_index("observation_id")["answer"], answers
            ),
        },
        "seconds": {stage: round(sum(made.manifest()["seconds"] for made in stages[stage]), 2) for stage in stages},
        "models": [
            {
                "member": job.member,
                "fold": job.fold,
                "folder": str(job.folder.relative_to(run.workspace.root)),
                "hardware": job.weights.manifest()["hardware"],
                "heads_by_photo": _head_scores(job),
                "made_by_older_code": "code changed" in (job.weights.state(), job.scores.state()),
            }
            for job in run.jobs
        ],
        "members_left_out": run.left_out,
        "data": json.loads(run.audit.files[0].read_bytes()),
        "settings": run.recipe.model_dump(mode="json"),
    }


def _head_scores(job: Job) -> dict[str, dict[str, dict[str, float]]]:
    """For comparison only: the recipe has already declared which heads answer."""
    guesses = pd.read_parquet(job.scores.files[1]).set_index("file_path")
    labelled = {"held_out": (job.held_out, "class_id"), "test": (job.test, "answer")}
    return {
        split: {str(head): _scores(photos.set_index("file_path")[label], guesses[head]) for head in guesses}
        for split, (photos, label) in labelled.items()
        if photos[label].ne("").any()
    }


def _scores(truth: pd.Series, guesses: pd.Series) -> dict[str, float]:
    truth = truth[truth != ""]
    return class_scores(truth.to_numpy(), guesses[truth.index].to_numpy()) if len(truth) else {}
