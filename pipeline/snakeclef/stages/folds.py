"""Stage 2: the split that every member shares. A photo keeps the fold that it was first given."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.config.recipe import FoldsConfig
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.runtime import migration
from snakeclef.runtime.data_names import DataNames
from snakeclef.tables import folds as split
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import Dataset, table_digest
from snakeclef.tables.folds import ALWAYS_TRAINS, DECLARED_TIES, DETECTED_TIES, NEW, assign_folds, link_groups
from snakeclef.tables.scores import read_small_table, write_table
from snakeclef.workspace import file_name

# The history has every photo that ever had a fold. A photo that was never opened has the digest "".
NO_HISTORY = pd.DataFrame(columns=["file_path", "digest", "fold"], dtype=str).astype({"fold": int})


@dataclass(frozen=True)
class FoldsStage:
    dataset: Dataset
    settings: FoldsConfig
    names: DataNames
    redo: bool

    @property
    def group_by(self) -> str:
        return self.dataset.column(self.settings.group_by, "folds.group_by")

    def path(self, data_name: str) -> Path:
        name = f"{data_name}-{self.settings.count}fold-by-{file_name(self.group_by)}-seed{self.settings.seed}.csv"
        return self.names.workspace.folds / name

    @cached_property
    def output(self) -> Artifact:
        columns = dict.fromkeys(["file_path", "observation_id", "class_id", "in_val", *DETECTED_TIES, self.group_by])
        key = fingerprint(table_digest(self.dataset.train[list(columns)]), self.settings.count, self.settings.seed)
        path = self.path(self.names.name)
        return Artifact(path.with_suffix(".manifest.json"), key, (path,))

    @property
    def file(self) -> Path:
        return self.settings.file or self.path(self.names.name)

    @cached_property
    def train(self) -> pd.DataFrame:
        """The usable training photos, with their folds."""
        assigned = split.read_folds(self.file, self.dataset.train)
        if self.settings.file:
            audits = [self.names.workspace.audits / name for name in self.names.related]
            assigned = migration.with_split_copies_training(assigned, self.dataset.train, audits)
        train = self.dataset.train.assign(fold=assigned)
        return train[train["usable"]]


def folds(stage: FoldsStage) -> None:
    path, train, settings = stage.file, stage.dataset.train, stage.settings
    history = NO_HISTORY if stage.redo else _read_history(stage)
    opened = (train["short_side"] > 0).to_numpy()
    photos = train[["file_path"]].assign(digest=train["digest"].where(opened, ""))
    place = _places_in(history, photos)
    earlier = np.append(history["fold"].to_numpy(), NEW)[place]

    # Near-duplicates found among earlier photos move none of them, which would retrain every model. They go unscored.
    ties = [*DECLARED_TIES, stage.group_by]
    alike = link_groups(train, [*ties, *DETECTED_TIES])
    is_new = (earlier == NEW) | (history["digest"] == "").all()
    joined = np.where(np.isin(alike, alike[is_new]), alike.astype(str), "")
    groups = link_groups(train.assign(original=joined), [*ties, "original"])
    labels = stage.dataset.classes.get_indexer(pd.Index(train["class_id"]))
    usable = opened if opened.any() else ~opened
    assigned = assign_folds(labels, groups, usable, settings.count, settings.seed, train["in_val"].to_numpy(), earlier)

    photos["digest"] = photos["digest"].where(opened, np.append(history["digest"].to_numpy(), "")[place])
    gone = history[~np.isin(np.arange(len(history)), place)]
    with stage.output.making():
        write_table(path.with_suffix(".parquet"), pd.concat([photos.assign(fold=assigned), gone]))
        split.write_folds(path, train, assigned)
    always = assigned == ALWAYS_TRAINS
    sizes = ", ".join(f"{size:,}" for size in np.bincount(assigned[~always], minlength=settings.count))
    say(f"Folds: {sizes} photos, and {always.sum():,} that always train, in {path}")
    if moved := int(((earlier != NEW) & (earlier != assigned)).sum()):
        say(f"  {moved:,} photos changed fold, to keep a group together or a class in training")


def _read_history(stage: FoldsStage) -> pd.DataFrame:
    """This data's, or else that of the same photos under another folder name."""
    if stage.file.exists() and stage.output.manifest() and not stage.output.is_intact(stage.file):
        raise InputError(
            f"{stage.file} has been edited. To train on it, rename it and pass --set folds.file=NEW_NAME. "
            "To discard the edits, delete it."
        )
    for name in stage.names.related:
        path = stage.path(name)
        with suppress(InputError):
            return read_small_table(path.with_suffix(".parquet"))
        if path.exists():
            table = split.read_fold_table(path)
            return table.assign(digest=migration.digests(table["file_path"], stage.names.workspace.audits / name))
    return NO_HISTORY


def _places_in(history: pd.DataFrame, photos: pd.DataFrame) -> np.ndarray:
    """[photos]: each one's row, or -1. By content before path, since relabelling moves a photo to another folder."""
    by_path = places(photos["file_path"].str.strip(), history["file_path"].str.strip())
    by_content = np.where(photos["digest"] != "", places(photos["digest"], history["digest"]), -1)
    is_unchanged = np.append(history["digest"].to_numpy(), "")[by_path] == photos["digest"].to_numpy()
    return np.where(is_unchanged | (by_content < 0), by_path, by_content)
