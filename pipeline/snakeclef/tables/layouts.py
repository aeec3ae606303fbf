"""Choose the reader for a data folder."""

from pathlib import Path

from snakeclef.errors import InputError
from snakeclef.tables.birds import read_birds
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.finding import survey
from snakeclef.tables.snakeclef import TRAIN, is_snakeclef, read_snakeclef


def read_dataset(folder: Path, photo_size: str = "large", needs_photos: bool = True) -> Dataset:
    found = survey(folder)
    if is_snakeclef(found):
        return read_snakeclef(found, photo_size, needs_photos)
    if listing := found.table("train_test_split.txt"):
        return read_birds(found, listing.parent)
    raise InputError(f"{folder} holds no data set that we can read: there is no {TRAIN} in it. {found.unpack_hint()}")
