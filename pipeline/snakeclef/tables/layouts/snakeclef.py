"""The SnakeCLEF downloads of 2022, and of 2023 and 2024."""

from pathlib import Path

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_flags, as_ids, as_paths, is_blank, places, refuse_rows
from snakeclef.tables.csv_reader import Columns, read_table
from snakeclef.tables.data_folder import Survey
from snakeclef.tables.dataset import NO_RANGES, Dataset, Submission, metadata_name
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata, read_ranges
from snakeclef.tables.sightings import with_place_and_season

TRAIN = "SnakeCLEF2022-TrainMetadata.csv"
TEST = "SnakeCLEF2022-TestMetadata.csv"
RANGES = "SnakeCLEF2022-ISOxSpeciesMapping.csv"
INATURALIST = "SnakeCLEF2023-TrainMetadata-iNat.csv"
HERPMAPPER = "SnakeCLEF2023-TrainMetadata-HM.csv"
VALIDATION = "SnakeCLEF2023-ValMetadata.csv"
TEST_2023 = "SnakeCLEF2023-PubTestMetadata.csv"
TEST_2024 = "SnakeCLEF2024-TestMetadata.csv"
HERPMAPPER_PHOTOS = "HMP/"

PHOTO: Columns = {"observation_id": ("observation_id",), "file_path": ("file_path", "image_path", "filename")}
LABEL: Columns = {"class_id": ("class_id",)}
METADATA: Columns = {"name": ("binomial_name",)} | {name: (name,) for name in ("endemic", "country", "code", "captive")}


def years(survey: Survey) -> set[str]:
    names = {path.name.lower()[:14] for path in (*survey.files, *survey.folders)}
    return {year for year in ("2022", "2023", "2024") if f"snakeclef{year}-" in names}


def is_full_download(survey: Survey) -> bool:
    train = survey.table(TRAIN) or survey.table(INATURALIST)
    return train is not None and train.read_bytes().count(b"\n") > 100_000


def read_snakeclef(survey: Survey, photo_size: str, needs_photos: bool) -> Dataset:
    if survey.table(TRAIN) and survey.table(INATURALIST):
        raise InputError(f"{survey.folder} holds SnakeCLEF 2022 and 2023, whose ids differ. Name one with --data.")
    if survey.table(TRAIN) or years(survey) == {"2022"}:
        year, header = "2022", "ObservationId"
        splits = {_table(survey, TRAIN): "train", _table(survey, TEST): "test"}
    else:
        year, header = "2024" if survey.table(TEST_2024) else "2023", "observation_id"
        optional = {VALIDATION: "val", HERPMAPPER: "train", TEST_2024 if year == "2024" else TEST_2023: "test"}
        splits = {_table(survey, INATURALIST): "train"}
        splits |= {path: split for name, split in optional.items() if (path := survey.table(name))}

    tables, notes = {}, list[str]()
    for path, split in splits.items():
        table = _read_photos(path, split)
        try:
            table["location"] = _locate(survey, path, table["file_path"], photo_size, notes)
        except InputError:
            if needs_photos:
                raise
            table["location"] = table["file_path"]
        tables[path] = table.assign(split="test" if split == "test" else "train", in_val=split == "val")
    tests = [path for path, split in splits.items() if split == "test"]
    train = _labelled({path: table for path, table in tables.items() if path not in tests})
    for path in tests:
        _check_test(path, tables[path], next(iter(splits)), train, needs_fields=year != "2024")

    photos = pd.concat([train, *(tables[path] for path in tests)], ignore_index=True)
    photos = photos.fillna({"class_id": "", "name": ""}).fillna(UNKNOWN).assign(answer="")
    observations = photos.loc[photos["split"] == "test", "observation_id"].drop_duplicates().to_numpy()
    form = Submission((header, "class_id"), observations, observations, is_fixed=True)
    shared = set(train).intersection(*(tables[path] for path in tests))
    fields = tuple(name for name in ("code", "endemic") if name in shared)
    ranges, uses = NO_RANGES, {path: f"{len(tables[path]):,} {split} photos" for path, split in splits.items()}
    if mapping := survey.table(RANGES):
        ranges, strangers = read_ranges(mapping, train[["name", "class_id"]].drop_duplicates())
        uses[mapping] = "the species' ranges"
        classes, countries = ranges["class_id"].nunique(), ranges["code"].nunique()
        notes.append(f"the ISO mapping lists {classes:,} classes in {countries} countries")
        if strangers:
            notes.append(f"ISO mapping columns that name no country, and are left out: {some(strangers)}")
    files = {path.relative_to(survey.folder).as_posix(): use for path, use in uses.items()}
    return Dataset(survey.folder, f"SnakeCLEF {year}", photos, form, fields, ranges, tuple(notes), files=files)


def _table(survey: Survey, name: str) -> Path:
    if path := survey.table(name):
        return path
    raise InputError(f"{survey.folder} holds part of SnakeCLEF {name[9:13]}, but not {name}. {survey.unpack_hint()}")


def _read_photos(path: Path, split: str) -> pd.DataFrame:
    required = PHOTO if split == "test" else {**PHOTO, **LABEL}
    table = read_table(path, required, METADATA)
    kept = [*required] if split == "test" else [*required, "name"]
    table = table.rename(columns={name: metadata_name(name) for name in table.columns if name not in kept})
    for name in table.columns:
        if name in ("observation_id", "class_id"):
            refuse_rows(path, table[name], is_blank(table[name]), "is not an id. Fill it in, or delete the row")
            table[name] = as_ids(path, table[name])
        elif name == "file_path":
            table[name] = as_paths(table[name])
        elif name != "name":
            table[name] = as_flags(path, table[name]) if name in FLAG_FIELDS else as_metadata(table[name])
    if "name" not in table:
        table["name"] = table.get("class_id", "")
    if split != "test":  # Without their prefix, HerpMapper's ids collide with iNaturalist's.
        bare = table["file_path"].str.startswith(HERPMAPPER_PHOTOS) & ~table["observation_id"].str.startswith("HM")
        table["observation_id"] = table["observation_id"].mask(bare, "HM " + table["observation_id"])
    return with_place_and_season(table)


def _locate(survey: Survey, table: Path, paths: pd.Series, photo_size: str, notes: list[str]) -> pd.Series:
    """HerpMapper's photos come in an archive of their own, and so may lie under another root."""
    parts = []
    for _, theirs in paths.groupby(paths.str.startswith(HERPMAPPER_PHOTOS)):
        if (root := survey.photo_root(theirs, photo_size)) is None:
            advice = survey.unpack_hint()
            if table.name in (HERPMAPPER, VALIDATION, TEST_2023):
                advice += " To do without them, move that table away."
            raise InputError(
                f"None of the photos in {table.name}, such as {theirs.iloc[0]}, is under {survey.folder}. {advice}"
            )
        parts.append(f"{root.relative_to(survey.folder).as_posix()}/" + theirs)
        notes.append(f"the photos of {table.name} are in {root.relative_to(survey.folder).as_posix()}")
    return pd.concat(parts)


def _labelled(tables: dict[Path, pd.DataFrame]) -> pd.DataFrame:
    """A photo that several tables list counts once, and is for validation if the validation table has it."""
    parts: list[pd.DataFrame] = []
    for table in reversed(tables.values()):
        for later in parts:
            table = table[places(table["file_path"], later["file_path"]) < 0]
        parts.insert(0, table)
    return pd.concat(parts)


def _check_test(path: Path, test: pd.DataFrame, train_path: Path, train: pd.DataFrame, needs_fields: bool) -> None:
    for field in ("endemic", "country", "code") if needs_fields else ():
        if (field in train) != (field in test):
            lacking = path if field in train else train_path
            raise InputError(f"{lacking} has no column {field}, which the other table has. Add it, or delete both.")
    in_both = test["file_path"].isin(train["file_path"][places(train["file_path"], test["file_path"]) >= 0])
    refuse_rows(path, test["file_path"], in_both, "is also in the training table. Delete it from one")
