"""Copies of one photo: the same bytes, or resized and saved again. The time grows as n log n."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageFilter

from snakeclef import imaging

ORDERS, NEIGHBOURS, CANDIDATES = 16, 2, 2
THUMBNAIL_LIKENESS = 0.98
DETAIL_SIDE, DETAIL_LIKENESS = 48, 0.85
COLOUR_SIDE, COLOUR_TOLERANCE = 8, 16
ROWS_AT_ONCE = 2**16


def components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A number for each of `count` things, shared by those that the pairs (left, right) connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups: np.ndarray = connected_components(coo_array((np.ones(len(left)), (left, right)), (count, count)))[1]
    return groups


def find_originals(folder: Path, checks: pd.DataFrame) -> pd.Series:
    """For each row of `checks` (location, digest, thumbnail), a digest that all its copies share."""
    distinct = checks[checks["digest"] != ""].drop_duplicates("digest").sort_values("digest")
    if distinct.empty:
        return checks["digest"]
    thumbnails = np.frombuffer(b"".join(distinct["thumbnail"]), np.uint8).reshape(len(distinct), -1)
    pairs = _alike_thumbnails(thumbnails)
    locations = distinct["location"].to_numpy()
    with ThreadPoolExecutor() as pool:
        pairs = pairs[np.flatnonzero(list(pool.map(partial(_same_photo, folder), locations[pairs].tolist())))]
    groups = components(len(distinct), pairs[:, 0], pairs[:, 1])
    originals = distinct["digest"].iloc[np.unique(groups, return_index=True)[1][groups]]
    return checks["digest"].map(originals.set_axis(distinct["digest"])).fillna("")


def _alike_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Each thumbnail's closest few: [pairs, 2]. Sorted by the signs of random projections, copies lie side by side."""
    count, rng = len(thumbnails), np.random.default_rng(0)
    unit = _unit_rows(thumbnails)
    found = []
    for _ in range(ORDERS):
        plane = rng.standard_normal((unit.shape[1], 64), np.float32)
        signs = [
            np.packbits(unit[start : start + ROWS_AT_ONCE] @ plane > 0, 1) for start in range(0, count, ROWS_AT_ONCE)
        ]
        order = np.concatenate(signs).view(">u8")[:, 0].argsort(kind="stable")
        for start in range(0, count, ROWS_AT_ONCE):
            rows = order[start : start + ROWS_AT_ONCE + NEIGHBOURS]
            ordered = unit[rows]
            for gap in range(1, NEIGHBOURS + 1):
                likeness = np.einsum("ij,ij->i", ordered[:-gap], ordered[gap:])
                close = np.flatnonzero(likeness > THUMBNAIL_LIKENESS)
                ends = np.sort([rows[close], rows[close + gap]], 0)
                found.append(pd.DataFrame({"left": ends[0], "right": ends[1], "likeness": likeness[close]}))
    pairs = pd.concat(found).drop_duplicates(["left", "right"]).sort_values("likeness", ascending=False, kind="stable")
    return pairs.groupby("left").head(CANDIDATES)[["left", "right"]].to_numpy()


def _same_photo(folder: Path, pair: Sequence[str]) -> bool:
    """Specimens on one background can share a thumbnail. Copies also share their colours and their detail."""
    colours, details = [], []
    for location in pair:
        photo = imaging.decode((folder / location).read_bytes(), 4 * DETAIL_SIDE)
        colours.append(np.asarray(photo.resize((COLOUR_SIDE,) * 2, Image.Resampling.BILINEAR), int))
        grey = photo.convert("L").resize((DETAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
        details.append(np.asarray(grey, int).ravel() - np.asarray(grey.filter(ImageFilter.BoxBlur(2))).ravel())
    one, other = _unit_rows(np.array(details))
    return bool(one @ other > DETAIL_LIKENESS and np.abs(colours[0] - colours[1]).max() < COLOUR_TOLERANCE)


def _unit_rows(rows: np.ndarray) -> np.ndarray:
    """Centred and scaled, so that a dot product is a correlation."""
    unit = rows.astype(np.float32)
    unit -= unit.mean(1, keepdims=True)
    unit /= np.sqrt(np.einsum("ij,ij->i", unit, unit))[:, None] + 1e-6
    return unit
