"""The log of experiments: a numbered folder for each result, which no later run changes and `clean` leaves alone."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd

from snakeclef.artifacts import FORMAT, Artifact, check_format, fingerprint
from snakeclef.console import warn
from snakeclef.errors import InputError
from snakeclef.tables.scores import read_keys, write_table
from snakeclef.workspace import Workspace, atomic_folder, write_json

RECORD, VALIDATION = "experiment.json", "validation.parquet"
# By the ending of a file in submissions/, the name of its copy.
COPIES = {".csv": "submission.csv", ".json": "report.json", ".html": "report.html"}


@dataclass(frozen=True)
class Experiment:
    number: int
    folder: Path
    record: dict[str, Any]


def read_experiments(workspace: Workspace, name_damaged: bool = False) -> list[Experiment]:
    experiments = []
    for number, folder in _numbered_folders(workspace):
        try:
            record = json.loads((folder / RECORD).read_bytes())
            check_format(record["format"], folder / RECORD)
            experiments.append(Experiment(number, folder, record))
        except (InputError, OSError, ValueError, KeyError, TypeError) as error:
            if name_damaged:
                warn(str(error) if isinstance(error, InputError) else f"{folder / RECORD} is missing or damaged.")
    return experiments


def keep_results(workspace: Workspace) -> dict[str, Experiment]:
    """By recipe, the experiment that holds its present result. Those that the log lacks are added, oldest first."""
    known = {experiment.record.get("key"): experiment for experiment in read_experiments(workspace)}
    kept = {}
    for path in sorted(workspace.recipes.glob("*/submission.manifest.json"), key=lambda path: path.stat().st_mtime):
        result, name = Artifact(path, "", ()), path.parent.name
        if report := _intact_report(result, workspace.submissions / f"{name}.json"):
            key = _key(report, result)
            kept[name] = known.get(key) or _add(workspace, result, report, key)
    return kept


def _numbered_folders(workspace: Workspace) -> list[tuple[int, Path]]:
    folders = workspace.experiments.glob("*")
    return sorted((int(number[1]), folder) for folder in folders if (number := re.match(r"(\d+)-", folder.name)))


def _intact_report(result: Artifact, path: Path) -> dict[str, Any]:
    with suppress(InputError):  # Another recipe's result may have a newer format.
        return json.loads(path.read_bytes()) if result.is_intact(path) else {}
    return {}


def _key(report: dict[str, Any], result: Artifact) -> str:
    """The same settings with the same outcome are one experiment, however often they are run."""
    submissions = [file for name, file in result.manifest()["files"].items() if name.endswith(".csv")]
    outcome = [report[part] for part in ("recipe", "data", "held_out", "decisions", "test")]
    settings = {section: values for section, values in report["settings"].items() if section != "hardware"}
    return fingerprint(settings, outcome, submissions, result.manifest().get("split"))


def _add(workspace: Workspace, result: Artifact, report: dict[str, Any], key: str) -> Experiment:
    name, manifest = result.folder.name, result.manifest()
    number = 1 + max((number for number, _ in _numbered_folders(workspace)), default=0)
    finished = datetime.fromtimestamp(result.manifest_path.stat().st_mtime).astimezone()
    record = {
        "format": FORMAT,
        "key": key,
        "recipe": name,
        "finished": finished.isoformat(timespec="seconds"),
        "data": manifest.get("data"),
        "synthetic": report["synthetic"],
        "training_photos": report["data"]["train"]["photos"],
        "split": manifest.get("split"),
        "validation": report["held_out"]["ensemble"],
        "seconds": report["seconds"],
        "members_left_out": list(report["members_left_out"]),
        "settings": report["settings"],
    }
    folder = workspace.experiments / f"{number:03d}-{name}"
    with atomic_folder(folder) as draft:
        for ending, copy in COPIES.items():
            if result.is_intact(path := workspace.submissions / f"{name}{ending}"):
                shutil.copyfile(path, draft / copy)
        if (predictions := _validation_predictions(result.folder, report)) is not None:
            write_table(draft / VALIDATION, predictions)
        write_json(draft / RECORD, record)
    return Experiment(number, folder, record)


def _validation_predictions(results: Path, report: dict[str, Any]) -> pd.DataFrame | None:
    """Those that the report scores. None if it scores none, or if a later ensemble has replaced them."""
    ensemble, path = Artifact(results / "ensemble.manifest.json", "", ()), results / "held_out.parquet"
    is_the_reports = all(ensemble.manifest().get(part) == report[part] for part in ("held_out", "decisions"))
    if not (report["held_out"]["ensemble"] and is_the_reports and ensemble.is_intact(path)):
        return None
    table = read_keys(path, ("observation_id", "fold", "class_id", "answer", "members"))
    has_every_member: pd.Series = table["members"] == table["members"].max()
    return table[has_every_member].drop(columns="members")
