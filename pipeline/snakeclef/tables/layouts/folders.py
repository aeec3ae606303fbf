"""A folder for each class, with or without train, val and test above it."""

import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.data_folder import split_of
from snakeclef.tables.dataset import Dataset, by_photo


def read_folders(folder: Path, paths: list[str]) -> Dataset:
    """`paths`: every photo under `folder`."""
    wrapper = _common_folders(paths)
    if wrapper and split_of(paths[0].split("/")[wrapper - 1]) == "train":
        wrapper -= 1
    by_top: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        top, *below = path.split("/")[wrapper:]
        by_top[top if below else ""].append(path)
    rows, loose = [], by_top.pop("", [])
    has_splits = _has_splits(folder, by_top, wrapper)
    for top, theirs in by_top.items():
        split, depth = (split_of(top), wrapper + 1) if has_splits else ("train", wrapper)
        # Kaggle doubles its folders: train/train/<class>.
        while has_splits and depth < _common_folders(theirs) and split_of(theirs[0].split("/")[depth]) == split:
            depth += 1
        for path in theirs:
            label, *below = path.split("/")[depth:]
            if below or split == "test":
                rows.append((path, path, split, label if below else ""))
            else:
                loose.append(path)
    photos = pd.DataFrame(rows, columns=["observation_id", "location", "split", "label"], dtype=str)
    if photos["label"][photos["split"] != "test"].nunique() < 2:
        raise InputError(
            f"{folder} holds photos, such as {paths[0]}, but no labels for two classes. "
            "Put each class's photos in a folder of its name, or add a train.csv."
        )
    # test/images/ or test/unknown/ is where the photos are, and not what they show.
    is_test = photos["split"] == "test"
    if not photos["label"][is_test].isin(photos["label"][~is_test].unique()).any():
        photos.loc[is_test, "label"] = ""
    notes = [f"{len(loose):,} photos are in no class's folder, and are left out: {some(loose, 3)}"] if loose else []
    return by_photo(folder, "a folder for each class", photos, notes)


def _has_splits(folder: Path, by_top: dict[str, list[str]], depth: int) -> bool:
    """Whether the top folders are splits, or classes. A class called `train` holds its photos itself."""
    inner = {
        top: {parts[depth + 1] for path in theirs if len(parts := path.split("/")) > depth + 2}
        for top, theirs in by_top.items()
    }
    strangers = [top for top in by_top if not split_of(top)]
    if any(split_of(top) == "train" and inner[top] for top in by_top):
        if strangers:
            raise InputError(
                f"{folder} has a train folder, and beside it {strangers[0]!r}, which is not val or test. "
                "Move it into one of them, or out of the data folder."
            )
        return True
    if len(inner) > 1 and len(shared := set.intersection(*inner.values())) >= len(inner):
        raise InputError(
            f"{folder}: {some(inner)} all hold the folders {some(sorted(shared), 3)}, so either could be the classes. "
            "Name the upper ones train, val and test, or move the class folders into one called train."
        )
    return False


def _common_folders(paths: list[str]) -> int:
    """How many folders wrap everything, as when an archive unpacks into one of its own name."""
    return len(Path(os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])).parts)
