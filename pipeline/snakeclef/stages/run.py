"""One command's view of its data, recipe and output folder, and the artifacts that follow from them."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import Artifact, file_digest, fingerprint
from snakeclef.console import is_first_rank
from snakeclef.errors import InputError
from snakeclef.members import Model, Outside
from snakeclef.settings import Recipe
from snakeclef.stages import migration
from snakeclef.stages.data_names import DataNames
from snakeclef.stages.host import has_bf16_cpu, visible_gpus
from snakeclef.stages.job import Job
from snakeclef.stopping import Stop
from snakeclef.tables.checking import with_checks, without_checks
from snakeclef.tables.dataset import Dataset, table_digest
from snakeclef.tables.finding import PATHS_TRIED
from snakeclef.tables.folds import DETECTED_TIES, is_scored, read_folds
from snakeclef.tables.layouts import read_dataset
from snakeclef.tables.venom import VENOM, read_venom
from snakeclef.workspace import Workspace, file_name


@dataclass
class Run:
    name: str
    recipe: Recipe
    data: Path
    workspace: Workspace
    flags: list[str] = field(default_factory=list)  # what gives a torchrun rank this same run
    redo: set[str] = field(default_factory=set)
    stop: Stop = field(default_factory=Stop)
    read_only: bool = False
    held_out_only: bool = False  # predict no test photo

    @cached_property
    def data_names(self) -> DataNames:
        return DataNames(self.workspace, self.listed)

    @property
    def data_name(self) -> str:
        return self.data_names.name

    @property
    def is_synthetic(self) -> bool:
        return self.data.resolve() == self.workspace.synthetic.resolve()

    @property
    def data_notes(self) -> Path:
        return self.workspace.audits / self.data_name

    @property
    def folder(self) -> Path:
        return self.workspace.recipes / self.name

    @cached_property
    def listed(self) -> Dataset:
        """The data as its tables and folders list it, before any photo is opened."""
        return read_dataset(self.data, self.recipe.data, needs_photos=bool(self.recipe.models))

    @cached_property
    def dataset(self) -> Dataset:
        """External predictions need no photos. Where there are some, their near-duplicates still shape the folds."""
        if not self.recipe.models and not _has_photos(self.listed):
            return without_checks(self.listed)
        may_check = not self.read_only
        again = may_check and is_first_rank() and "prepare" in self.redo
        checked = with_checks(self.listed, self.data_notes, may_check, again)
        return checked if self.recipe.models else replace(checked, photos=checked.photos.assign(usable=True))

    @cached_property
    def left_out(self) -> dict[str, str]:
        """The members that this data or machine is not to run, and why."""
        reasons: dict[str, str] = {}
        for name, model in self.recipe.models.items():
            if model.max_photos and len(self.dataset.photos) > model.max_photos:
                reasons[name] = f"the data has more than its max_photos, {model.max_photos:,}"
            elif model.needs_bf16 and not (has_bf16_cpu() or visible_gpus()):
                reasons[name] = "it has needs_bf16, and this CPU has no bf16"
            elif model.start_from in reasons:
                reasons[name] = f"it starts from {model.start_from}"
        return reasons

    @cached_property
    def members(self) -> dict[str, Model | Outside]:
        members = {name: member for name, member in self.recipe.members.items() if name not in self.left_out}
        if not members:
            raise InputError(f"Every member is left out: {'; '.join(self.left_out.values())}.")
        return members

    @cached_property
    def prior_fields(self) -> list[str]:
        named = self.recipe.priors.fields
        if named is None:
            return list(self.dataset.default_fields)
        return list(dict.fromkeys(self.dataset.column(name, "priors.fields") for name in named))

    @cached_property
    def venomous(self) -> np.ndarray | None:
        """[classes], where there is a venom list."""
        if self.dataset.venom:
            return read_venom(self.dataset.venom, self.dataset.classes)
        if self.recipe.decisions.objective == "venom-cost":
            raise InputError(f"The objective venom-cost needs {VENOM} in {self.data}, or --set data.venom=FILE.")
        return None

    @cached_property
    def group_by(self) -> str:
        return self.dataset.column(self.recipe.folds.group_by, "folds.group_by")

    @cached_property
    def audit(self) -> Artifact:
        dataset = self.dataset
        key = fingerprint(table_digest(dataset.photos), table_digest(dataset.ranges), dataset.notes)
        files = self.data_notes / "audit.json", self.data_notes / "problems.csv"
        return Artifact(self.data_notes / "audit.manifest.json", key, files)

    @cached_property
    def split(self) -> Artifact:
        """The folds that we make. `folds.file` takes their place."""
        settings, path = self.recipe.folds, self.folds_path(self.data_name)
        columns = ["file_path", "observation_id", "class_id", "in_val", *DETECTED_TIES, self.group_by]
        key = fingerprint(table_digest(self.dataset.train[list(dict.fromkeys(columns))]), settings.count, settings.seed)
        return Artifact(path.with_suffix(".manifest.json"), key, (path,))

    def folds_path(self, data_name: str) -> Path:
        settings = self.recipe.folds
        name = f"{data_name}-{settings.count}fold-by-{file_name(self.group_by)}-seed{settings.seed}.csv"
        return self.workspace.folds / name

    @property
    def folds_file(self) -> Path:
        return self.recipe.folds.file or self.split.files[0]

    @cached_property
    def train(self) -> pd.DataFrame:
        """The usable training photos, with their folds."""
        folds = read_folds(self.folds_file, self.dataset.train)
        if self.recipe.folds.file:
            audits = [self.workspace.audits / name for name in self.data_names.related]
            folds = migration.with_split_copies_training(folds, self.dataset.train, audits)
        train = self.dataset.train.assign(fold=folds)
        return train[train["usable"]]

    @cached_property
    def scored(self) -> pd.DataFrame:
        """The photos that a validation score may count."""
        return self.train[is_scored(self.train)]

    @cached_property
    def jobs(self) -> list[Job]:
        test = self.dataset.test[self.dataset.test["usable"]]
        jobs: dict[tuple[str | None, int | None], Job] = {}
        for name, model in self.recipe.models.items():
            for fold in self._folds_of(name, model) if name in self.members else ():
                theirs = test[:0] if self.held_out_only or (model.final_fit and fold is not None) else test
                start = jobs.get((model.start_from, fold))
                jobs[name, fold] = Job(
                    name, model, fold, self.dataset.classes, self.train, theirs, self.data, self.workspace, start
                )
        return list(jobs.values())

    @cached_property
    def priors(self) -> Artifact:
        counted = self.train[list(dict.fromkeys(["observation_id", "class_id", "fold", *self.prior_fields]))]
        key = fingerprint(table_digest(counted), table_digest(self.dataset.ranges))
        return Artifact(self.folder / "priors.manifest.json", key, (self.folder / "priors.parquet",))

    @cached_property
    def ensemble(self) -> Artifact:
        members = {
            name: [member.weight, *(job.scores.digest() for job in self.jobs if job.member == name)]
            + ([_stamp(member.scores, name)] if isinstance(member, Outside) else [])
            for name, member in self.members.items()
        }
        rows = self.audit.key, table_digest(self.train[["fold"]])
        settings = self.recipe.model_dump(include={"priors", "decisions"})
        settings["objective_is_named"] = "objective" in self.recipe.decisions.model_fields_set  # Masks heed only that.
        venomous = None if self.venomous is None else self.venomous.tolist()
        key = fingerprint(rows, self.priors.key, self.priors.digest(), settings, members, venomous)
        files = tuple(self.folder / name for name in ("test.parquet", "held_out.parquet"))
        return Artifact(self.folder / "ensemble.manifest.json", key, files)

    @cached_property
    def submission(self) -> Artifact:
        states = [(job.weights.state(), job.scores.state()) for job in self.jobs]
        key = fingerprint(
            self.ensemble.key, self.ensemble.digest(), self.recipe.model_dump(exclude={"hardware"}), states
        )
        form = self.dataset.submission
        key = fingerprint(
            key, form.header, form.ids.tolist(), form.observation_ids.tolist(), self.dataset.names.tolist()
        )
        files = *self.report_files.values(), *[self.submission_csv] * bool(len(form.ids))
        return Artifact(self.folder / "submission.manifest.json", key, files)

    @property
    def submission_csv(self) -> Path:
        return self.workspace.submissions / f"{self.name}.csv"

    @property
    def report_files(self) -> dict[str, Path]:
        endings = {"json": ".json", "species": "-species.csv", "page": ".html"}
        return {kind: self.workspace.submissions / f"{self.name}{ending}" for kind, ending in endings.items()}

    def check_settings(self) -> None:
        """A fault that only a late stage would meet is raised now, before the training is paid for."""
        _ = self.prior_fields, self.group_by, self.venomous
        for name, member in self.members.items():
            if isinstance(member, Outside):
                _stamp(member.scores, name)

    def is_done(self, stage: str, artifact: Artifact) -> bool:
        return stage not in self.redo and artifact.is_usable()

    def _folds_of(self, name: str, model: Model) -> list[int | None]:
        present = sorted(fold for fold in self.train["fold"].unique().tolist() if fold >= 0)
        wanted = present if model.folds == "all" else sorted(set(model.folds))
        for fold in wanted:
            if fold not in present or (self.train["fold"] == fold).all():
                fault = "has no photos in" if fold not in present else "has no photos outside"
                raise InputError(
                    f"members.{name} holds out fold {fold}, but {self.folds_file} {fault} it. Its folds are {present}. "
                    f"To split anew: --redo folds. To train on everything: --set 'members.{name}.folds=[]'"
                )
        return [*wanted, None] if model.final_fit or not wanted else [*wanted]


def _has_photos(dataset: Dataset) -> bool:
    locations = dataset.train["location"]
    return any(os.path.isfile(dataset.folder / path) for path in locations.iloc[:: 1 + len(locations) // PATHS_TRIED])


def _stamp(scores: Path, member: str) -> object:
    """An outside file can be gigabytes, so only a small one is known by its content."""
    if not scores.is_file():
        raise InputError(f"members.{member}.scores names {scores}, which is not a file.")
    status = os.stat(scores)
    return file_digest(scores) if status.st_size < 2**24 else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
