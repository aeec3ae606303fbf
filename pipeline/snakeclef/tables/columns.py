"""Columns of text: one spelling for each id, flag and path, and errors that name the row."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from snakeclef.errors import InputError

FORMULA = r"[=+\-@]"
UNKNOWN = "unknown"
BLANKS = ("", UNKNOWN, "na", "n/a", "#n/a", "nan", "null", "none")
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), "True")
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), "False")
FLAGS |= dict.fromkeys(BLANKS, UNKNOWN)


def places(keys: pd.Series, among: pd.Series | pd.Index) -> np.ndarray:
    """[keys]: each one's first position in `among`, or -1. pandas' lookups make a Python object of every string."""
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
    if not column.str.contains("[.,]").any():
        return column
    rounded = column.str.fullmatch(r"\d[.,]\d+E\+\d+")
    refuse_rows(path, column, rounded, "has lost digits in a spreadsheet. Save the column as text")
    if (column.str.fullmatch(r"-?\d+([.,]0{1,2})?") | is_blank(column)).all():
        return column.str.replace(r"[.,]0+$", "", regex=True)
    return column


def as_numbers(path: Path, column: pd.Series, least: float = -np.inf) -> np.ndarray:
    numbers = pd.to_numeric(column.str.replace(",", ".", regex=False), errors="coerce").astype(float)
    refuse_rows(path, column, ~(numbers.abs() < np.inf), "is not a number. Fill it in")
    refuse_rows(path, column, numbers < least, f"is below {least}")
    return numbers.to_numpy()


def numbers_in(column: pd.Series) -> np.ndarray:
    """NaN for a cell that is no number. `pd.to_numeric` makes a Python object of every string."""
    text = column.str.replace(",", ".", regex=False).str.replace("\N{MINUS SIGN}", "-", regex=False)
    numbers = text.where(text.str.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"))
    return np.array(pa.array(numbers, pa.large_string()).cast(pa.float64()), float)


def map_values(column: pd.Series, function: Callable[[str], str | None]) -> pd.Series:
    """As `Series.map`, but with one call for each distinct value."""
    codes, values = pd.factorize(column)
    return pd.Series(values.map(function).take(codes), column.index, name=column.name)


def as_flags(path: Path, column: pd.Series) -> pd.Series:
    flags = map_values(column, lambda text: FLAGS.get(text.lower()))
    refuse_rows(path, column, flags.isna(), "is not a flag. Write True, False or unknown")
    return flags


def as_paths(column: pd.Series) -> pd.Series:
    return column.str.replace("\\", "/", regex=False).str.removeprefix("./")


def as_spreadsheet_text(column: pd.Series) -> pd.Series:
    """For a CSV that we write: a spreadsheet would run `=1+1`."""
    return column.mask(column.str.match(FORMULA) & ~column.str.fullmatch(r"-\d+"), "'" + column)
