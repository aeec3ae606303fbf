"""The split: stratified by class, and never through an observation, a group, near-duplicates or a burst."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.errors import InputError
from snakeclef.tables.columns import FORMULA, UNKNOWN, as_ids, as_paths, as_spreadsheet_text, places, refuse_rows
from snakeclef.tables.csv_reader import read_table
from snakeclef.workspace import atomic

ALWAYS_TRAINS = -1
NEW = -2  # in place of the earlier fold of a photo that had none
DECLARED_TIES = ("observation_id", "file_path")
DETECTED_TIES = ("original", "burst")


def link_groups(photos: pd.DataFrame, ties: Iterable[str]) -> np.ndarray:
    """A number for each photo, shared by the photos that a chain of equal values in the columns `ties` connects."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    firsts = np.concatenate([_first_alike(photos[column]) for column in set(ties)])
    links = coo_array((np.ones(len(firsts)), (np.arange(len(firsts)) % len(photos), firsts)), (len(photos),) * 2)
    return np.asarray(connected_components(links)[1])


def _first_alike(column: pd.Series) -> np.ndarray:
    """[photos]: the first row with the same value. An empty or unknown value ties a row to no other."""
    return np.where(column.isin(["", UNKNOWN]), np.arange(len(column)), places(column, column))


def spans_folds(folds: np.ndarray, train: pd.DataFrame) -> np.ndarray:
    """[photos]: whether a near-duplicate or a burst ties the photo to another fold."""
    ties = DECLARED_TIES + DETECTED_TIES
    if all((folds[_first_alike(train[column])] == folds).all() for column in ties):
        return np.zeros(len(folds), bool)  # This is the usual case, and it spares importing SciPy.
    return (pd.Series(folds).groupby(link_groups(train, ties)).transform("nunique") > 1).to_numpy()


def is_scored(train: pd.DataFrame) -> np.ndarray:
    """[photos]: the validation photos that count. A model has all but seen one whose group spans folds."""
    folds = train["fold"].to_numpy()
    return np.asarray((folds != ALWAYS_TRAINS) & ~spans_folds(folds, train))


def assign_folds(
    labels: np.ndarray,
    groups: np.ndarray,
    usable: np.ndarray,
    count: int,
    seed: int,
    in_val: np.ndarray | None = None,
    earlier: np.ndarray | None = None,
) -> np.ndarray:
    """The fold of each photo. All the arrays are [photos].

    A group keeps the `earlier` fold of most of its photos. New groups are dealt largest first, each to the fold that
    has least of its classes. Where the data has its own validation photos (`in_val`), their groups are fold 0.
    scikit-learn's StratifiedGroupKFold keeps no earlier folds, and took 30 times as long on 20,000 observations.
    """
    from scipy.sparse import csr_array

    shape = groups.max() + 1, labels.max() + 1
    content = csr_array((np.ones(usable.sum()), (groups[usable], labels[usable])), shape)
    group_size, class_size = content.sum(1), content.sum(0)
    rarity = content.data / class_size[content.indices] ** 2
    is_val = np.bincount(groups, in_val) > 0 if in_val is not None else np.zeros(shape[0], bool)
    first = int(is_val.any())
    fold_of_group = np.full(shape[0], NEW) if earlier is None else _commonest_fold(groups, earlier)
    if is_val.any():
        fold_of_group[((fold_of_group == 0) != is_val) & (fold_of_group != ALWAYS_TRAINS)] = NEW

    load = np.zeros((shape[1], count))
    kept = usable & (fold_of_group[groups] >= 0)
    np.add.at(load, (labels[kept], fold_of_group[groups][kept]), 1)
    fold_size = load.sum(0)
    shuffled = np.random.default_rng(seed).permutation(shape[0])
    shuffled = shuffled[fold_of_group[shuffled] == NEW]
    bounds = content.indptr.tolist()
    for group in shuffled[np.argsort(-group_size[shuffled], kind="stable")].tolist():
        cells = slice(bounds[group], bounds[group + 1])
        classes = content.indices[cells]
        fold = 0 if is_val[group] else first + np.lexsort((fold_size[first:], rarity[cells] @ load[classes, first:]))[0]
        load[classes, fold] += content.data[cells]
        fold_size[fold] += group_size[group]
        fold_of_group[group] = fold

    # A class that lies in one fold would vanish from that fold's training set.
    by_class = content.tocsc()
    for label in np.flatnonzero((load > 0).sum(1) == 1):
        holders = by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]
        if (fold_of_group[holders] != ALWAYS_TRAINS).all():
            fold_of_group[holders[group_size[holders].argmin()]] = ALWAYS_TRAINS
    folds: np.ndarray = fold_of_group[groups]
    return folds


def _commonest_fold(groups: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """[groups]: the earlier fold of most of each group's photos, or NEW."""
    votes = pd.DataFrame({"group": groups, "fold": earlier})[earlier != NEW].value_counts().reset_index(name="photos")
    shuffled = votes.sample(frac=1, random_state=0)  # so that ties favour no fold
    winners = shuffled.sort_values("photos", ascending=False, kind="stable").drop_duplicates("group")
    folds = np.full(groups.max() + 1, NEW)
    folds[winners["group"].to_numpy()] = winners["fold"]
    return folds


def write_folds(path: Path, train: pd.DataFrame, folds: np.ndarray) -> None:
    with atomic(path) as draft:
        paths = train["file_path"]
        table = train[["observation_id", "class_id"]].apply(as_spreadsheet_text).assign(fold=folds)
        table.insert(0, "file_path", paths.mask(paths.str.match(FORMULA), "./" + paths))  # text, and the same path
        table.to_csv(draft, index=False)


def read_fold_table(path: Path) -> pd.DataFrame:
    """file_path and fold, indexed by row."""
    table = read_table(path, {"file_path": ("file_path", "image_path"), "fold": ("fold", "kfold")})
    whole = table["fold"].str.fullmatch(r"(-1|\d{1,4})([.,]0+)?")
    refuse_rows(path, table["fold"], ~whole, "is not a fold. Write a whole number from 0, or -1 to always train")
    table = table.assign(
        file_path=as_paths(table["file_path"]).str.strip(), fold=as_ids(path, table["fold"]).astype(int)
    )
    first = places(table["file_path"], table["file_path"])
    twice = table["fold"] != table["fold"].to_numpy()[first]
    refuse_rows(path, table["file_path"], twice, "is in two folds. Keep one of its rows")
    return table[["file_path", "fold"]]


def read_folds(path: Path, train: pd.DataFrame) -> np.ndarray:
    """The fold of each training photo, joined by path. A file that leaks is refused."""
    table = read_fold_table(path)
    place = places(train["file_path"].str.strip(), table["file_path"])
    if (place < 0).any():
        raise InputError(
            f"{path} lacks {(place < 0).sum():,} training photos, such as {train['file_path'][place < 0].iloc[0]}. "
            "Give each a fold, or -1 to always train."
        )
    rows = table.iloc[place]
    folds: np.ndarray = rows["fold"].to_numpy()
    apart = pd.Series(folds != folds[places(train["observation_id"], train["observation_id"])], rows.index)
    complaint = "is not in the fold of its observation's other photos, which would leak. Give them one fold"
    refuse_rows(path, rows["file_path"], apart, complaint)
    return folds
