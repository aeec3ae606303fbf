"""Which file a table's cell means, when it may lack its folder, its extension or its letter case."""

import unicodedata
from collections import defaultdict
from functools import cache
from pathlib import Path

import pandas as pd

from snakeclef.tables.finding import split_of
from snakeclef.tables.reading import as_paths, refuse_rows

AMBIGUOUS = "\0"
NOT_IN_THE_DATA = "is in the data folder. Unpack them there, or name their column: --set data.photo_column=NAME"


class Locator:
    def __init__(self, locations: list[str], complaint: str = NOT_IN_THE_DATA) -> None:
        """`complaint` ends the message for a table that has none of these photos."""
        self.locations, self.complaint = locations, complaint
        self.splits = {split_of_photo(location) for location in locations}
        self._by_ending = cache(self._index)

    def locate(self, table: Path, cells: pd.Series, split: str) -> pd.Series:
        """Paths relative to the data folder; empty where there is no such photo."""
        found = self.find(cells, split)
        complaint = "could be any of several photos. Write its path from the data folder"
        refuse_rows(table, cells, found == AMBIGUOUS, complaint)
        return found

    def find(self, cells: pd.Series, split: str) -> pd.Series:
        return pd.Series([self._find(cell, split) for cell in as_paths(cells).tolist()], cells.index, dtype=str)

    def _find(self, cell: str, split: str) -> str:
        parts = _fold(cell).split("/")
        # A path from another machine shares only its end with ours.
        for depth in range(len(parts), 0, -1) if cell.startswith(("/", "..")) or ":" in parts[0] else [len(parts)]:
            if matches := self._by_ending(depth).get("/".join(parts[-depth:])):
                return self._choose(matches, cell, split)
        return ""

    def _choose(self, matches: list[str], cell: str, split: str) -> str:
        """train/1.jpg and test/1.jpg both answer to `1`. The table's split decides, even if its own is missing."""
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
        for location in self.locations:
            ending = "/".join(_fold(location).split("/")[-depth:])
            index[ending].append(location)
            if "." in ending.rpartition("/")[2]:
                index[ending.rpartition(".")[0]].append(location)
        return index


def split_of_photo(location: str) -> str | None:
    return next(filter(None, map(split_of, reversed(location.split("/")[:-1]))), None)


def _fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()
