"""The one reader of CSV files, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from snakeclef.console import some
from snakeclef.errors import InputError

# Our name for a column, and the headers that it may have, best first.
Columns = Mapping[str, Sequence[str]]

SEPARATORS = ",;\t|"
MAX_ROWS = 5_000_000
MAX_BYTES = 2**31
HEADER_SEARCH_LINES = 30
FORMULA = r"[=+\-@]"
UNKNOWN = "unknown"
BLANKS = ("", UNKNOWN, "na", "n/a", "#n/a", "nan", "null", "none")
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), "True")
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), "False")
FLAGS |= dict.fromkeys(BLANKS, UNKNOWN)


def plain(header: str) -> str:
    """`ObservationId`, `observation_id` and `Observation ID` are one header."""
    return re.sub(r"[\W_]+", "", header.casefold())


def read_table(path: Path, required: Columns, optional: Columns | None = None) -> pd.DataFrame:
    """As `read_columns`, but known columns take our names, and no required cell is empty."""
    table = read_columns(path, required)
    for ours, theirs in {**(optional or {}), **required}.items():
        if found := find_headers(table, theirs):
            table = table.drop(columns=[ours] * (ours in table and ours != found[0])).rename(columns={found[0]: ours})
    for name in required:
        refuse_empty(path, table[name])
    return table


def read_columns(path: Path, required: Columns) -> pd.DataFrame:
    """Every cell as stripped text, indexed by its row in the file. The header is the line with the required columns."""
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + HEADER_SEARCH_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} rows. Use a part of it.")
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
    suspects = cells[cells[0].isin(["", header[0]])]  # of being empty, or the header again
    table = cells.drop(suspects.index[suspects.eq("").all(axis=1) | suspects.eq(header).all(axis=1)])
    if table.empty:
        raise InputError(f"{path} has a header and no rows. Fetch or save it again.")
    header = header[header.map(plain) != ""]
    if len(repeated := header[header.map(plain).duplicated()]):
        raise InputError(f"{path} has two columns named {repeated.iloc[0]!r}. Delete one.")
    named: pd.DataFrame = table[header.index].set_axis(header.tolist(), axis=1)
    if absent := [name for name, names in required.items() if not find_headers(named, names)]:
        raise InputError(f"{path} has no column {some(absent)}, since a header spans several lines. Put it on one.")
    return named


def find_headers(table: pd.DataFrame, wanted: Sequence[str]) -> list[str]:
    """The table's own headers for those of `wanted` that it has, in that order."""
    headers = {plain(header): header for header in table.columns}
    return list(dict.fromkeys(headers[plain(name)] for name in wanted if plain(name) in headers))


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB for a table. Use a part of it.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, row {row}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def places(keys: pd.Series, among: pd.Series | pd.Index) -> np.ndarray:
    """[keys]: the first place of each, or -1. pandas' own lookups turn every string into a Python object."""
    if keys.empty or among.empty:
        return np.full(len(keys), -1)
    return np.asarray(pc.index_in(pa.array(keys), value_set=pa.array(among)).fill_null(-1), int)


def refuse_rows(path: Path, column: pd.Series, faulty: pd.Series, complaint: str) -> None:
    """Raise for the first faulty row, if there is one."""
    if faulty.any():
        row, value = next(iter(column[faulty].items()))
        others = f" ({faulty.sum():,} rows are like this)" if faulty.sum() > 1 else ""
        raise InputError(f"{path}, row {row}: {column.name} {f'{value!r} ' if value else ''}{complaint}{others}.")


def refuse_empty(path: Path, column: pd.Series) -> None:
    refuse_rows(path, column, column == "", "is empty. Fill it in, or delete the row")


def is_blank(column: pd.Series) -> pd.Series:
    """What programs write for nothing. Not for every column: `NA` is also a country."""
    return column.str.lower().isin(BLANKS)


def as_ids(path: Path, column: pd.Series) -> pd.Series:
    """Ids stay text, but whole numbers lose the `.0` that a spreadsheet gave them."""
    rounded = column.str.fullmatch(r"\d[.,]\d+E\+\d+")
    refuse_rows(path, column, rounded, "has lost digits in a spreadsheet. Save the column as text")
    if (column.str.fullmatch(r"-?\d+([.,]0{1,2})?") | is_blank(column)).all():
        return column.str.replace(r"[.,]0+$", "", regex=True)
    return column


def as_flags(path: Path, column: pd.Series) -> pd.Series:
    flags = column.str.lower().map(FLAGS)
    refuse_rows(path, column, flags.isna(), "is not a flag. Write True, False or unknown")
    return flags


def as_paths(column: pd.Series) -> pd.Series:
    return column.str.replace("\\", "/", regex=False).str.removeprefix("./")


def as_spreadsheet_text(column: pd.Series) -> pd.Series:
    """For a CSV that we write: a spreadsheet would run `=1+1`."""
    return column.mask(column.str.match(FORMULA) & ~column.str.fullmatch(r"-\d+"), "'" + column)


def _find_header(path: Path, text: str, required: Columns) -> tuple[int, str]:
    """The lines above the header, and the separator: those that show the most required columns."""
    nearest: tuple[list[str], list[str]] | None = None
    for number, line in enumerate(text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            present = {plain(cell) for cell in cells}
            absent = [name for name, names in required.items() if present.isdisjoint(map(plain, names))]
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
