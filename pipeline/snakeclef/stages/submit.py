"""Stage 7: the CSV for Kaggle, and its report."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.console import say
from snakeclef.reporting.experiments import keep_results
from snakeclef.reporting.pages import report_page
from snakeclef.reporting.report import ReportInputs, report
from snakeclef.reporting.suspects import suspect_labels
from snakeclef.reporting.validation import describe_metrics
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import Cells, table_digest
from snakeclef.tables.scores import read_keys, read_scores, read_small_table
from snakeclef.tables.submission import as_cells, write_for_people, write_submission
from snakeclef.workspace import Workspace, set_aside, write_json, write_text


@dataclass(frozen=True)
class SubmitStage(ReportInputs):
    data_name: str
    workspace: Workspace
    folder: Path

    @property
    def files(self) -> dict[str, Path]:
        endings = {
            "json": ".json",
            "species": "-species.csv",
            "suspects": "-suspects.csv",
            "page": ".html",
            "csv": ".csv",
        }
        return {kind: self.workspace.submissions / f"{self.name}{ending}" for kind, ending in endings.items()}

    @cached_property
    def output(self) -> Artifact:
        form = self.dataset.submission
        states = [(job.weights.state(), job.scores.state()) for job in self.jobs]
        rows = form.header, form.ids.tolist(), form.observation_ids.tolist(), self.dataset.names.tolist()
        settings = self.recipe.model_dump(exclude={"hardware"})
        key = fingerprint(
            self.ensemble.key, self.ensemble.digest(), settings, states, rows, form.cells, self.dataset.files
        )
        files = tuple(path for kind, path in self.files.items() if kind != "csv" or len(form.ids))
        return Artifact(self.folder / "submission.manifest.json", key, files)


def submit(stage: SubmitStage) -> None:
    files, rows = stage.files, len(stage.dataset.submission.ids)
    earlier = keep_results(stage.workspace).get(stage.name)
    _keep_earlier_files(stage)
    with stage.output.making() as manifest:
        manifest["data"] = stage.data_name
        in_folds = stage.train.loc[stage.train["fold"] >= 0, ["file_path", "observation_id", "class_id", "fold"]]
        manifest["split"] = fingerprint(stage.data_name, table_digest(in_folds))  # Runs that share it are comparable.
        if rows:  # With the header, ids and order that the competition asks for.
            write_submission(files["csv"], stage.dataset, _cells(stage))
        facts, species = report(stage, files["species"].name)
        summary, suspects = suspect_labels(read_small_table(stage.ensemble.files[2]), stage.dataset, stage.train)
        facts["suspects"] = summary | {"file": files["suspects"].name}
        write_json(files["json"], facts)
        write_for_people(files["suspects"], suspects)
        write_for_people(files["species"], species.reset_index())
        write_text(files["page"], report_page(facts, stage.dataset.folder))
    if rows:
        synthetic = " of SYNTHETIC data" if stage.is_synthetic else ""
        say(f"Submission: {files['csv']} ({rows:,} rows{synthetic}), and its report {files['page'].name}")
    else:
        say(f"There are no test photos, so no submission. Report: {files['page']}")
        say("To use the model: snakeclef export FOLDER, with this run's --data and other flags")
    if "accuracy" in (test := facts["test"]):
        say(f"On the test labels: top-1 accuracy {test['accuracy']:.4f}, macro F1 {test['macro_f1']:.4f}")
        for line in describe_metrics(test["metrics"]):
            say(line)
    ours = keep_results(stage.workspace)[stage.name]
    if earlier and earlier.number != ours.number:
        say(f"This is experiment {ours.number}. The one that it replaced is in {earlier.folder}: snakeclef compare")


def _keep_earlier_files(stage: SubmitStage) -> None:
    """A submission is named for its recipe alone. It is replaced only by a later one for the same test photos."""
    earlier, mark = stage.output.manifest().get("data", "earlier"), stage.output.redo_mark
    if mark.exists() and mark.read_text("utf-8") == stage.data_name:  # The files are of a write that was cut off.
        return
    paths = [path for path in stage.files.values() if path.exists()]
    if earlier != stage.data_name or not all(map(stage.output.is_intact, paths)) or _loses_rows(stage):
        set_aside(paths, stage.name, earlier)
    write_text(mark, stage.data_name)


def _loses_rows(stage: SubmitStage) -> bool:
    if not stage.files["csv"].exists():
        return False
    column = int(stage.dataset.submission.id_is_last)
    ids = pd.read_csv(stage.files["csv"], usecols=[column], dtype=str, keep_default_na=False).iloc[:, 0]
    return bool((places(ids, pd.Series(stage.dataset.submission.ids, dtype=str)) < 0).any())


def _cells(stage: SubmitStage) -> pd.DataFrame:
    classes, cells, path = stage.dataset.classes, stage.dataset.submission.cells, stage.ensemble.files[0]
    labels = read_keys(path, ("observation_id", "answer")).set_index("observation_id")["answer"]
    if cells == Cells():  # The probabilities need not be read.
        return labels.to_frame()
    blocks = read_scores(path, classes, ("observation_id",))
    return pd.concat(as_cells(cells, classes, labels.loc[keys["observation_id"]], values) for keys, values in blocks)
