"""Where, when and by whom: a table's coordinates become grid cells, and its dates months."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from snakeclef.console import warn
from snakeclef.errors import InputError
from snakeclef.tables import grid
from snakeclef.tables.columns import UNKNOWN, is_blank, map_values, numbers_in
from snakeclef.tables.csv_reader import find_headers, plain

PLACE, SEASON = "latitude and longitude", "time of year"  # the two fields, and their columns in the photo table
LATITUDES = ("latitude", "decimal_latitude", "lat", "gps_latitude", "gps_lat", "location_lat", "latitude_dd")
LONGITUDES = (
    "longitude", "decimal_longitude", "lon", "lng", "long", "gps_longitude", "gps_lon", "location_lon", "longitude_dd",
)  # fmt: skip
DATES = (
    "event_date", "observed_on", "date", "observation_date", "date_observed", "date_taken", "date_time_original",
    "time_observed_at", "date_time", "timestamp", "date_captured",
)  # fmt: skip
OBSERVERS = (
    "observer", "observer_id", "recorded_by", "user_id", "user_login", "photographer", "collector", "rights_holder",
    "creator", "author",
)  # fmt: skip
HEADERS = {PLACE: (*LATITUDES, *LONGITUDES), SEASON: DATES}
REMEDIES = {
    PLACE: "Write both in degrees, not swapped: the latitude from -90 to 90, and the longitude from -180 to 180.",
    SEASON: "Write dates as 2024-03-01. A year has no month, and 01/03/2024 could be in January or in March.",
}
MOST_OUT_OF_RANGE = 0.1  # With more, the columns are swapped or are not degrees, and those in range are wrong too.
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
YEAR_AND_MONTH = r"\b\d{4}(?:[-/:]|\.(?=\d+\.))(\d\d?)\b"  # but not 2019.5
TIME_OF_DAY = r"[T ,]+\d{1,2}:\d\d[^/]*"
SEXAGESIMAL = r"([NSEW]?) ?(-?[\d.]+)(?:[°º ]+([\d.]+)(?:['′’ ]+([\d.]+))?)?[°º'′’\"″” ]*([NSEW]?)"  # noqa: RUF001


def with_place_and_season(rows: pd.DataFrame) -> pd.DataFrame:
    """One table's rows, with PLACE and SEASON where it has columns for them."""
    latitudes, longitudes, dates = (find_headers(rows, headers) for headers in (LATITUDES, LONGITUDES, DATES))
    added = {PLACE: as_cells(rows[latitudes[0]], rows[longitudes[0]])} if latitudes and longitudes else {}
    if dates:
        added[SEASON] = as_months(rows[dates[0]])
    for header in find_headers(rows, ["month"]):
        months = map_values(rows[header], lambda text: _month(text.removesuffix(".0")[:3].lower())).astype(str)
        added[SEASON] = added[SEASON].mask(added[SEASON] == UNKNOWN, months) if dates else months
    return rows.assign(**added)


def from_flags(metadata: Mapping[str, object]) -> tuple[dict[str, object], dict[str, object]]:
    """The values of PLACE and SEASON, where they are given or said to be unknown; and the other metadata."""
    found, others = dict[str, object](), dict(metadata)
    for field, headers in HEADERS.items():
        texts = {name: str(others.pop(name)).strip() for name in metadata if plain(name) in map(plain, headers)}
        if texts := {name: text for name, text in texts.items() if text}:
            row = with_place_and_season(pd.DataFrame([texts])).iloc[0]
            found[field] = row.get(field, UNKNOWN)
            if found[field] == UNKNOWN and not is_blank(row[list(texts)]).all():
                raise InputError(f"{_quoted(row[list(texts)])} gives no {field}. {REMEDIES[field]}")
    return found, others


def as_cells(latitudes: pd.Series, longitudes: pd.Series) -> pd.Series:
    """Programs write 0, 0 for a place that they do not know."""
    north, east = _degrees(latitudes, "NS"), _degrees(longitudes, "EW")
    is_outside = (abs(north) > 90) | (abs(east) > 180)
    is_usable = np.isfinite(north) & np.isfinite(east) & ~is_outside & ((north != 0) | (east != 0))
    is_usable &= is_outside.sum() <= 1 + MOST_OUT_OF_RANGE * is_usable.sum()
    numbers = np.full(len(north), -1)
    numbers[is_usable] = grid.cells(north[is_usable], east[is_usable])
    return pd.Series(numbers, latitudes.index).astype(str).where(is_usable, UNKNOWN)


def _degrees(column: pd.Series, sides: str) -> np.ndarray:
    def from_parts(text: str) -> str:
        """Such as 1°17'30"S, or 1.29 S."""
        found = re.fullmatch(SEXAGESIMAL, text.upper().replace(",", "."))
        if not found or (side := found[1] + found[5]) not in ("", *sides):
            return ""
        degrees = np.abs(pd.to_numeric([part or 0 for part in found.groups()[1:4]], errors="coerce"))
        return str(degrees @ [1, 1 / 60, 1 / 3600] * (-1 if side == sides[1] or found[2][0] == "-" else 1))

    degrees = numbers_in(column)
    if (others := np.isnan(degrees)).any():
        degrees[others] = numbers_in(map_values(column[others], from_parts).astype(str))
    return degrees


def as_days(dates: pd.Series) -> pd.Series:
    return dates.str.replace(TIME_OF_DAY, "", regex=True)


def as_months(dates: pd.Series) -> pd.Series:
    """1 to 12. A column's days after the 12th show whether the day comes first. Without them, nothing is guessed."""
    days = as_days(dates).str.lower()
    either = {day: re.fullmatch(r"(\d\d?)[-/. ]+(\d\d?)[-/. ]+(\d\d|\d{4})", day) for day in days.unique()}
    pairs = {day: (_month(found[1]), _month(found[2])) for day, found in either.items() if found}
    may_hold_month = [all(pair[at] != UNKNOWN for pair in pairs.values() if pair[1 - at] != UNKNOWN) for at in (0, 1)]

    def month(day: str) -> str:
        if day in pairs:
            kept = [one for one, may in zip(pairs[day], may_hold_month, strict=True) if may] or pairs[day]
            months = set(kept) - {UNKNOWN}
        else:  # Darwin Core's 2024-03-01/2024-03-05 has a month, and 2024-01-01/2024-12-31 has none.
            numbers = re.findall(YEAR_AND_MONTH, day) or re.findall(r"^\d{4}(\d\d)\d\d$", day)
            months = set(map(_month, numbers or re.findall("|".join(MONTHS), day)))
        return months.pop() if len(months) == 1 else UNKNOWN

    return map_values(days, month).astype(str)


def _month(text: str) -> str:
    number = MONTHS.index(text) + 1 if text in MONTHS else int(text) if text.isdecimal() else 0
    return str(number) if 1 <= number <= 12 else UNKNOWN


def warn_of_unusable(photos: pd.DataFrame, field: str) -> None:
    """Say which cells were filled in, and yet gave no place or month."""
    lost = photos[photos[field] == UNKNOWN]
    cells = lost[find_headers(lost, HEADERS[field])]
    is_filled = pd.DataFrame({name: ~is_blank(cells[name]) & (numbers_in(cells[name]) != 0) for name in cells})
    if len(cells := cells[is_filled.any(axis=1).reindex(cells.index, fill_value=False)]):
        warn(
            f"{len(cells):,} photos have no usable {field}, and do without that prior, such as "
            f"{lost['location'][cells.index[0]]} with {_quoted(cells.iloc[0])}. {REMEDIES[field]}"
        )


def _quoted(cells: pd.Series) -> str:
    return " and ".join(f"{name} {value!r}" for name, value in cells.items())
