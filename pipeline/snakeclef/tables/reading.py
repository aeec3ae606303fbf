"""The one reader of CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError

# Our name for a column, and the headers that it may have, best first.
Columns = Mapping[str, Sequence[str]]

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 30
UNKNOWN = "unknown"
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), "True")
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), "False")
FLAGS |= dict.fromkeys(("", UNKNOWN, "na", "n/a", "nan", "null", "none"), UNKNOWN)


def plain(header: str) -> str:
    """`ObservationId`, `observation_id` and `Observation ID` are one header."""
    return re.sub(r"[\W_]+", "", header.casefold())


def read_table(path: Path, required: Columns, optional: Columns | None = None) -> pd.DataFrame:
    """Every cell as stripped text, indexed by its row in the file. No required cell is empty.

    Known columns take our names, and the others keep their own.
    """
    text = read_text(path)
    skipped, separator = _find_header(path, text, required)
    body = text.split("\n", skipped)[-1]
    try:
        cells = pd.read_csv(
            io.BytesIO(body.encode()), sep=separator, header=None, dtype=str,
            na_filter=False, skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except pd.errors.ParserError as error:
        cause = str(error).split("error: ")[-1].strip()
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + skipped), cause)
        raise InputError(f"{path}: {cause}. Put quotes around each cell that holds {separator!r}.") from None
    cells = cells.apply(lambda column: column.str.strip())
    cells.index += skipped + 1
    header = cells.iloc[0]
    table = cells[cells.ne("").any(axis=1) & cells.ne(header).any(axis=1)]
    table = _name_columns(path, table, header.tolist(), {**(optional or {}), **required})
    if table.empty:
        raise InputError(f"{path} has a header and no rows. Fetch or save it again.")
    for name in required:
        refuse_rows(path, table[name], table[name] == "", "is empty. Fill it in, or delete the row")
    return table


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, row {row}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def refuse_rows(path: Path, column: pd.Series, faulty: pd.Series, complaint: str) -> None:
    """Raise for the first faulty row, if there is one."""
    if faulty.any():
        row, value = next(iter(column[faulty].items()))
        others = f" ({faulty.sum():,} rows are like this)" if faulty.sum() > 1 else ""
        raise InputError(f"{path}, row {row}: {column.name} {f'{value!r} ' if value else ''}{complaint}{others}.")


def as_ids(path: Path, column: pd.Series) -> pd.Series:
    """Ids stay text, but whole numbers lose the `.0` that a spreadsheet gave them."""
    rounded = column.str.fullmatch(r"\d[.,]\d+E\+\d+")
    refuse_rows(path, column, rounded, "has lost digits in a spreadsheet. Save the column as text")
    if column.str.fullmatch(r"(-?\d+([.,]0{1,2})?)?").all():
        return column.str.replace(r"[.,]0+$", "", regex=True)
    return column


def as_flags(path: Path, column: pd.Series) -> pd.Series:
    flags = column.str.lower().map(FLAGS)
    refuse_rows(path, column, flags.isna(), "is not a flag. Write True, False or unknown")
    return flags


def as_paths(column: pd.Series) -> pd.Series:
    return column.str.replace("\\", "/", regex=False).str.removeprefix("./")


def as_categories(column: pd.Series) -> pd.Series:
    return column.mask(column.str.lower().isin(["", UNKNOWN]), UNKNOWN)


def _find_header(path: Path, text: str, required: Columns) -> tuple[int, str]:
    """The lines above the header, and the separator: those that show the most required columns."""
    nearest: tuple[list[str], list[str]] | None = None
    for number, line in enumerate(islice(io.StringIO(text), HEADER_SEARCH_LINES)):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            present = {plain(cell) for cell in cells}
            absent = [names[0] for names in required.values() if present.isdisjoint(map(plain, names))]
            if not absent:
                return number, separator
            if any(cells) and (nearest is None or len(absent) < len(nearest[0])):
                nearest = absent, cells
    if nearest is None:
        raise InputError(f"{path} is empty. Fetch or save it again.")
    absent, cells = nearest
    raise InputError(
        f"{path} has no column {some(absent)}. Its header reads: {some(cells, 12)[:300]}. Add or rename it."
    )


def _name_columns(path: Path, table: pd.DataFrame, header: list[str], known: Columns) -> pd.DataFrame:
    plain_header = [plain(cell) for cell in header]
    repeated = [name for name, count in Counter(plain_header).items() if name and count > 1]
    if repeated:
        raise InputError(f"{path} has two columns named {header[plain_header.index(repeated[0])]!r}. Delete one.")
    names = {place: cell for place, cell in enumerate(header) if plain_header[place]}
    for ours, theirs in known.items():
        found = [plain_header.index(plain(name)) for name in theirs if plain(name) in plain_header]
        if found:
            names = {place: name for place, name in names.items() if name != ours} | {found[0]: ours}
    return table[sorted(names)].rename(columns=names)
