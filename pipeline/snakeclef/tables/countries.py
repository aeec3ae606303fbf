"""The organisers' ISO mapping: which species is listed for which country."""

import re
import unicodedata
from functools import cache
from pathlib import Path

import pandas as pd
import pycountry

from snakeclef.tables.reading import FLAGS, as_flags, read_table

# Names that ISO 3166 has dropped, shortened or never had.
OTHER_NAMES = {
    "bonaire": "BQ", "sint eustatius and saba": "BQ", "us virgin islands": "VI", "vatican": "VA", "kosovo": "XK",
    "turkey": "TR", "swaziland": "SZ", "macedonia": "MK", "russia": "RU", "brunei": "BN", "cape verde": "CV",
    "ivory coast": "CI", "east timor": "TL", "burma": "MM", "macau": "MO", "palestine": "PS", "micronesia": "FM",
    "democratic republic of the congo": "CD", "republic of congo": "CG", "saint martin": "MF", "sint maarten": "SX",
    "falkland islands": "FK", "cocos islands": "CC", "saint helena": "SH", "uk": "GB",
}  # fmt: skip


def country_code(name: str) -> str | None:
    """The alpha-2 code of an exact name. No fuzzy search: it takes Niger for Nigeria."""
    return _codes().get(_letters(name))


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


def is_known_code(code: str) -> bool:
    return len(code) == 2 and country_code(code) == code


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", unicodedata.normalize("NFKD", name).lower())


@cache
def _codes() -> dict[str, str]:
    codes = {_letters(name): code for name, code in OTHER_NAMES.items()}
    for country in pycountry.countries:
        names = dict(country)
        for kind in ("alpha_2", "alpha_3", "name", "official_name", "common_name"):
            if kind in names:
                codes[_letters(names[kind])] = names["alpha_2"]
    return codes
