"""Check each photo once. A file is opened again only when its size or time has changed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef import imaging
from snakeclef.artifacts import file_digest
from snakeclef.console import progress
from snakeclef.tables.dataset import Dataset
from snakeclef.workspace import atomic

CHUNK = 2048
SAVE_SECONDS = 60


class Unchecked(Exception):
    """Some photos are new or changed, and the caller may not open them."""


def with_checks(dataset: Dataset, memo_folder: Path, may_check: bool = True, again: bool = False) -> Dataset:
    """Add the columns digest, short_side, problem and usable."""
    memo = memo_folder / f"checks-{file_digest(Path(imaging.__file__))}.parquet"
    place, locations = pd.factorize(dataset.photos["location"])
    files = pd.DataFrame({"location": locations, "stamp": _stamps(dataset.folder, locations.tolist())})
    known = pd.read_parquet(memo) if memo.exists() and not again else _checked(files[:0], [])
    if not known[["location", "stamp"]].equals(files):
        if not may_check:
            raise Unchecked
        known = files.merge(known, on=["location", "stamp"])
        unknown = files[pd.Index(known["location"]).get_indexer(pd.Index(files["location"])) < 0]
        known = files.merge(_check_all(dataset.folder, unknown, known, memo), on=["location", "stamp"])
        _save(known, memo)
    found = known[list(imaging.Check._fields)].iloc[place].set_axis(dataset.photos.index)
    return replace(dataset, photos=pd.concat([dataset.photos, found], axis=1).assign(usable=found["digest"] != ""))


def without_checks(dataset: Dataset) -> Dataset:
    """For a recipe of outside members alone, which opens no photo."""
    photos = dataset.photos.assign(digest=dataset.photos["file_path"], short_side=0, problem="", usable=True)
    return replace(dataset, photos=photos)


def _stamps(folder: Path, locations: list[str]) -> np.ndarray:
    stamps = np.zeros(len(locations), np.int64)
    handle = os.open(folder, os.O_RDONLY)
    for row, location in enumerate(locations):
        try:
            status = os.stat(location, dir_fd=handle)
            stamps[row] = hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            continue
    os.close(handle)
    return stamps


def _check_all(folder: Path, unknown: pd.DataFrame, known: pd.DataFrame, memo: Path) -> pd.DataFrame:
    parts, saved = [known], time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("checking photos", len(unknown)) as bar:
        for start in range(0, len(unknown), CHUNK):
            chunk = unknown[start : start + CHUNK]
            parts.append(_checked(chunk, list(pool.map(imaging.check, [folder / name for name in chunk["location"]]))))
            bar.update(len(chunk))
            if time.monotonic() - saved > SAVE_SECONDS:
                _save(pd.concat(parts), memo)
                saved = time.monotonic()
    return pd.concat(parts)


def _checked(files: pd.DataFrame, checks: list[imaging.Check]) -> pd.DataFrame:
    found = pd.DataFrame(checks, files.index, list(imaging.Check._fields))
    return pd.concat([files, found.astype(imaging.Check.__annotations__)], axis=1)


def _save(known: pd.DataFrame, memo: Path) -> None:
    with atomic(memo) as draft:
        known.to_parquet(draft, index=False)
