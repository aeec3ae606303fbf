"""Stage 7: the CSV for Kaggle, and its report."""

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.pages.report import report_page
from snakeclef.stages.report import report
from snakeclef.stages.run import Run
from snakeclef.tables.reading import places
from snakeclef.tables.scores import read_keys, read_scores
from snakeclef.tables.submission import write_for_people, write_submission
from snakeclef.workspace import set_aside, write_json, write_text


def submit(run: Run) -> bool:
    if run.is_done("submit", run.submission):
        return False
    files, csv, rows = run.report_files, run.submission_csv, len(run.dataset.submission.ids)
    _keep_earlier_files(run)
    with run.submission.making() as manifest:
        manifest["data"] = run.data_name
        if rows:
            write_submission(csv, run.dataset, _cells(run))
        facts, species = report(run)
        write_json(files["json"], facts)
        write_for_people(files["species"], species.reset_index())
        write_text(files["page"], report_page(facts, run.data))
    if rows:
        synthetic = " of SYNTHETIC data" * run.is_synthetic
        say(f"Submission: {csv} ({rows:,} rows{synthetic}), and its report {files['page'].name}")
    else:
        say(f"There are no test photos, so no submission. Report: {files['page']}. To use the model: snakeclef export")
    if "accuracy" in (test := facts["test"]):
        say(f"On the test labels: top-1 accuracy {test['accuracy']:.4f}, macro F1 {test['macro_f1']:.4f}")
    return True


def _keep_earlier_files(run: Run) -> None:
    """A submission is named for its recipe alone. It is replaced only by a later one for the same test photos."""
    earlier = run.submission.manifest().get("data", "earlier")
    paths = [path for path in (run.submission_csv, *run.report_files.values()) if path.exists()]
    if earlier != run.data_name or not all(map(run.submission.is_intact, paths)) or _loses_rows(run):
        set_aside(paths, run.name, earlier)


def _loses_rows(run: Run) -> bool:
    if not run.submission_csv.exists():
        return False
    ids = pd.read_csv(run.submission_csv, usecols=[0], dtype=str, keep_default_na=False).iloc[:, 0]
    return bool((places(ids, pd.Series(run.dataset.submission.ids, dtype=str)) < 0).any())


def _cells(run: Run) -> pd.DataFrame:
    """By test observation: its class, or every probability where the submission asks for them."""
    classes, header, path = run.dataset.classes, run.dataset.submission.header, run.ensemble.files[0]
    answers = read_keys(path, ("observation_id", "answer")).set_index("observation_id")["answer"]
    if len(header) == 2:
        return answers.to_frame(header[1])
    blocks = [values for _, values in read_scores(path, classes, ("observation_id",))]
    return pd.DataFrame(np.concatenate(blocks), answers.index, classes)
