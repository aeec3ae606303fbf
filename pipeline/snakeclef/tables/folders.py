"""A folder for each class, with or without train, val and test above it."""

from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.dataset import Dataset, by_photo
from snakeclef.tables.finding import SPLIT_NAMES


def read_folders(folder: Path, locations: list[str]) -> Dataset:
    """`locations`: every photo under `folder`."""
    wrapper = _common_folders(locations)
    paths = [location.split("/")[wrapper:] for location in locations]
    tops = {path[0] for path in paths if len(path) > 1}
    has_splits = any(SPLIT_NAMES.get(top.lower()) == "train" for top in tops)
    rows, loose = [], []
    for location, path in zip(locations, paths, strict=True):
        split = SPLIT_NAMES.get(path[0].lower()) if len(path) > 1 else None
        if has_splits and not split and len(path) > 1:
            raise InputError(
                f"{folder} has a train folder, and beside it {path[0]!r}, which is not val or test. "
                "Move it into one of them, or out of the data folder."
            )
        below = path[1:] if split else path
        label = below[0] if len(below) > 1 else ""
        if label or split == "test":
            rows.append((location, location, split or "train", label))
        else:
            loose.append(location)
    photos = pd.DataFrame(rows, columns=["observation_id", "location", "split", "label"], dtype=str)
    if photos["label"][photos["split"] != "test"].nunique() < 2:
        raise InputError(
            f"{folder} holds photos, such as {locations[0]}, but no labels for two classes. "
            "Put each class's photos in a folder of its name, or add a train.csv."
        )
    # test/images/ or test/unknown/ is where the photos are, and not what they show.
    is_test = photos["split"] == "test"
    if not photos["label"][is_test].isin(photos["label"][~is_test].unique()).any():
        photos.loc[is_test, "label"] = ""
    notes = [f"{len(loose):,} photos are in no class's folder, and are left out: {some(loose, 3)}"] * bool(loose)
    return by_photo(folder, "a folder for each class", photos, notes)


def _common_folders(locations: list[str]) -> int:
    """How many folders wrap everything, as when an archive unpacks into one of its own name."""
    first, last = (location.split("/")[:-1] for location in (min(locations), max(locations)))
    return next(
        (depth for depth, (one, other) in enumerate(zip(first, last, strict=False)) if one != other),
        min(len(first), len(last)),
    )
