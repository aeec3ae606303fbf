"""Read one source of extra data: a folder in any layout, the folder of one species, or a table beside its photos."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from snakeclef.config.recipe import DataConfig, ExtraConfig
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.class_join import AN_ID, class_names, join_classes
from snakeclef.tables.columns import places
from snakeclef.tables.data_folder import list_files, names_inside, outside, survey
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.download import Download
from snakeclef.tables.layouts import read_named_layout
from snakeclef.tables.layouts.folders import NoLabels
from snakeclef.tables.layouts.general import BY_FOLDERS, read_general


def read_extra(source: str, config: ExtraConfig, data: Dataset, others: Sequence[Path]) -> tuple[Path, pd.DataFrame]:
    """The photos' folder, and location, observation_id, label (the source's name for it) and the data's class_id.

    others: what the recipe names besides, which is no part of this source even if it lies in its folder.
    """
    ours = class_names(data.train, data.train["class_id"], data.names)
    try:
        folder, rows, names = _read(config.path, DataConfig(**config.model_dump(exclude={"path"})), ours, others)
    except InputError as error:  # The readers advise the settings of [data].
        advice = re.sub(rf"\bdata\.(?={'|'.join(ExtraConfig.model_fields)})", f"{source}.", str(error))
        raise InputError(f"{source}: {advice}".replace("with --data", f"in {source}.path")) from None
    labelled = rows[rows["label"] != ""]
    names = class_names(labelled, labelled["label"], names)
    class_ids = join_classes(names, ours)
    if (class_ids == "").all():
        raise InputError(
            f"{source}: none of the classes of {config.path}, such as {some(names, 3)}, is one of the "
            f"data's, such as {some(ours.sort_index(), 3)}. Give them the same names or ids."
        )
    joined = {"label": rows["label"].map(names).fillna(""), "class_id": rows["label"].map(class_ids).fillna("")}
    return folder, rows[["location", "observation_id"]].assign(**joined)


def _read(
    path: Path, settings: DataConfig, ours: pd.Series, others: Sequence[Path]
) -> tuple[Path, pd.DataFrame, pd.Series]:
    """The photos' folder, their rows whatever the split, and the names that the layout gives to the labels."""
    if path.is_dir():
        folder, foreign = path, names_inside(path, others)
        if dataset := read_named_layout(survey(path).without(foreign), settings, True):
            return folder, _rows(dataset), dataset.names
        photos, files = (outside(paths, foreign) for paths in list_files(folder))
    else:
        folder, photos, files = path.parent, list_files(path.parent)[0], [path.name]
        settings = settings.model_copy(update={"train": (path.name,)})
    download = Download(folder, photos, files, settings).without_ignored()
    if not download.photos:
        raise InputError(f"{folder} holds no photos.")

    rows, names = pd.DataFrame({"location": download.photos, "observation_id": "", "label": ""}), ours[:0]
    if species := _only_species(download, ours):
        return folder, rows.assign(label=species), names
    try:
        dataset, _ = read_general(download)
    except NoLabels:
        if len(download.photo_folders) > 1:
            raise
        rows = rows.assign(label=Path(os.path.abspath(folder / download.photos[0])).parent.name)
    else:
        if dataset.layout != BY_FOLDERS:
            return folder, _rows(dataset), dataset.names
        loose = rows[places(rows["location"], dataset.photos["location"]) < 0]
        rows, names = pd.concat([_rows(dataset), loose], ignore_index=True), dataset.names
    for table in () if path.is_dir() else download.tables:  # The folders label the photos, and it chooses them.
        if table.photos is not None:
            rows = rows[places(rows["location"], download.locator.find(table.photos, table.split, table.beside)) >= 0]
    return folder, rows, names


def _rows(dataset: Dataset) -> pd.DataFrame:
    photos = dataset.photos
    ids = photos["observation_id"].mask(photos["observation_id"] == photos["location"], "")
    return photos.assign(observation_id=ids, label=photos["class_id"] + photos["answer"])


def _only_species(download: Download, ours: pd.Series) -> str:
    """The folder's name, if it is a class's and no folder below has another's. Those may be trips or observations."""
    own = Path(os.path.abspath(download.folder)).name
    folders = {own, *(name for folder in download.photo_folders for name in folder.split("/"))}
    names = [name for name in folders if name and not re.fullmatch(AN_ID, name)]
    if own not in names or any(table.photos is not None for table in download.tables):
        return ""
    classes = join_classes(pd.Series(names, names), ours)
    return own if set(classes) - {""} == {classes[own]} else ""
