"""Copies of one photo: the same bytes, or near-duplicates. It calls `neighbours`, `alignment`, then `comparison`."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import progress
from snakeclef.imaging import THUMBNAIL_SIDE
from snakeclef.tables.duplicates import neighbours

# More files than this that look alike are a fixed scene, and one fold should not get them all.
MAX_GROUP = 64
# After this many neighbours have differed in full, a photo tries no more. Frames of one scene would try them all.
MAX_MISSES = 2
PAIRS_AT_ONCE = 256
UNTRIED, DIFFERENT, SAME = 0, 1, 2
WARP = [f"warp_{entry}" for entry in range(6)]
# What is remembered of a pair: two digests as numbers, how their thumbnails match, and the verdict on the photos.
PAIR_COLUMNS = {"left": "uint64", "right": "uint64", "difference": "float32", "verdict": "int8"}
PAIR_COLUMNS |= dict.fromkeys(WARP, "float32")


def summarise(thumbnails: list[bytes]) -> pd.DataFrame:
    """What is kept of each RGB thumbnail: the columns thumbnail, now grey, and descriptor."""
    blank = bytes(3 * THUMBNAIL_SIDE**2)
    pixels = np.frombuffer(b"".join(one or blank for one in thumbnails), np.uint8)
    pixels = pixels.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
    greys = (pixels @ np.array([0.299, 0.587, 0.114], np.float32)).round().astype(np.uint8)
    columns = {"thumbnail": greys, "descriptor": neighbours.describe(pixels)}
    return pd.DataFrame({name: [row.tobytes() for row in rows] for name, rows in columns.items()}, dtype=object)


def find_originals(folder: Path, checks: pd.DataFrame, known: pd.DataFrame | None) -> tuple[pd.Series, pd.DataFrame]:
    """For each row of `checks` (location, digest, thumbnail, descriptor), a digest that all its copies share.

    The second result lists the pairs that were compared. Passed back as `known`, they are not compared again.
    """
    if known is None:
        known = pd.DataFrame(columns=list(PAIR_COLUMNS)).astype(PAIR_COLUMNS)
    distinct = checks[checks["digest"] != ""].drop_duplicates("digest").sort_values("digest")
    if distinct.empty:
        return checks["digest"], known
    descriptors = np.frombuffer(b"".join(distinct["descriptor"]), np.int8).reshape(len(distinct), -1)
    photos, others, mirrored = neighbours.candidates(descriptors)
    ends = np.sort([photos, others], 0)
    _, firsts, pair_of = np.unique(ends[0] * len(distinct) + ends[1], return_index=True, return_inverse=True)
    ends = ends[:, firsts]
    pairs = _match_thumbnails(distinct, ends, mirrored[firsts], known)
    tries = pd.DataFrame({"photo": photos, "pair": pair_of, "difference": pairs["difference"].to_numpy()[pair_of]})
    tries = tries[np.isfinite(tries["difference"])].sort_values(["difference", "pair"])
    groups, pairs["verdict"] = _link([folder / name for name in distinct["location"]], ends, pairs, tries)
    originals = distinct["digest"].groupby(groups).transform("first")
    return checks["digest"].map(originals.set_axis(distinct["digest"])).fillna(""), pairs


def _match_thumbnails(
    distinct: pd.DataFrame, ends: np.ndarray, mirrored: np.ndarray, known: pd.DataFrame
) -> pd.DataFrame:
    """PAIR_COLUMNS for each pair of rows in ends [2, pairs]."""
    from snakeclef.tables.duplicates.alignment import match_thumbnails  # OpenCV is slow to import.

    left, right = np.frombuffer(bytes.fromhex("".join(distinct["digest"].tolist())), ">u8").astype(np.uint64)[ends]
    pairs = pd.DataFrame({"left": left, "right": right}).merge(known, how="left", on=["left", "right"])
    warps, difference = pairs[WARP].to_numpy(copy=True), pairs["difference"].to_numpy(copy=True)
    thumbnails = distinct["thumbnail"].to_numpy()

    def match(rows: np.ndarray) -> None:
        greys = np.frombuffer(b"".join(thumbnails[ends[:, rows].ravel()]), np.uint8)
        ones, others = greys.reshape(2, -1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        found, difference[rows] = match_thumbnails(ones, others, mirrored[rows])
        warps[rows] = found.reshape(-1, len(WARP))

    new = np.flatnonzero(np.isnan(difference))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(match, [new[start : start + PAIRS_AT_ONCE] for start in range(0, len(new), PAIRS_AT_ONCE)]))
    pairs[WARP], pairs["difference"] = warps, difference
    return pairs.fillna({"verdict": UNTRIED}).astype(PAIR_COLUMNS)


def _link(
    paths: list[Path], ends: np.ndarray, pairs: pd.DataFrame, tries: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray]:
    """A group for each photo, and a verdict for each pair. In each round, every photo tries its next best pair."""
    from scipy.cluster.hierarchy import DisjointSet

    from snakeclef.tables.duplicates.comparison import is_same_picture

    verdicts, warps = pairs["verdict"].to_numpy(copy=True), pairs[WARP].to_numpy().reshape(-1, 2, 3)
    groups, misses = np.arange(len(paths)), np.zeros(len(paths), int)
    sets = DisjointSet(np.unique(ends[:, tries["pair"]]).tolist())

    def compare(pair: int) -> int:
        return SAME if is_same_picture(paths[ends[0, pair]], paths[ends[1, pair]], warps[pair]) else DIFFERENT

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for _, turn in tries.groupby(tries.groupby("photo").cumcount()):
            photos, tried = turn["photo"].to_numpy(), turn["pair"].to_numpy()
            left, right = groups[ends[:, tried]]
            sizes = np.bincount(groups)
            is_open = (left != right) & (sizes[left] + sizes[right] <= MAX_GROUP) & (misses[photos] < MAX_MISSES)
            photos, tried = photos[is_open], tried[is_open]
            new = np.unique(tried[verdicts[tried] == UNTRIED])
            with progress("comparing photos", len(new)) as bar:
                for start in range(0, len(new), PAIRS_AT_ONCE):
                    chunk = new[start : start + PAIRS_AT_ONCE]
                    verdicts[chunk] = list(pool.map(compare, chunk))
                    bar.update(len(chunk))
            misses[photos] += verdicts[tried] == DIFFERENT
            for one, other in ends[:, tried[verdicts[tried] == SAME]].T.tolist():
                if sets.subset_size(one) + sets.subset_size(other) <= MAX_GROUP:
                    sets.merge(one, other)
            groups[list(sets)] = [sets[photo] for photo in sets]
    return groups, verdicts
