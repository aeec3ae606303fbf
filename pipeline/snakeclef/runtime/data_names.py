"""The name under which a data set's folds, audit and submissions are kept. Two folders called `data` get two."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import file_digest
from snakeclef.errors import InputError
from snakeclef.runtime import migration
from snakeclef.tables.columns import places
from snakeclef.tables.data_folder import holds_anything
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.folds import read_fold_table
from snakeclef.tables.scores import read_small_table, write_table
from snakeclef.workspace import Workspace, file_name

ENDING = ".data.parquet"
LABELS = ["file_path", "class_id"]
SAMPLE, LEAST_SHARED = 32, 0.25


@dataclass(frozen=True)
class DataNames:
    """Each name has a record, with a row for each photo: folder, file_path, class_id, location and digest."""

    workspace: Workspace
    dataset: Dataset

    @cached_property
    def name(self) -> str:
        """The one that this data had before, also after a move or an edit. Else the first that is free."""
        here, folders = self.dataset.folder.resolve(), {name: self._folder(name) for name in self._records}
        for name in sorted(folders, key=lambda name: folders[name] != here):
            if folders[name].name == here.name and self._shares_photos(name) and not self._is_a_variant(name):
                return name
        longer = file_name(f"{here.parent.name}-{here.name}")
        possible = chain([file_name(here.name), longer], (f"{longer}-{number}" for number in count(2)))
        return next(name for name in possible if name not in folders)

    @cached_property
    def related(self) -> list[str]:
        """Its own name, then those of the other data sets that have many of its photos."""
        return [self.name, *(name for name in self._records if name != self.name and self._shares_photos(name))]

    def record(self, checked: Dataset) -> None:
        photos, earlier = checked.photos.reset_index(drop=True), self._records.get(self.name)
        digests = photos["digest"].where(photos["short_side"] > 0, "")
        record = photos[[*LABELS, "location"]].assign(digest=digests, folder=str(checked.folder.resolve()))
        knows_less = earlier is not None and (digests == "").all() and (earlier["digest"] != "").any()
        if not knows_less and (earlier is None or not earlier.equals(record)):
            write_table(self.workspace.folds / f"{self.name}{ENDING}", record)

    @cached_property
    def _records(self) -> dict[str, pd.DataFrame]:
        """Files that have no record, as 0.1.0's, are judged by the photos that they list."""
        records = {}
        for path in sorted(self.workspace.folds.glob(f"*{ENDING}")):
            with suppress(InputError):
                records[path.name.removesuffix(ENDING)] = read_small_table(path)
        for folder in sorted(self.workspace.audits.glob("*")):
            if folder.name not in records and (checks := migration.checked_photos(folder)) is not None:
                records[folder.name] = checks.assign(file_path=checks["location"])
        for path in sorted(self.workspace.folds.glob("*fold-by-*-seed*.csv")):
            if (name := path.name.rpartition("fold-by-")[0].rpartition("-")[0]) not in records:
                with suppress(InputError):
                    records[name] = read_fold_table(path).assign(location="", digest="")
        return records

    @cached_property
    def _sampled_digests(self) -> pd.Series:
        digests = _sample(self.dataset.photos)["location"].map(self._digest)
        return digests[digests != ""]

    def _folder(self, name: str) -> Path:
        """Where no folder is recorded, any of that name may be meant."""
        if "folder" in (record := self._records[name]):
            return Path(record["folder"].iloc[0])
        here = self.dataset.folder.resolve()
        return here if file_name(here.name) == name else Path(name)

    def _shares_photos(self, name: str) -> bool:
        """Many of its photos are still in their places, or many of ours are among its."""
        record = self._records[name]
        theirs = _sample(record[record["digest"] != ""])
        if theirs.empty or self._sampled_digests.empty:  # With no bytes to compare, the file names must do.
            names = _file_names(_sample(self.dataset.train))
            return self._has_the_same_table(record) or _many(places(names, _file_names(record)) >= 0)
        in_place = theirs["location"].map(self._digest)
        if _many(in_place == theirs["digest"]) or _many(places(self._sampled_digests, record["digest"]) >= 0):
            return True
        # SnakeCLEF's photos of another size have taken the place of those that it knew.
        return bool((in_place == "").all()) and self._has_the_same_table(record)

    def _is_a_variant(self, name: str) -> bool:
        """The recorded folder is still there, so this one is no move of it; and it is no plain copy either."""
        folder = self._folder(name)
        is_another = folder != self.dataset.folder.resolve() and holds_anything(folder)
        return is_another and not self._has_the_same_table(self._records[name])

    def _has_the_same_table(self, record: pd.DataFrame) -> bool:
        return "class_id" in record and record[LABELS].equals(self.dataset.photos[LABELS].reset_index(drop=True))

    def _digest(self, path: str) -> str:
        try:
            return file_digest(self.dataset.folder / path)
        except (OSError, ValueError):
            return ""


def _many(matches: pd.Series | np.ndarray) -> bool:
    return bool(matches.mean() >= LEAST_SHARED)


def _file_names(photos: pd.DataFrame) -> pd.Series:
    return photos["file_path"].str.replace(r"^.*/", "", regex=True)


def _sample(photos: pd.DataFrame) -> pd.DataFrame:
    return photos.iloc[:: 1 + len(photos) // SAMPLE]
