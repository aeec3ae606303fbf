"""The one reader of a user's table of photos, for training and for `identify`."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from snakeclef.config.recipe import DataConfig
from snakeclef.errors import InputError
from snakeclef.tables.columns import as_ids, as_paths, is_blank, refuse_empty, refuse_rows
from snakeclef.tables.csv_reader import find_headers, plain
from snakeclef.tables.data_folder import split_of
from snakeclef.tables.dataset import metadata_name
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata

PHOTO_HEADERS = (
    "file_path", "image_path", "photo_path", "img_path", "path", "file_name", "image_file", "image_name", "img_name",
    "image", "images", "image_id", "img_id", "img", "photo", "photo_id", "file", "id_code", "id",
)  # fmt: skip
LABEL_HEADERS = (
    "label", "labels", "class_id", "class", "target", "category_id", "category", "label_id", "class_name", "species",
    "species_id", "species_name", "scientific_name", "binomial_name", "taxon", "taxon_id", "breed",
)  # fmt: skip
OBSERVATION_HEADERS = ("observation_id", "obs_id")
AMBIGUOUS = "\0"
NOT_IN_THE_DATA = "is in the data folder. Unpack them there, or name their column: --set data.photo_column=NAME"


class Headers(NamedTuple):
    """What each column may be called, best first."""

    photo: tuple[str, ...]
    label: tuple[str, ...]
    observation: tuple[str, ...]

    @classmethod
    def of(cls, settings: DataConfig) -> "Headers":
        named = settings.photo_column, settings.label_column, settings.observation_column
        usual = PHOTO_HEADERS, LABEL_HEADERS, OBSERVATION_HEADERS
        return cls(*((name,) if name else names for name, names in zip(named, usual, strict=True)))


class Locator:
    """Which file a table's cell means, when it may lack its folder, its extension or its letter case."""

    def __init__(self, paths: list[str], complaint: str = NOT_IN_THE_DATA) -> None:
        """`complaint` ends the message for a table that has none of these photos."""
        self.paths, self.complaint = paths, complaint
        self.splits = {split_of_photo(path) for path in paths}
        self._by_ending = cache(self._index)

    def find(self, cells: pd.Series, split: str) -> pd.Series:
        """Paths relative to the data folder: empty where there is no such photo, and AMBIGUOUS for several."""
        return pd.Series([self._find(cell, split) for cell in as_paths(cells).tolist()], cells.index, dtype=str)

    def _find(self, cell: str, split: str) -> str:
        parts = _fold(cell).split("/")
        # A path from another machine shares only its end with ours.
        for depth in range(len(parts), 0, -1) if cell.startswith(("/", "..")) or ":" in parts[0] else [len(parts)]:
            if matches := self._by_ending(depth).get("/".join(parts[-depth:])):
                return self._choose(matches, cell, split)
        return ""

    def _choose(self, matches: list[str], cell: str, split: str) -> str:
        """train/1.jpg and test/1.jpg both match `1`. The table's split decides, even if its own is missing."""
        if cell in matches:
            return cell
        if "/" not in cell and {"train", "test"} <= self.splits:
            foreign = ("train", "val") if split == "test" else ("test",)
            matches = [match for match in matches if split_of_photo(match) not in foreign]
        for wanted in (split, None):
            if len(matches) > 1:
                matches = [match for match in matches if split_of_photo(match) == wanted] or matches
        if len(matches) > 1:
            matches = [match for match in matches if cell in match] or matches
        return AMBIGUOUS if len(matches) > 1 else "".join(matches)

    def _index(self, depth: int) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self.paths:
            ending = "/".join(_fold(path).split("/")[-depth:])
            index[ending].append(path)
            if "." in ending.rpartition("/")[2]:
                index[ending.rpartition(".")[0]].append(path)
        return index


def split_of_photo(path: str) -> str | None:
    return next(filter(None, map(split_of, reversed(path.split("/")[:-1]))), None)


def _fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


def read_rows(
    path: Path, table: pd.DataFrame, split: str, headers: Headers, columns: Sequence[str], locator: Locator
) -> pd.DataFrame:
    """A table in the form that `by_photo` takes. Metadata are named as in `columns`, the training table's."""
    cells = photo_cells(path, table, split, headers, locator)
    found = locator.find(cells, split)
    refuse_rows(path, cells, found == AMBIGUOUS, "could be any of several photos. Write its path from the data folder")
    rows = pd.DataFrame({"location": found.mask(found == "", as_paths(cells)), "split": split})
    rows["label"] = next((as_ids(path, table[header]) for header in find_headers(table, headers.label)), "")
    if split != "test":
        refuse_empty(path, rows["label"])
        if rows["label"][~(blank := is_blank(rows["label"]))].str.isdecimal().all():
            refuse_rows(path, rows["label"], blank, "is not a number, as the others are. Fill it in, or delete the row")
        photos = rows.drop_duplicates(["location", "label"])["location"].rename("the photo")
        refuse_rows(path, photos, photos.duplicated(), "has another label in an earlier row. Keep one")
    rows["observation_id"] = rows["location"]
    for header in find_headers(table, headers.observation)[:1]:
        rows["observation_id"] = as_ids(path, table[header]).mask(is_blank, rows["location"])
    spellings = {plain(name): name for name in (*columns, "code", *FLAG_FIELDS)}
    used = find_headers(table, (*headers.photo, *headers.label, *headers.observation))
    for header in [header for header in table.columns if header not in used]:
        name = metadata_name(spellings.get(plain(header), header))
        rows[name] = as_metadata(table[header].rename(name))
    return rows


def photo_cells(path: Path, table: pd.DataFrame, split: str, headers: Headers, locator: Locator) -> pd.Series:
    """The photo's column is the first that leads to photos: `id` may be a row number beside a file name."""
    tried = table.iloc[:: max(1, len(table) // 200)]
    hits = {
        header: (locator.find(as_ids(path, tried[header]), split) != "").sum()
        for header in find_headers(table, headers.photo)
    }
    cells = as_ids(path, table[max(hits, key=hits.__getitem__)])
    refuse_empty(path, cells)
    if locator.paths and not any(hits.values()):
        raise InputError(f"None of the photos in {path}, such as {cells.iloc[0]}, {locator.complaint}")
    return cells
