"""The choice between the readers of a data folder. Each gives a `Dataset`, and a sample submission rules them all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from snakeclef.config.recipe import DataConfig
from snakeclef.console import flag
from snakeclef.errors import InputError
from snakeclef.tables.columns import as_ids, places
from snakeclef.tables.csv_reader import find_headers
from snakeclef.tables.data_folder import Survey, list_files, names_inside, outside, survey
from snakeclef.tables.dataset import Dataset, refuse_near_twins
from snakeclef.tables.download import Download
from snakeclef.tables.headers import LABEL_HEADERS
from snakeclef.tables.layouts.birds import read_birds
from snakeclef.tables.layouts.general import read_general
from snakeclef.tables.layouts.snakeclef import read_snakeclef, years
from snakeclef.tables.sample import follow_sample, kind_of_cells, refuse_other_labels
from snakeclef.tables.species import VENOM

MAX_CLASSES = 20_000
GENERAL_SETTINGS = {
    "photo_column", "label_column", "observation_column", "class_depth", "labels_in_names", "single_label",
    "train", "val", "test",
}  # fmt: skip


def read_dataset(folder: Path, settings: DataConfig, needs_photos: bool = True, others: Sequence[Path] = ()) -> Dataset:
    """`others`: files and folders that other settings name, which are no part of the data even if they lie in it."""
    found = survey(folder).without(names_inside(folder, others))
    venom = settings.venom or found.table(VENOM)
    named = dict.fromkeys(others, "named in the recipe") | {venom: "the venom list", settings.costs: "the costs"}
    uses = {name: use for path, use in named.items() if path for name in names_inside(folder, [path])}

    if dataset := read_named_layout(found, settings, needs_photos):
        uses |= dataset.files
        files = [path.relative_to(folder).as_posix() for path in found.files if path.suffix.lower() in (".csv", ".tsv")]
        files = outside(files, uses)
        photos = sorted(dataset.photos["location"].unique().tolist()) if files else []
        download, tests = Download(folder, photos, files, settings).without_ignored(), [_own_ids(dataset)]
        _refuse_other_labels(download, dataset)
    else:
        photos, files = list_files(folder)
        download = Download(folder, outside(photos, uses), outside(files, uses), settings).without_ignored()
        if not download.photos and (needs_photos or all(table.photos is None for table in download.tables)):
            raise InputError(f"{folder} holds no photos. {found.unpack_hint()}")
        dataset, tests = read_general(download)

    if not 2 <= len(dataset.classes) <= MAX_CLASSES:
        raise InputError(
            f"The labels in {folder} make {len(dataset.classes):,} classes, and 2 to {MAX_CLASSES:,} are allowed. "
            "Check which column or folders hold them."
        )
    refuse_near_twins([*dataset.classes, *dataset.test["answer"].unique()], folder)
    if sample := download.sample:
        cells = kind_of_cells(sample.path, sample.cells.iloc[:, 1:], dataset.names, settings.positive_class)
        if not settings.label_column:
            refuse_other_labels(sample, cells, dataset.classes)
        dataset = replace(dataset, submission=follow_sample(sample, dataset.test, tests, cells))
        uses[sample.name] = f"the sample submission, whose cells are {cells}"
        if left := dataset.test["observation_id"].nunique() - len(set(dataset.submission.observation_ids)):
            uses[sample.name] += f". It has no row for {left:,} test observations, so ours will have none"
    return replace(dataset, venom=venom, files=download.uses | uses)


def read_named_layout(found: Survey, settings: DataConfig, needs_photos: bool) -> Dataset | None:
    if years(found):
        dataset = read_snakeclef(found, settings.photo_size, needs_photos)
    elif listing := found.table("image_class_labels.txt") or (
        found.table("images.txt") and found.table("train_test_split.txt")
    ):
        dataset = read_birds(found, listing.parent)
    else:
        return None
    if ignored := list(settings.model_dump(include=GENERAL_SETTINGS, exclude_defaults=True)):
        raise InputError(
            f"{found.folder} is {dataset.layout}, whose reader has no use for data.{ignored[0]}. Unset it."
        )
    return dataset


def _own_ids(dataset: Dataset) -> pd.DataFrame:
    return dataset.test[["observation_id", "file_path"]].set_axis(dataset.test["observation_id"].rename(None))


def _refuse_other_labels(download: Download, dataset: Dataset) -> None:
    """A named layout reads its own tables alone, so another that gives its photos other labels would go unheard."""
    for table in download.tables:
        if table.photos is not None:
            download.uses[table.name] = f"not used: it adds no training label to {dataset.layout}'s own"
            rows = places(download.locator.find(table.photos), dataset.train["location"])
            for header in find_headers(table.cells, LABEL_HEADERS)[:1]:
                labels = as_ids(table.path, table.cells[header])
                ours = dataset.train[["class_id", "name"]].iloc[rows[rows >= 0]].to_numpy()
                if (ours != labels.to_numpy()[rows >= 0, None]).all(1).any():
                    raise InputError(
                        f"{table.path} gives the photos other labels than {dataset.layout}'s own tables, which alone "
                        f"are read. Correct those, and pass this one over: {flag('data.ignore', [table.name])}"
                    )
