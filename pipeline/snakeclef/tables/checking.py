"""Check each photo once. A file is opened again only when its size or time has changed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef import imaging
from snakeclef.artifacts import file_digest, fingerprint
from snakeclef.console import progress
from snakeclef.tables import copies
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.reading import places
from snakeclef.tables.scores import write_table

CHUNK = 2048
SAVE_SECONDS = 60
FOUND = ["digest", "original", "short_side", "problem"]


class Unchecked(Exception):
    """Some photos are new or changed, and the caller may not open them."""


def with_checks(dataset: Dataset, memo_folder: Path, may_check: bool = True, again: bool = False) -> Dataset:
    """Add the columns digest, original, short_side, problem and usable."""
    source = fingerprint([file_digest(Path(str(module.__file__))) for module in (imaging, copies)])
    memo = memo_folder / f"checks-{source}.parquet"
    place, locations = pd.factorize(dataset.photos["location"])
    files = pd.DataFrame({"location": locations, "stamp": _stamps(dataset.folder, locations.tolist())})
    is_remembered = memo.exists() and not again
    known = pd.read_parquet(memo, columns=[*files, *FOUND]) if is_remembered else None
    if known is None or not known[list(files)].equals(files) or known["original"].isna().any():
        if not may_check:
            raise Unchecked
        known = files.merge(pd.read_parquet(memo) if is_remembered else _checked(files[:0], []), on=list(files))
        unknown = files[places(files["location"], known["location"]) < 0]
        known = files.merge(_check_all(dataset.folder, unknown, known, memo), on=list(files))
        known["original"] = copies.find_originals(dataset.folder, known)
        write_table(memo, known)
    found = known[FOUND].iloc[place].set_axis(dataset.photos.index)
    return replace(dataset, photos=pd.concat([dataset.photos, found], axis=1).assign(usable=found["digest"] != ""))


def without_checks(dataset: Dataset) -> Dataset:
    """For a recipe of outside members alone, which opens no photo."""
    photos = dataset.photos.assign(
        digest=dataset.photos["file_path"], original="", short_side=0, problem="", usable=True
    )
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
                write_table(memo, pd.concat(parts).assign(original=None))
                saved = time.monotonic()
    return pd.concat(parts)


def _checked(files: pd.DataFrame, checks: list[imaging.Check]) -> pd.DataFrame:
    found = pd.DataFrame(checks, files.index, list(imaging.Check._fields))
    return pd.concat([files, found.astype({"digest": str, "short_side": int, "problem": str})], axis=1)
