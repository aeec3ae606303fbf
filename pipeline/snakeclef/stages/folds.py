"""Stage 2: the split that every member shares."""

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.stages.run import Run
from snakeclef.tables.folds import ALWAYS_TRAINS, assign_folds, link_groups, write_folds


def folds(run: Run) -> bool:
    if run.recipe.folds.file or run.is_done("folds", run.split):
        return False
    path = run.folds_file
    if path.exists() and run.split.manifest() and not run.split.is_intact(path) and "folds" not in run.redo:
        raise InputError(
            f"{path} has been edited. To train on it, rename it and pass --set folds.file=NEW_NAME. "
            "To discard the edits, pass --redo folds."
        )
    train, settings = run.dataset.train, run.recipe.folds
    with run.split.making():
        labels = run.dataset.classes.get_indexer(pd.Index(train["class_id"]))
        groups = link_groups(train, run.group_by)
        assigned = assign_folds(
            labels, groups, train["usable"].to_numpy(), settings.count, settings.seed, train["in_val"].to_numpy()
        )
        write_folds(path, train, assigned)
    always = assigned == ALWAYS_TRAINS
    sizes = ", ".join(f"{size:,}" for size in np.bincount(assigned[~always], minlength=settings.count))
    say(f"Folds: {sizes} photos, and {always.sum():,} that always train, in {path}")
    return True
