"""Metadata: one spelling for each value, whether from a table or a flag; countries; and the organisers' ISO mapping."""

import re
import unicodedata
from functools import cache
from pathlib import Path

import pandas as pd

from snakeclef.tables.columns import BLANKS, FLAGS, UNKNOWN, as_flags
from snakeclef.tables.csv_reader import read_table

FLAG_FIELDS = ("endemic", "captive")
NAMIBIA = "NA"
# Names that ISO 3166 has dropped, shortened or never had.
OTHER_NAMES = {
    "bonaire": "BQ", "sint eustatius and saba": "BQ", "us virgin islands": "VI", "vatican": "VA", "kosovo": "XK",
    "turkey": "TR", "swaziland": "SZ", "macedonia": "MK", "russia": "RU", "brunei": "BN", "cape verde": "CV",
    "ivory coast": "CI", "east timor": "TL", "burma": "MM", "macau": "MO", "palestine": "PS", "micronesia": "FM",
    "democratic republic of the congo": "CD", "republic of congo": "CG", "saint martin": "MF", "sint maarten": "SX",
    "falkland islands": "FK", "cocos islands": "CC", "saint helena": "SH", "uk": "GB",
}  # fmt: skip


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
    return country_code(text) or text.upper()


def country_code(name: str) -> str | None:
    """The alpha-2 code of an exact name. No fuzzy search: it takes Niger for Nigeria."""
    return _codes().get(_letters(name))


def is_known_code(code: str) -> bool:
    return len(code) == 2 and country_code(code) == code


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", unicodedata.normalize("NFKD", name).lower())


@cache
def _codes() -> dict[str, str]:
    import pycountry  # Its import is slow, and most tables need none.

    codes = {_letters(name): code for name, code in OTHER_NAMES.items()}
    for country in pycountry.countries:
        names = dict(country)
        for kind in ("alpha_2", "alpha_3", "name", "official_name", "common_name"):
            if kind in names:
                codes[_letters(names[kind])] = names["alpha_2"]
    return codes


def read_ranges(path: Path, species: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The listed (code, class_id) pairs, and the headers that name no country. `species`: name, class_id."""
    table = read_table(path, {"name": ("binomial", "binomial_name")})
    codes = {header: country_code(header) for header in table.columns if header != "name"}
    names = table["name"].map(_letters).tolist()
    known = [header for header, code in codes.items() if code]
    # All cells at once, since the table is wide. Only a faulty one needs its column's name.
    flags = pd.concat([pd.Series(dtype=str), *(table[header] for header in known)]).str.lower().map(FLAGS)
    for header in known if flags.isna().any() else ():
        as_flags(path, table[header])
    columns, rows = (flags == "True").to_numpy().reshape(len(known), len(table)).nonzero()
    pairs = [(codes[known[column]], names[row]) for column, row in zip(columns.tolist(), rows.tolist(), strict=True)]
    listed = pd.DataFrame(pairs, columns=["code", "name"], dtype=str)
    listed = listed.merge(species.assign(name=species["name"].map(_letters)), on="name")
    return listed[["code", "class_id"]].drop_duplicates(), [header for header, code in codes.items() if not code]
