"""Metadata: one spelling for each value, whether from a table or a flag; countries; and the organisers' ISO mapping."""

import re
import unicodedata
from functools import cache
from pathlib import Path

import pandas as pd

from snakeclef.tables.columns import BLANKS, FLAGS, UNKNOWN, as_flags, map_values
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
        return map_values(column, lambda text: FLAGS.get(text.lower(), text))
    if column.name == "code":
        return map_values(column, _as_code).astype(str)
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
    known = [header for header, code in codes.items() if code]
    # All cells at once, since the table is wide. Only a faulty one needs its column's name.
    cells = pd.concat([pd.Series(dtype=str), *(table[header] for header in known)], ignore_index=True)
    flags = map_values(cells, lambda text: FLAGS.get(text.lower()))
    if flags.isna().any():
        as_flags(path, table[known[flags.isna().to_numpy().argmax() // len(table)]])
    pairs = pd.MultiIndex.from_product([known, table["name"].map(_letters)], names=["header", "name"])
    listed = pairs[flags == "True"].to_frame(index=False).astype(str)
    listed["code"] = listed["header"].map(codes).astype(str)
    listed = listed.merge(species.assign(name=species["name"].map(_letters)), on="name")
    return listed[["code", "class_id"]].drop_duplicates(), [header for header in codes if header not in known]
