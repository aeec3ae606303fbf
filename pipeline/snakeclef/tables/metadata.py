"""One spelling for a metadata value, whether it comes from a training table, a test table or a flag."""

import pandas as pd

from snakeclef.tables.reading import BLANKS, FLAGS, UNKNOWN

FLAG_FIELDS = ("endemic", "captive")
NAMIBIA = "NA"


def as_metadata(column: pd.Series) -> pd.Series:
    """The column's name is the field's."""
    if column.name in FLAG_FIELDS:
        return column.str.lower().map(FLAGS).fillna(column)
    if column.name == "code":
        return column.map({value: _as_code(value) for value in column.unique()}).astype(str)
    return column.mask(column.str.lower().isin(["", UNKNOWN]), UNKNOWN)


def _as_code(text: str) -> str:
    """`Germany` and `DEU` are `DE`. What names no country stays, in capitals."""
    if text.lower() in BLANKS and text.upper() != NAMIBIA:
        return UNKNOWN
    if (len(text) == 2 and text.upper() != "UK") or any(map(str.isdigit, text)):
        return text.upper()
    from snakeclef.tables.countries import country_code  # Its import is slow, and most tables need none.

    return country_code(text) or text.upper()
