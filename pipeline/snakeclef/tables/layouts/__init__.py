"""One reader for each layout of a data folder, and the choice between them. Each gives a `Dataset`."""

from dataclasses import replace
from pathlib import Path

from snakeclef.config.recipe import DataConfig
from snakeclef.errors import InputError
from snakeclef.tables.data_folder import Survey, list_photos, survey
from snakeclef.tables.dataset import Dataset, refuse_near_twins
from snakeclef.tables.layouts.birds import read_birds
from snakeclef.tables.layouts.folders import read_folders
from snakeclef.tables.layouts.kaggle import find_tables, read_kaggle
from snakeclef.tables.layouts.snakeclef import read_snakeclef, years
from snakeclef.tables.species import VENOM

MAX_CLASSES = 20_000


def read_dataset(folder: Path, settings: DataConfig, needs_photos: bool = True) -> Dataset:
    found = survey(folder)
    dataset = replace(_read(found, settings, needs_photos), venom=settings.venom or found.table(VENOM))
    if not 2 <= len(dataset.classes) <= MAX_CLASSES:
        raise InputError(
            f"The labels in {folder} make {len(dataset.classes):,} classes, and 2 to {MAX_CLASSES:,} are allowed. "
            "Check which column or folders hold them."
        )
    refuse_near_twins([*dataset.classes, *dataset.test["answer"].unique()], folder)
    return dataset


def _read(found: Survey, settings: DataConfig, needs_photos: bool) -> Dataset:
    if years(found):
        return read_snakeclef(found, settings.photo_size, needs_photos)
    if (listing := found.table("train_test_split.txt") or found.table("image_class_labels.txt")) is not None:
        return read_birds(found, listing.parent)
    photos, tables = list_photos(found.folder), find_tables(found)
    if not photos and (needs_photos or not tables):
        raise InputError(f"{found.folder} holds no photos. {found.unpack_hint()}")
    return read_kaggle(found, tables, photos, settings) if tables else read_folders(found.folder, photos)
