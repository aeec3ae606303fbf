"""Photos from outside the data that only train: extra data with labels, and unlabelled photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.config.recipe import DataConfig, Recipe
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, places
from snakeclef.tables.data_folder import names_inside, split_of
from snakeclef.tables.dataset import CHECK_COLUMNS, Dataset
from snakeclef.tables.extra_rows import read_extra
from snakeclef.tables.folds import ALWAYS_TRAINS, DETECTED_TIES, link_groups
from snakeclef.tables.photo_checks import with_checks
from snakeclef.tables.queries import Columns, Query

UNLABELLED = "pseudo_labels.photos"
SOURCE, LEFT_OUT = "added by", "left out as"  # Columns, named so that no table's metadata has them.
NO_LABEL, NO_CLASS, UNREADABLE = "without a label", "of classes that the data lacks", "missing or unreadable"
SEEN, TWO_LABELS, TWICE = "copies or observations of the data's own photos", "with two labels", "listed twice"
LEAST_AGREEMENT = 0.8  # Observation ids are the data's own, unless those that recur have the same label less often.


def added_paths(recipe: Recipe, data: Path) -> list[Path]:
    """The folders and tables of the sources. One that lies in the data folder is no part of the data."""
    paths = {f"extra.{name}.path": extra.path for name, extra in recipe.extra.items()}
    paths |= {UNLABELLED: recipe.pseudo_labels.photos} if recipe.pseudo_labels.photos else {}
    for setting, path in paths.items():
        if not path.exists():
            raise InputError(f"{setting} names {path}, which is neither a folder nor a file.")
        if any(split_of(part) == "test" for name in names_inside(data, [path]) for part in name.split("/")):
            raise InputError(
                f"{setting} names {path}, which seems to be the data's test. To pseudo-label the test, unset it and "
                f"set pseudo_labels.rounds. If these are other photos, move them out of {data}."
            )
    return list(paths.values())


@dataclass(frozen=True)
class AddedPhotos:
    """Rows like the data set's own, with the SOURCE that listed each, and why it is LEFT_OUT, if it is."""

    photos: pd.DataFrame

    @classmethod
    def read(cls, recipe: Recipe, dataset: Dataset, fields: Sequence[str]) -> Self:
        parts, others = {}, [dataset.folder, *added_paths(recipe, dataset.folder)]
        for name, config in recipe.extra.items():
            folder, rows = read_extra(source := f"extra.{name}", config, dataset, others)
            faults = rows["label"] == "", rows["class_id"] == "", _is_observation_of(dataset, rows)
            left_out = {LEFT_OUT: np.select(faults, [NO_LABEL, NO_CLASS, SEEN], "")}
            parts[source] = _located(folder, rows).assign(name=rows["class_id"].map(dataset.names), **left_out)
        if path := recipe.pseudo_labels.photos:
            parts[UNLABELLED] = _read_unlabelled(path, recipe.data, dataset, fields)
        photos = pd.concat([rows.assign(**{SOURCE: source}) for source, rows in parts.items()], ignore_index=True)
        photos = photos.assign(file_path=photos["location"], fold=ALWAYS_TRAINS)
        return cls(photos.set_axis(photos.index + dataset.photos.index.max() + 1))

    def checked(self, dataset: Dataset, audit_folder: Path, may_check: bool, again: bool) -> Self:
        """They are compared with the data's photos in a check of their own, so that they change no fold."""
        wanted, own = self.photos[self.photos[LEFT_OUT].isin(["", SEEN])], len(dataset.photos)
        together = replace(dataset, photos=pd.concat([dataset.photos[["location"]], wanted[["location"]]]))
        cache = audit_folder.with_name(f"{audit_folder.name}+added")
        found = with_checks(together, cache, may_check, again, start_from=audit_folder).photos

        # An observation's other photos show the same animal, so they go with a copy.
        observations = (wanted[SOURCE] + "/" + wanted["observation_id"]).mask(wanted["observation_id"] == "", "")
        tied = found.assign(observation_id=[""] * own + observations.tolist())
        groups, found = link_groups(tied, [*DETECTED_TIES, "observation_id"]), found[own:]
        is_seen = np.isin(groups[own:], groups[np.r_[np.ones(own, bool), wanted[LEFT_OUT] == SEEN]])
        labels = wanted["class_id"].mask(wanted["class_id"] == "").groupby(found["original"]).transform("nunique")
        faults = ~found["usable"], is_seen, labels > 1, found["digest"].duplicated()
        photos = self.photos.join(found.assign(original="", burst="")[[*CHECK_COLUMNS, "usable"]])
        photos.loc[found.index, LEFT_OUT] = np.select(faults, [UNREADABLE, SEEN, TWO_LABELS, TWICE], "")
        return type(self)(photos)

    @property
    def labelled(self) -> pd.DataFrame:
        rows = self._kept[self._kept[SOURCE] != UNLABELLED]
        return rows.assign(observation_id=rows["location"])

    @property
    def unlabelled(self) -> pd.DataFrame:
        return self._kept[self._kept[SOURCE] == UNLABELLED]

    @property
    def _kept(self) -> pd.DataFrame:
        return self.photos[self.photos[LEFT_OUT] == ""].astype({"usable": bool, "short_side": int})

    def describe(self, max_bad_photos: float) -> list[str]:
        """A line for each source. One that is of no use, or has too many bad photos, stops the run."""
        lines = []
        for source, rows in self.photos.groupby(SOURCE, sort=False):
            kept, omitted = rows[rows[LEFT_OUT] == ""], []
            for reason, theirs in rows[rows[LEFT_OUT] != ""].groupby(LEFT_OUT):
                examples = theirs["label" if reason == NO_CLASS else "location"].unique()
                omitted.append(f"{len(theirs):,} {reason} ({some(examples, 3 if reason == NO_CLASS else 1)})")
            line = f"{source}: {len(kept):,} photos"
            line += f" of {kept['class_id'].nunique():,} classes" if source != UNLABELLED else ""
            line += f". Left out: {'; '.join(omitted)}" if omitted else ""
            if kept.empty:
                advice = " If the data folder should not count them as its own, name their folder in data.ignore."
                advice = advice if (rows[LEFT_OUT] == SEEN).all() else ""
                raise InputError(f"{line}. Name other photos, or take {source} out of the recipe.{advice}")
            unreadable = int((rows[LEFT_OUT] == UNREADABLE).sum())
            if (share := unreadable / (unreadable + len(kept))) > max_bad_photos:
                remedy = f"--set data.max_bad_photos={min(1, share + 0.01):.2f}"
                raise InputError(f"{line}. Finish the download, or go on without them: {remedy}")
            lines.append(line)
        return lines


def _is_observation_of(dataset: Dataset, rows: pd.DataFrame) -> np.ndarray:
    """[rows]: by id, since the photos of an observation need not look alike. The labels tell if ids recur by chance."""

    def pairs(photos: pd.DataFrame) -> pd.Series:
        return photos["observation_id"] + "/" + photos["class_id"]

    ids = rows["observation_id"]
    agrees = places(pairs(rows), pairs(dataset.train)) >= 0
    can_tell = (places(ids, dataset.train["observation_id"]) >= 0) & (rows["class_id"] != "").to_numpy()
    if agrees.sum() < LEAST_AGREEMENT * can_tell.sum():
        return np.asarray(agrees)
    return np.asarray(places(ids, dataset.photos["observation_id"]) >= 0)


def _read_unlabelled(path: Path, settings: DataConfig, dataset: Dataset, fields: Sequence[str]) -> pd.DataFrame:
    form = dataset.submission
    query = Query.of([path], Columns(form.header, form.cells, dataset.names, fields, settings), None)
    if query.form is None:
        raise InputError(f"{UNLABELLED} names {path}, which is one photo. Name a folder or a table.")
    unknown = {field: UNKNOWN for field in fields if field not in query.photos}
    return _located(query.folder, query.photos).assign(**unknown, class_id="", **{LEFT_OUT: ""})


def _located(folder: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """With absolute paths, which stay as they are when they are joined to the data folder."""
    return rows.assign(location=f"{folder.resolve().as_posix()}/" + rows["location"])
