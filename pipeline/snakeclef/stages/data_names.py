"""The name under which a data set's folds, audit and submissions are kept. Two folders called `data` get two."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from snakeclef.artifacts import FORMAT, check_format, file_digest
from snakeclef.stages import migration
from snakeclef.tables.dataset import Dataset, table_digest
from snakeclef.tables.finding import holds_anything
from snakeclef.tables.folds import read_fold_table
from snakeclef.workspace import Workspace, file_name, write_json

ENDING = ".data.json"
SAMPLE = 32

# folder, table (a digest of its paths and labels), and photos: a sample of [location, digest].
Record = dict[str, Any]


@dataclass(frozen=True)
class DataNames:
    workspace: Workspace

    def name_of(self, dataset: Dataset) -> str:
        """The name that it had before, also after a move or an edit. Else the first that is free."""
        folder = dataset.folder.resolve()
        alike = [name for name, record in self._records.items() if Path(record["folder"]).name == folder.name]
        for name in sorted(alike, key=lambda name: self._records[name]["folder"] != str(folder)):
            if _has_the_photos(self._records[name], dataset) and not _is_a_variant(self._records[name], dataset):
                return name
        return next(name for name in _possible_names(folder) if self._is_free(name, dataset))

    def related(self, dataset: Dataset) -> list[str]:
        """The names of the data sets that have mostly the same photos."""
        return [name for name, record in self._records.items() if _has_the_photos(record, dataset)]

    def record(self, name: str, dataset: Dataset) -> None:
        sample = _sample(dataset.train)
        photos = [sample["location"].tolist(), sample["digest"].where(sample["short_side"] > 0, "").tolist()]
        record = {
            "format": FORMAT,
            "folder": str(dataset.folder.resolve()),
            "table": _table(dataset),
            "photos": [list(photo) for photo in zip(*photos, strict=True)],
        }
        if record != self._records.get(name):
            write_json(self.workspace.folds / f"{name}{ENDING}", record)

    @cached_property
    def _records(self) -> dict[str, Record]:
        records = {}
        for path in sorted(self.workspace.folds.glob(f"*{ENDING}")):
            with suppress(ValueError):
                record = json.loads(path.read_bytes())
                check_format(record.get("format"), path)
                records[path.name.removesuffix(ENDING)] = record
        return records

    def _is_free(self, name: str, dataset: Dataset) -> bool:
        """Files that have no record, as 0.1.0's, are judged by the photos that they list."""
        if name in self._records:
            return False
        listed = migration.checked_photos(self.workspace.audits / name)
        if listed is None:
            path = min(self.workspace.folds.glob(f"{name}-[0-9]*fold-by-*.csv"), default=None)
            if path is None:
                return True
            listed = pd.DataFrame({"location": read_fold_table(path)["file_path"], "digest": ""})
        return _has_the_photos({"photos": _sample(listed)[["location", "digest"]].to_numpy().tolist()}, dataset)


def _possible_names(folder: Path) -> Iterator[str]:
    yield file_name(folder.name)
    longer = file_name(f"{folder.parent.name}-{folder.name}")
    yield longer
    yield from (f"{longer}-{number}" for number in count(2))


def _has_the_photos(record: Record, dataset: Dataset) -> bool:
    """At least half of the sample: by content where the file is still in its place, and else by its name."""
    same, elsewhere = 0, []
    for location, digest in record["photos"]:
        if digest and (dataset.folder / location).is_file():
            with suppress(OSError):
                same += file_digest(dataset.folder / location) == digest
        else:
            elsewhere.append(location.rpartition("/")[2])
    if 2 * same < len(record["photos"]) and elsewhere:
        names = dataset.photos["file_path"].str.replace(r"^.*/", "", regex=True)
        present = set(names[names.isin(elsewhere)])
        same += sum(name in present for name in elsewhere)
    return 2 * same >= len(record["photos"])


def _is_a_variant(record: Record, dataset: Dataset) -> bool:
    """The recorded folder is still there, so this one is no move of it; and it is no plain copy either."""
    folder = Path(record["folder"])
    return folder != dataset.folder.resolve() and holds_anything(folder) and record["table"] != _table(dataset)


def _table(dataset: Dataset) -> str:
    return table_digest(dataset.photos[["file_path", "class_id"]])


def _sample(photos: pd.DataFrame) -> pd.DataFrame:
    return photos.iloc[:: 1 + len(photos) // SAMPLE]
