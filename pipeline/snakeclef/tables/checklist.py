"""A local checklist: which of a model's classes a user expects."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import some, warn
from snakeclef.errors import InputError
from snakeclef.tables.csv_reader import HEADER_SEARCH_LINES, SEPARATORS, plain, read_text, split_line
from snakeclef.tables.data_folder import UNREAD_ENDINGS
from snakeclef.tables.headers import LABEL_HEADERS

MOST_BYTES = 50 * 10**6
QUOTED_CELL = rf'(?<![^\n {SEPARATORS}])"(?:[^"]|"")*+"(?![^\n {SEPARATORS}])'  # It may hold line breaks.
ID_HEADER = "classid"
NAME_HEADERS = {*map(plain, LABEL_HEADERS), "name", "binomial", "latinname", "taxonname", "commonname", "englishname"}
PRESENCE_HEADERS = {"present", "presence", "occurs", "occurrencestatus", "include", "included"}
ABSENT = {"", "0", "00", "no", "n", "false", "f", "absent"}


def read_checklist(path: Path, species: pd.DataFrame) -> np.ndarray:
    """[classes]: True for each that the file lists. species: class_id and name."""
    if path.suffix.lower()[1:] in UNREAD_ENDINGS:
        raise InputError(f"{path} is in a format that is not read. Save it as CSV.")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES // 10**6} MB for a checklist.")
    text = re.sub(QUOTED_CELL, lambda cell: cell[0].replace("\n", " "), read_text(path))
    lines = [line for line in text.splitlines() if plain(line)]
    entries = _column(lines, _classes_by_words(species["name"]))
    if entries is None:
        rows = [[cell for cell in _cells(line) if plain(cell)] for line in lines if not line.lstrip().startswith("#")]
        # Beside a name, a number counts rows or animals, and is no class id.
        has_words = any(not cell.isdecimal() for row in rows if len(row) > 1 for cell in row)
        entries = [[cell for cell in row if not (has_words and cell.isdecimal())] for row in rows]
        entries = [[cell] for cell in entries[0]] if len(entries) == 1 else entries
    return _listed(entries, species, str(path))


def as_checklist(names: Iterable[object], species: pd.DataFrame) -> np.ndarray:
    return _listed([[str(name).strip()] for name in names], species, "The checklist")


def _listed(entries: list[list[str]], species: pd.DataFrame, source: str) -> np.ndarray:
    """entries: for each species, the cells that may name it."""
    by_words, by_id = _classes_by_words(species["name"]), {str(id): [at] for at, id in enumerate(species["class_id"])}
    listed, strangers = np.zeros(len(species), bool), []
    for cells in filter(None, entries):
        found = [
            place
            for cell in cells
            for place in by_id.get(cell, by_id.get(cell.removesuffix(".0"))) or _find(cell, by_words)
        ]
        listed[found] = True
        if not found:
            strangers.append(cells[0][:80])
    if not listed.any():
        raise InputError(
            f"{source} names none of the model's species. Write one on each line, "
            f"as the model does: {some(species['name'], 3)}."
        )
    if strangers:
        warn(f"{source} has {len(strangers):,} entries that the model cannot name: {some(strangers)}.")
    return listed


def _column(lines: list[str], by_words: dict[str, list[int]]) -> list[list[str]] | None:
    """The column under a usual header that names the most classes, without the rows that are marked as absent."""
    columns = []
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        separator = max(SEPARATORS, key=lambda sign: (line.count(sign), sign == "\t"))
        headers = list(map(plain, split_line(line, separator)))
        if not NAME_HEADERS.intersection(headers):
            continue
        rows = [dict(zip(headers, split_line(row, separator), strict=False)) for row in lines[number + 1 :]]
        for flag in PRESENCE_HEADERS.intersection(headers):
            if any(row.get(flag) for row in rows):
                rows = [row for row in rows if plain(row.get(flag, "")) not in ABSENT]
        for header in filter(NAME_HEADERS.__contains__, headers):
            cells = [cell for row in rows if (cell := row.get(header)) and plain(cell) != header and cell[0] != "#"]
            if (hits := sum(bool(_find(cell, by_words)) for cell in cells)) or header == ID_HEADER:
                columns.append((len(headers) > 1, hits, [[cell] for cell in cells]))  # A title may read `Species`.
    return max(columns, key=lambda column: column[:2])[2] if columns else None


def _cells(line: str) -> list[str]:
    return split_line(line, max(SEPARATORS, key=line.count))


def _words(name: str) -> list[str]:
    """Without the number of a list's item, or of a folder such as `001.Black_footed_Albatross`."""
    return re.findall(r"[^\W_]+", re.sub(r"^\d+[.)]\s*(?=[^\W\d])|['\u2019]", "", name).casefold())


def _classes_by_words(names: pd.Series) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[" ".join(_words(name))].append(place)
    return dict(places)


def _find(cell: str, by_words: dict[str, list[int]]) -> list[int]:
    """A name of several words may go on with an authority, a subspecies or a common name, or stand in brackets."""
    for text in (cell, *re.findall(r"\(([^()]*)\)", cell)):
        words = _words(text)
        for count in (len(words), *range(min(len(words), 8), 1, -1)):
            if words and (places := by_words.get(" ".join(words[:count]))):
                return places
    return []
