"""The SnakeCLEF 2022 download."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.countries import read_ranges
from snakeclef.tables.dataset import Dataset, Submission, metadata_name
from snakeclef.tables.finding import Survey
from snakeclef.tables.reading import (
    UNKNOWN,
    Columns,
    as_flags,
    as_ids,
    as_metadata,
    as_paths,
    is_blank,
    read_table,
    refuse_rows,
)

TRAIN = "SnakeCLEF2022-TrainMetadata.csv"
TEST = "SnakeCLEF2022-TestMetadata.csv"
RANGES = "SnakeCLEF2022-ISOxSpeciesMapping.csv"

PHOTO: Columns = {"observation_id": ("observation_id",), "file_path": ("file_path", "image_path")}
LABEL: Columns = {"class_id": ("class_id",)}
METADATA: Columns = {"name": ("binomial_name",), "endemic": ("endemic",), "country": ("country",), "code": ("code",)}


def is_snakeclef(survey: Survey) -> bool:
    return any(path.name.lower().startswith("snakeclef2022-") for path in (*survey.files, *survey.folders))


def is_full_download(survey: Survey) -> bool:
    train = survey.table(TRAIN)
    return train is not None and train.read_bytes().count(b"\n") > 200_000


def read_snakeclef(survey: Survey, photo_size: str, needs_photos: bool) -> Dataset:
    paths = {"train": _table(survey, TRAIN), "test": _table(survey, TEST)}
    tables, notes = {}, []
    for split, path in paths.items():
        table = _read_photos(path, split)
        root = survey.photo_root(table["file_path"], photo_size) if needs_photos else survey.folder
        if root is None:
            raise InputError(
                f"None of the photos in {path.name}, such as {table['file_path'].iloc[0]}, is under {survey.folder}. "
                + survey.unpack_hint()
            )
        relative = root.relative_to(survey.folder)
        tables[split] = table.assign(location=f"{relative}/" + table["file_path"], split=split)
        notes += [f"{split} photos are in {relative}"] * needs_photos
    for field in ("endemic", "country", "code"):
        lacking = [paths[split] for split, table in tables.items() if field not in table]
        if len(lacking) == 1:
            raise InputError(f"{lacking[0]} has no column {field}, which the other table has. Add it, or delete both.")
    test_paths = tables["test"]["file_path"]
    in_both = pd.Series(pd.Index(tables["train"]["file_path"].unique()).get_indexer(test_paths) >= 0, test_paths.index)
    refuse_rows(paths["test"], test_paths, in_both, "is also in the training table. Delete it from one")

    photos = pd.concat(tables.values(), ignore_index=True).fillna({"class_id": "", "name": ""}).fillna(UNKNOWN)
    observations = tables["test"]["observation_id"].drop_duplicates().to_numpy()
    form = Submission(("ObservationId", "class_id"), observations, observations)
    fields = tuple(field for field in ("code", "endemic") if field in photos)
    photos = photos.assign(answer="", in_val=False)
    dataset = Dataset(survey.folder, "SnakeCLEF 2022", photos, form, fields, notes=tuple(notes))
    if not (mapping := survey.table(RANGES)):
        return dataset
    ranges, strangers = read_ranges(mapping, dataset.train[["name", "class_id"]].drop_duplicates())
    notes.append(
        f"the ISO mapping lists {ranges['class_id'].nunique():,} classes in {ranges['code'].nunique()} countries"
    )
    notes += [f"ISO mapping columns that name no country, and are left out: {some(strangers)}"] * bool(strangers)
    return replace(dataset, ranges=ranges, notes=tuple(notes))


def _table(survey: Survey, name: str) -> Path:
    if path := survey.table(name):
        return path
    raise InputError(f"{survey.folder} holds part of SnakeCLEF 2022, but not {name}. {survey.unpack_hint()}")


def _read_photos(path: Path, split: str) -> pd.DataFrame:
    required = {**PHOTO, **LABEL} if split == "train" else PHOTO
    table = read_table(path, required, METADATA)
    kept = [*required, "name"] if split == "train" else [*required]
    table = table.rename(columns={name: metadata_name(name) for name in table.columns if name not in kept})
    for name in table.columns:
        if name in ("observation_id", "class_id"):
            refuse_rows(path, table[name], is_blank(table[name]), "is not an id. Fill it in, or delete the row")
            table[name] = as_ids(path, table[name])
        elif name == "file_path":
            table[name] = as_paths(table[name])
        elif name != "name":
            table[name] = as_flags(path, table[name]) if name == "endemic" else as_metadata(table[name])
    if "name" not in table:
        table["name"] = table.get("class_id", "")
    return table
