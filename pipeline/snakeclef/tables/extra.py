"""Photos from outside the data that only train: extra data with labels, and unlabelled photos."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.config.recipe import DataConfig, ExtraConfig, Recipe
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, map_values, places
from snakeclef.tables.csv_reader import plain
from snakeclef.tables.data_folder import list_files, list_photos, survey
from snakeclef.tables.dataset import CHECK_COLUMNS, Dataset
from snakeclef.tables.download import Download
from snakeclef.tables.folds import ALWAYS_TRAINS, DETECTED_TIES, link_groups
from snakeclef.tables.layouts import read_named_layout
from snakeclef.tables.layouts.folders import NoLabels
from snakeclef.tables.layouts.general import read_general
from snakeclef.tables.photo_checks import with_checks
from snakeclef.tables.queries import Columns, Query

UNLABELLED = "pseudo_labels.photos"
NO_CLASS, UNREADABLE = "of classes that the data lacks", "missing or unreadable"
SEEN, TWICE = "copies or observations of the data's own photos", "listed twice"


@dataclass(frozen=True)
class AddedPhotos:
    """Rows like the data set's own, with the `source` that listed each, and why it is `left_out`, if it is."""

    photos: pd.DataFrame

    @classmethod
    def read(cls, recipe: Recipe, dataset: Dataset, fields: Sequence[str]) -> Self:
        parts = {f"extra.{name}": _read_extra(f"extra.{name}", one, dataset) for name, one in recipe.extra.items()}
        if path := recipe.pseudo_labels.photos:
            parts[UNLABELLED] = _read_unlabelled(path, recipe.data, dataset, fields)
        photos = pd.concat([rows.assign(source=source) for source, rows in parts.items()], ignore_index=True)
        photos = photos.assign(file_path=photos["location"], fold=ALWAYS_TRAINS)
        return cls(photos.set_axis(photos.index + dataset.photos.index.max() + 1))

    def checked(self, dataset: Dataset, audit_folder: Path, may_check: bool, again: bool) -> Self:
        """They are compared with the data's photos in a check of their own, so that they change no fold."""
        wanted = self.photos.loc[self.photos["left_out"] == "", ["location"]]
        together = replace(dataset, photos=pd.concat([dataset.photos[["location"]], wanted]))
        cache = audit_folder.with_name(f"{audit_folder.name}+added")
        found = with_checks(together, cache, may_check, again, start_from=audit_folder).photos
        groups, own = link_groups(found, DETECTED_TIES), len(dataset.photos)
        faults = ~found["usable"], np.isin(groups, groups[:own]), found["digest"].duplicated()
        found = found.assign(left_out=np.select(faults, [UNREADABLE, SEEN, TWICE], ""), original="", burst="")[own:]
        photos = self.photos.join(found[[*CHECK_COLUMNS, "usable"]])
        photos.loc[found.index, "left_out"] = found["left_out"]
        return type(self)(photos)

    @property
    def labelled(self) -> pd.DataFrame:
        rows = self._kept[self._kept["source"] != UNLABELLED]
        return rows.assign(observation_id=rows["location"])

    @property
    def unlabelled(self) -> pd.DataFrame:
        return self._kept[self._kept["source"] == UNLABELLED]

    @property
    def _kept(self) -> pd.DataFrame:
        return self.photos[self.photos["left_out"] == ""].astype({"usable": bool, "short_side": int})

    def describe(self, max_bad_photos: float) -> list[str]:
        """A line for each source. One that is of no use, or has too many bad photos, stops the run."""
        lines = []
        for source, rows in self.photos.groupby("source", sort=False):
            kept, omitted = rows[rows["left_out"] == ""], []
            for reason, theirs in rows[rows["left_out"] != ""].groupby("left_out"):
                examples = theirs["label" if reason == NO_CLASS else "location"].unique()
                omitted.append(f"{len(theirs):,} {reason} ({some(examples, 3 if reason == NO_CLASS else 1)})")
            line = f"{source}: {len(kept):,} photos"
            line += f" of {kept['class_id'].nunique():,} classes" if source != UNLABELLED else ""
            line += f". Left out: {'; '.join(omitted)}" if omitted else ""
            if kept.empty:
                raise InputError(f"{line}. Name other photos, or take {source} out of the recipe.")
            if (share := (rows["left_out"] == UNREADABLE).mean()) > max_bad_photos:
                remedy = f"--set data.max_bad_photos={min(1, share + 0.01):.2f}"
                raise InputError(f"{line}. Finish the download, or go on without them: {remedy}")
            lines.append(line)
        return lines


def _read_extra(source: str, config: ExtraConfig, dataset: Dataset) -> pd.DataFrame:
    """Every photo that has a label, whatever its split."""
    _refuse_absent(f"{source}.path", config.path)
    try:
        folder, rows = _labelled_rows(config.path, DataConfig(**config.model_dump(exclude={"path"})))
    except InputError as error:  # The readers advise the settings of [data].
        advice = re.sub(rf"\bdata\.(?={'|'.join(ExtraConfig.model_fields)})", f"{source}.", str(error))
        raise InputError(f"{source}: {advice}") from None
    class_ids = _join_classes(rows["label"], rows["name"], dataset.names)
    if (class_ids == "").all():
        raise InputError(
            f"{source}: none of the classes of {config.path}, such as {some(rows['name'].unique(), 3)}, is one of the "
            f"data's, such as {some(dataset.names, 3)}. Give them the same names or ids."
        )
    # Photos of one observation need not look alike. An id may recur by chance, so the class must agree too.
    own = dataset.photos[dataset.photos["observation_id"] != dataset.photos["location"]]
    seen = own["observation_id"] + "/" + own["class_id"] + own["answer"]
    is_seen = places(rows["observation_id"] + "/" + class_ids, seen) >= 0
    return pd.DataFrame(
        {
            "location": _absolute(folder, rows["location"]),
            "label": rows["name"],
            "class_id": class_ids,
            "name": class_ids.map(dataset.names),
            "left_out": np.select([class_ids == "", is_seen], [NO_CLASS, SEEN], ""),
        }
    )


def _labelled_rows(path: Path, settings: DataConfig) -> tuple[Path, pd.DataFrame]:
    """The photos' folder, and location, observation_id, label and name. A class with no name goes by its label."""
    folder = path if path.is_dir() else path.parent
    dataset = read_named_layout(survey(path), settings, True) if path.is_dir() else None
    if dataset is None:
        photos, files = list_files(folder)
        if not path.is_dir():
            files, settings = [path.name], settings.model_copy(update={"train": (path.name,)})
        download = Download(folder, photos, files, settings).without_ignored()
        if not download.photos:
            raise InputError(f"{folder} holds no photos.")
        try:
            dataset, _ = read_general(download)
        except NoLabels:
            if len(download.photo_folders) > 1:
                raise
            label = (folder / download.photos[0]).absolute().parent.name  # The folder of a single species.
            return folder, pd.DataFrame({"location": download.photos, "label": label, "name": label}).assign(
                observation_id=""
            )
    rows = dataset.photos.assign(label=dataset.photos["class_id"] + dataset.photos["answer"])
    rows = rows[rows["label"] != ""]
    return dataset.folder, rows.assign(name=rows["label"].map(dataset.names).fillna(rows["label"]))


def _join_classes(labels: pd.Series, names: pd.Series, ours: pd.Series) -> pd.Series:
    """The data's class id, or "". Where both sides have names, they alone count: ids change from year to year."""

    def look_up(words: pd.Series, known: pd.Series) -> pd.Series:
        exact = {word: class_id for class_id, word in known[~known.duplicated(keep=False)].items()}
        plainly = known.map(_plain_name)
        alike = {word: class_id for class_id, word in plainly[~plainly.duplicated(keep=False)].items()}
        return map_values(words, lambda word: str(exact.get(word, alike.get(_plain_name(word), ""))))

    by_name, by_id = look_up(names, ours), look_up(labels, ours.index.to_series())
    are_both_named = (names != labels) & (by_id.map(ours) != by_id)
    return by_name.mask((by_name == "") & ~are_both_named, by_id)


def _plain_name(name: str) -> str:
    """`001.Laysan_Albatross` is `laysan albatross`."""
    return plain(re.sub(r"^\d+[\W_]+(?=[^\W\d_]{2})", "", name))


def _read_unlabelled(path: Path, settings: DataConfig, dataset: Dataset, fields: Sequence[str]) -> pd.DataFrame:
    _refuse_absent(UNLABELLED, path)
    if path.is_dir():
        folder, names = path, pd.Series(list_photos(path), dtype=str)
        if names.empty:
            raise InputError(f"{UNLABELLED} names {path}, which holds no photos.")
        photos = pd.DataFrame({"location": names, "observation_id": names})
    else:
        form = dataset.submission
        query = Query.of([path], Columns(form.header, form.cells, dataset.names, fields, settings), None)
        folder, photos = query.folder, query.photos
    unknown = {field: UNKNOWN for field in fields if field not in photos}
    return photos.assign(**unknown, location=_absolute(folder, photos["location"]), class_id="", left_out="")


def _refuse_absent(setting: str, path: Path) -> None:
    if not path.exists():
        raise InputError(f"{setting} names {path}, which is neither a folder nor a file.")


def _absolute(folder: Path, locations: pd.Series) -> pd.Series:
    """Joined to the data folder, an absolute path stays as it is."""
    return f"{folder.resolve().as_posix()}/" + locations
