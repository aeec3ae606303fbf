"""Bursts: frames that one camera took seconds apart, by their EXIF."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from snakeclef.tables.duplicates.copies import MAX_GROUP
from snakeclef.tables.folds import DETECTED_TIES, link_groups

MAX_GAP_SECONDS = 10
# A longer run of frames is a time lapse or a session at a bench, with many subjects.
MAX_BURST_SECONDS = 60
# More different pictures than this with one time stamp, or in one second, come from a stuck clock.
MAX_PICTURES_AT_ONCE, MAX_PICTURES_A_SECOND = 12, 40
MAX_CHAIN = 2 * MAX_GROUP
STAMP = r"^(\d{4})[:/-](\d\d)[:/-](\d\d)[ T](\d\d:\d\d:\d\d).*\.([0-9]{0,6})[^.]*$"


def find_bursts(checks: pd.DataFrame) -> pd.Series:
    """For each row of `checks` (digest, original, camera, taken), a digest that its burst shares, or empty text."""
    frames = checks.loc[checks["taken"] != "", ["digest", "original", "camera", "taken"]].drop_duplicates("digest")
    frames = frames.assign(seconds=_seconds(frames["taken"])).dropna(subset="seconds")
    at_once = frames.groupby(["camera", "seconds"])["original"].transform("nunique")
    in_second = frames.groupby(["camera", frames["seconds"] // 1])["original"].transform("nunique")
    frames = frames[(at_once <= MAX_PICTURES_AT_ONCE) & (in_second <= MAX_PICTURES_A_SECOND)]
    frames = frames.sort_values(["camera", "seconds", "digest"])
    is_first = (frames["camera"] != frames["camera"].shift()) | (frames["seconds"].diff() > MAX_GAP_SECONDS)
    bounds = [*np.flatnonzero(is_first).tolist(), len(frames)]
    runs = _short_runs(frames["seconds"].to_numpy(float), list(pairwise(bounds)))
    digests = frames["digest"].tolist()
    bursts = {digest: digests[start] for start, stop in runs if stop - start > 1 for digest in digests[start:stop]}
    return checks["digest"].map(bursts).astype(object).fillna("").astype(str)


def without_chains(checks: pd.DataFrame) -> pd.Series:
    """The column original, given digest, original and burst.

    Folds tie by both columns, so a fixed camera's empty frames could join all its bursts. In so long a chain, frames
    that look alike but belong to different bursts are not copies.
    """
    if (checks["burst"] == "").all():
        return checks["original"]
    is_long = checks["digest"].groupby(link_groups(checks, DETECTED_TIES)).transform("nunique") > MAX_CHAIN
    parts = checks[is_long].sort_values("digest").groupby(["original", "burst"])["digest"].transform("first")
    return checks["original"].mask(is_long, parts)


def _seconds(taken: pd.Series) -> pd.Series:
    """NaN for garbage, for a date alone, and for a clock that was never set."""
    text = taken.str.replace(STAMP, r"\1-\2-\3 \4.\g<5>0", regex=True)
    time = pd.to_datetime(text, format="%Y-%m-%d %H:%M:%S.%f", errors="coerce")
    is_date_only = time == time.dt.normalize()
    # An unset clock starts again from New Year at each power-up, so unrelated photos get the same times.
    is_unset = (time.dt.year < 1990) | ((time.dt.day_of_year == 1) & (time.dt.hour == 0))
    return (time - pd.Timestamp(0)).dt.total_seconds().mask(is_date_only | is_unset)


def _short_runs(seconds: np.ndarray, runs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Cut each run (start, stop) at its widest gaps, until no part lasts too long."""
    while runs:
        start, stop = runs.pop()
        if seconds[stop - 1] - seconds[start] <= MAX_BURST_SECONDS:
            yield start, stop
            continue
        gaps = np.diff(seconds[start:stop])
        # Of the gaps that are about the widest, the middle one is cut, so that a time lapse takes n log n.
        widest = np.flatnonzero(gaps >= 0.8 * gaps.max())
        cut = start + 1 + int(widest[len(widest) // 2])
        runs += [(start, cut), (cut, stop)]
