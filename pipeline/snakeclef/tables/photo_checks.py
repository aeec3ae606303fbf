"""Check each photo once. A file is opened again only when its size or time has changed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef import imaging
from snakeclef.artifacts import PACKAGE, file_digest, fingerprint
from snakeclef.console import progress
from snakeclef.errors import InputError
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import CHECK_COLUMNS, Dataset
from snakeclef.tables.duplicates import copies
from snakeclef.tables.duplicates.bursts import find_bursts, without_chains
from snakeclef.tables.scores import read_small_table, write_table

CHUNK = 256
SAVE_SECONDS = 60
# The code that shapes a cache. It is named by path, since importing some of it is slow.
SOURCES = ("imaging.py", "tables/photo_checks.py", "tables/duplicates/*.py")


class Unchecked(Exception):
    """Some photos are new or changed, and the caller may not open them."""


def with_checks(
    dataset: Dataset, cache_folder: Path, may_check: bool = True, again: bool = False, start_from: Path | None = None
) -> Dataset:
    """Add the columns digest, original, burst, short_side, problem and usable.

    start_from: the cache folder of a part of these photos, which spares opening them for a first check.
    """
    source = fingerprint([file_digest(file) for pattern in SOURCES for file in sorted(PACKAGE.glob(pattern))])
    cache, pairs_cache = (cache_folder / f"{kind}-{source}.parquet" for kind in ("checks", "pairs"))
    rows, paths = pd.factorize(dataset.photos["location"])
    files = pd.DataFrame({"location": paths, "stamp": _stamps(dataset.folder, paths.tolist())})
    # A cache from a check that was stopped lacks the columns original and burst.
    known = None if again else _read_cache(cache, [*files, *CHECK_COLUMNS])
    if known is None or not known[list(files)].equals(files):
        if not may_check:
            raise Unchecked
        nothing = _checked(files[:0], [])
        earlier = start_from if start_from and not cache.exists() else cache_folder
        known = None if again else _read_cache(earlier / cache.name, nothing.columns.tolist())
        known = nothing if known is None else files.merge(known, on=list(files))
        unknown = files[places(files["location"], known["location"]) < 0]
        known = files.merge(_check_all(dataset.folder, unknown, known, cache), on=list(files))
        pairs = None if again else _read_cache(earlier / pairs_cache.name, list(copies.PAIR_COLUMNS))
        known["original"], pairs = copies.find_originals(dataset.folder, known, pairs)
        known["burst"] = find_bursts(known)
        known["original"] = without_chains(known)
        write_table(pairs_cache, pairs)
        write_table(cache, known)
    found = known[CHECK_COLUMNS].iloc[rows].set_axis(dataset.photos.index)
    return replace(dataset, photos=pd.concat([dataset.photos, found], axis=1).assign(usable=found["digest"] != ""))


def without_checks(dataset: Dataset) -> Dataset:
    """For a recipe of external predictions alone, which opens no photo."""
    photos = dataset.photos.assign(digest=dataset.photos["file_path"], original="", burst="", short_side=0, problem="")
    return replace(dataset, photos=photos.assign(usable=True))


def _read_cache(cache: Path, columns: list[str]) -> pd.DataFrame | None:
    """None for a file that is absent or damaged, since it can be made again."""
    with suppress(InputError):
        table = read_small_table(cache, columns)
        # The checksums do not cover the footer, where damage can lose columns or cells.
        return table if list(table) == columns and table.notna().to_numpy().all() else None
    return None


def _stamps(folder: Path, paths: list[str]) -> np.ndarray:
    stamps = np.zeros(len(paths), np.int64)
    handle = os.open(folder, os.O_RDONLY)
    for row, path in enumerate(paths):
        with suppress(OSError, ValueError):
            status = os.stat(path, dir_fd=handle)
            stamps[row] = hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    os.close(handle)
    return stamps


def _check_all(folder: Path, unknown: pd.DataFrame, known: pd.DataFrame, cache: Path) -> pd.DataFrame:
    parts, saved = [known], time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("checking photos", len(unknown)) as bar:
        for start in range(0, len(unknown), CHUNK):
            chunk = unknown[start : start + CHUNK]
            parts.append(_checked(chunk, list(pool.map(imaging.check, [folder / name for name in chunk["location"]]))))
            bar.update(len(chunk))
            if time.monotonic() - saved > SAVE_SECONDS:
                write_table(cache, pd.concat(parts))
                saved = time.monotonic()
    return pd.concat(parts)


def _checked(files: pd.DataFrame, checks: list[imaging.Check]) -> pd.DataFrame:
    found = pd.DataFrame(checks, files.index, list(imaging.Check._fields))
    summaries = copies.summarise(found.pop("thumbnail").tolist()).set_axis(files.index)
    return pd.concat([files, found.astype(dict.fromkeys(found, str) | {"short_side": int}), summaries], axis=1)
