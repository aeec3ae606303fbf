"""The one reader of a user's table of photos, for training and for `identify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from snakeclef.config.recipe import DataConfig
from snakeclef.errors import InputError
from snakeclef.tables.dataset import metadata_name
from snakeclef.tables.locating import Locator
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata
from snakeclef.tables.reading import as_ids, as_paths, find_headers, is_blank, plain, refuse_empty, refuse_rows

PHOTO_HEADERS = (
    "file_path", "image_path", "photo_path", "img_path", "path", "file_name", "image_file", "image_name", "img_name",
    "image", "images", "image_id", "img_id", "img", "photo", "photo_id", "file", "id_code", "id",
)  # fmt: skip
LABEL_HEADERS = (
    "label", "labels", "class_id", "class", "target", "category_id", "category", "label_id", "class_name", "species",
    "species_id", "species_name", "scientific_name", "binomial_name", "taxon", "taxon_id", "breed",
)  # fmt: skip
OBSERVATION_HEADERS = ("observation_id", "obs_id")


class Headers(NamedTuple):
    """What each column may be called, best first."""

    photo: tuple[str, ...]
    label: tuple[str, ...]
    observation: tuple[str, ...]

    @classmethod
    def of(cls, settings: DataConfig) -> "Headers":
        named = settings.photo_column, settings.label_column, settings.observation_column
        usual = PHOTO_HEADERS, LABEL_HEADERS, OBSERVATION_HEADERS
        return cls(*((name,) if name else names for name, names in zip(named, usual, strict=True)))


def read_rows(
    path: Path,
    table: pd.DataFrame,
    split: str,
    headers: Headers,
    label: str,
    columns: Sequence[str],
    locator: Locator,
) -> pd.DataFrame:
    """A table in the form that `by_photo` takes. Metadata are named as in `columns`, the training table's."""
    cells = photo_cells(path, table, split, headers, locator)
    found = locator.locate(path, cells, split)
    rows = pd.DataFrame({"location": found.mask(found == "", as_paths(cells)), "split": split})
    rows["label"] = next((as_ids(path, table[header]) for header in find_headers(table, [label])), "")
    if split != "test":
        refuse_empty(path, rows["label"])
        if rows["label"][~(blank := is_blank(rows["label"]))].str.isdecimal().all():
            refuse_rows(path, rows["label"], blank, "is not a number, as the others are. Fill it in, or delete the row")
        photos = rows.drop_duplicates(["location", "label"])["location"].rename("the photo")
        refuse_rows(path, photos, photos.duplicated(), "has another label in an earlier row. Keep one")
    rows["observation_id"] = rows["location"]
    for header in find_headers(table, headers.observation)[:1]:
        rows["observation_id"] = as_ids(path, table[header]).mask(is_blank, rows["location"])
    spellings = {plain(name): name for name in (*columns, "code", *FLAG_FIELDS)}
    used = find_headers(table, (*headers.photo, label, *headers.observation))
    for header in [header for header in table.columns if header not in used]:
        name = metadata_name(spellings.get(plain(header), header))
        rows[name] = as_metadata(table[header].rename(name))
    return rows


def photo_cells(path: Path, table: pd.DataFrame, split: str, headers: Headers, locator: Locator) -> pd.Series:
    """The photo's column is the first that leads to photos: `id` may be a row number beside a file name."""
    tried = table.iloc[:: max(1, len(table) // 200)]
    hits = {
        header: (locator.find(as_ids(path, tried[header]), split) != "").sum()
        for header in find_headers(table, headers.photo)
    }
    cells = as_ids(path, table[max(hits, key=hits.__getitem__)])
    refuse_empty(path, cells)
    if locator.locations and not any(hits.values()):
        raise InputError(f"None of the photos in {path}, such as {cells.iloc[0]}, {locator.complaint}")
    return cells
