"""The one photo table that every layout becomes."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.reading import plain

# Columns of the photo table that are not metadata.
OWN_COLUMNS = (
    "file_path",
    "location",
    "split",
    "class_id",
    "name",
    "answer",
    "digest",
    "short_side",
    "problem",
    "usable",
)


@dataclass(frozen=True)
class Dataset:
    """A row of `photos` for each row of the user's tables.

    file_path       the photo's key, as the table gives it
    location        where the file is, relative to `folder`
    split           train or test
    observation_id  the unit that is scored
    class_id, name  the label and the species' name; empty for test photos
    answer          a test photo's label, where the data has it: scored in the report, and used for nothing else
    digest, short_side, problem, usable   what the check of the file found
    Any other column is metadata, as text.
    """

    folder: Path
    layout: str
    photos: pd.DataFrame
    submission_header: tuple[str, str]
    # Where the organisers list each species: the columns code and class_id.
    ranges: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({"code": [], "class_id": []}, dtype=str))
    notes: tuple[str, ...] = ()

    @cached_property
    def train(self) -> pd.DataFrame:
        return self.photos[self.photos["split"] == "train"]

    @cached_property
    def test(self) -> pd.DataFrame:
        return self.photos[self.photos["split"] == "test"]

    @cached_property
    def classes(self) -> pd.Index:
        """The class map: logit i belongs to class id `classes[i]`."""
        return class_map(self.train["class_id"].unique())

    def column(self, wanted: str, setting: str) -> str:
        """The metadata column that a setting names."""
        metadata = [name for name in self.photos.columns if name not in OWN_COLUMNS]
        for name in metadata:
            if plain(name) == plain(wanted):
                return name
        raise InputError(f"{setting} names the column {wanted!r}, but the data's columns are {some(metadata, 20)}.")


def class_map(class_ids: Iterable[str]) -> pd.Index:
    """Numbers in numeric order, then text."""
    return pd.Index(sorted(class_ids, key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name)))


def table_digest(table: pd.DataFrame) -> str:
    """A fingerprint of the cells alone, so that it outlives an upgrade of pandas."""
    digest = hashlib.sha256()
    for name in table.columns:
        digest.update("\0".join([name, *table[name].astype(str).tolist()]).encode())
    return digest.hexdigest()[:16]
