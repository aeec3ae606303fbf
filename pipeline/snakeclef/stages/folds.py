"""Stage 2: the split that every member shares. A photo keeps the fold that it was first given."""

from contextlib import suppress

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.stages import migration
from snakeclef.stages.run import Run
from snakeclef.tables.folds import (
    ALWAYS_TRAINS,
    DECLARED_TIES,
    DETECTED_TIES,
    NEW,
    assign_folds,
    link_groups,
    read_fold_table,
    write_folds,
)
from snakeclef.tables.reading import places
from snakeclef.tables.scores import read_small_table, write_table

# The history has every photo that ever had a fold. A photo that was never opened has the digest "".
NO_HISTORY = pd.DataFrame({"file_path": [], "digest": [], "fold": []}).astype(
    {"file_path": str, "digest": str, "fold": int}
)


def folds(run: Run) -> bool:
    if run.recipe.folds.file or run.is_done("folds", run.split):
        return False
    path, train, settings = run.folds_file, run.dataset.train, run.recipe.folds
    if path.exists() and run.split.manifest() and not run.split.is_intact(path) and "folds" not in run.redo:
        raise InputError(
            f"{path} has been edited. To train on it, rename it and pass --set folds.file=NEW_NAME. "
            "To discard the edits, delete it."
        )
    history = NO_HISTORY if "folds" in run.redo else _read_history(run)
    opened = (train["short_side"] > 0).to_numpy()
    photos = train[["file_path"]].assign(digest=train["digest"].where(opened, ""))
    place = _places_in(history, photos)
    earlier = np.append(history["fold"].to_numpy(), NEW)[place]

    # Near-duplicates found among earlier photos move none of them, which would retrain every model. They go unscored.
    ties = [*DECLARED_TIES, run.group_by]
    alike = link_groups(train, [*ties, *DETECTED_TIES])
    is_new = (earlier == NEW) | (history["digest"] == "").all()
    joined = np.where(np.isin(alike, alike[is_new]), alike.astype(str), "")
    groups = link_groups(train.assign(original=joined), [*ties, "original"])
    labels = run.dataset.classes.get_indexer(pd.Index(train["class_id"]))
    usable = opened if opened.any() else ~opened
    assigned = assign_folds(labels, groups, usable, settings.count, settings.seed, train["in_val"].to_numpy(), earlier)

    photos["digest"] = photos["digest"].where(opened, np.append(history["digest"].to_numpy(), "")[place])
    gone = history[~np.isin(np.arange(len(history)), place)]
    with run.split.making():
        write_table(path.with_suffix(".parquet"), pd.concat([photos.assign(fold=assigned), gone]))
        write_folds(path, train, assigned)
    always = assigned == ALWAYS_TRAINS
    sizes = ", ".join(f"{size:,}" for size in np.bincount(assigned[~always], minlength=settings.count))
    say(f"Folds: {sizes} photos, and {always.sum():,} that always train, in {path}")
    if moved := int(((earlier != NEW) & (earlier != assigned)).sum()):
        say(f"  {moved:,} photos changed fold, to keep a group together or a class in training")
    return True


def _read_history(run: Run) -> pd.DataFrame:
    """This data's, or else that of the same photos under another folder name."""
    for name in run.data_names.related:
        path = run.folds_path(name)
        with suppress(InputError):
            return read_small_table(path.with_suffix(".parquet"))
        if path.exists():
            table = read_fold_table(path)
            return table.assign(digest=migration.digests(table["file_path"], run.workspace.audits / name))
    return NO_HISTORY


def _places_in(history: pd.DataFrame, photos: pd.DataFrame) -> np.ndarray:
    """[photos]: each one's row, or -1. By content before path, since relabelling moves a photo to another folder."""
    by_path = places(photos["file_path"].str.strip(), history["file_path"].str.strip())
    by_content = np.where(photos["digest"] != "", places(photos["digest"], history["digest"]), -1)
    is_unchanged = np.append(history["digest"].to_numpy(), "")[by_path] == photos["digest"].to_numpy()
    return np.where(is_unchanged | (by_content < 0), by_path, by_content)
