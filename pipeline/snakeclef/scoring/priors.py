"""Priors: what an observation's metadata say about its class, as log P(value | class).

Any column is a prior with no code: name it in `priors.fields`. Coordinates have `ranges.py`, and numbers `bins.py`.

To add another kind, write a function like `_season` that turns the column's counts into a `Field`, and choose it in
`_fit_field`. To map a new value to a row in another way, override `Field.rows`, as `Bins` does. Tuning, validation,
the report and exports need no change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.config.recipe import PriorsConfig
from snakeclef.errors import InputError
from snakeclef.scoring.bins import bin_edges, binned, is_measurement
from snakeclef.scoring.ranges import Ranges
from snakeclef.scoring.smoothing import log_likelihoods
from snakeclef.tables.columns import UNKNOWN, numbers_in, places
from snakeclef.tables.sightings import PLACE, SEASON

EVERYWHERE = ""  # the field and value under which each class's size is counted
LISTED = -2  # the fold of the ISO mapping's rows, which are in every fold's prior
WITHIN = {"country": "code"}  # SnakeCLEF's `country` is a region, and its name may recur under several codes
# No photo outweighs a mask. Where the masks between them veto every class, those that pass the most remain.
VETO = -200
MAX_CELLS = 2**28
EVERY_SUBSET_UP_TO = 4
WITHHELD_CONCENTRATION = 10
SEASON_CONCENTRATION = 20
BINNED = "(bins)"  # in `within`, where the values are the lower edges of bins
COLUMNS = ["field", "within", "value", "class_id", "fold", "observations"]


def subsets(fields: Sequence[str]) -> list[tuple[str, ...]]:
    """Smallest first. Of many fields: none, each alone, all but one, all, and the two that EXIF gives."""
    sizes = range(len(fields) + 1) if len(fields) <= EVERY_SUBSET_UP_TO else (0, 1, len(fields) - 1, len(fields))
    chosen = [subset for size in sizes for subset in combinations(fields, size)]
    return sorted(dict.fromkeys([*chosen, tuple(name for name in fields if name in (PLACE, SEASON))]), key=len)


def count_observations(train: pd.DataFrame, fields: Sequence[str], ranges: pd.DataFrame) -> pd.DataFrame:
    """The counts as COLUMNS. They are by fold, and by any `part` of the observers, so that these can be left out."""
    parts, train = [], train.drop_duplicates(list({"observation_id", "class_id", *fields}))
    by_part = ["part"] if "part" in train else []
    for field in (EVERYWHERE, *fields):
        within, values = train[WITHIN[field]] if WITHIN.get(field) in fields else "", train[field] if field else ""
        if field not in (EVERYWHERE, PLACE, "code", *WITHIN) and is_measurement(train[field]):
            within, values = BINNED, binned(train[field], bin_edges(train[field]))
        rows = train[["observation_id", "class_id", "fold", *by_part]].assign(field=field, within=within, value=values)
        rows = rows.drop_duplicates().drop(columns="observation_id")
        parts.append(rows.value_counts(sort=False).reset_index(name="observations"))
    if "code" in fields:
        listed = ranges.rename(columns={"code": "value"})
        parts.append(listed.assign(field="code", within="", fold=LISTED, part=LISTED, observations=1))
    return pd.concat([part[COLUMNS + by_part] for part in parts]).sort_values(COLUMNS + by_part, ignore_index=True)


def without_folds(counts: pd.DataFrame) -> pd.DataFrame:
    """For an export. A fold or a part would help to tell which place went with which month."""
    counts = counts.assign(fold=counts["fold"].where(counts["fold"] == LISTED, 0))
    return counts.groupby(COLUMNS[:-1])["observations"].sum().reset_index()


@dataclass(frozen=True)
class Field:
    within: str | None  # the field whose value is part of this one's key
    keys: pd.Index
    # [keys + 1, classes]: what is added to the log of each probability. The last row, of zeros, is for any other key.
    matrix: np.ndarray

    def rows(self, table: pd.DataFrame, name: str) -> np.ndarray:
        """[rows of the table]: the row of `matrix` for the value in the column `name`, or -1."""
        values = table[self.within] + "/" + table[name] if self.within else table[name]
        rows = self.keys.get_indexer(pd.Index(values))
        if (unseen := rows < 0).any() and len(self.keys):  # `forest` is the training table's `Forest`.
            rows[unseen] = places(values[unseen].str.lower(), self.keys.str.lower())
        # Where most values are unknown, the field was not recorded, which says nothing of the species.
        is_unknown = (table[name] == UNKNOWN).to_numpy()
        return np.where(is_unknown & (is_unknown.sum() > len(table) / 2), -1, rows)


class Bins(Field):
    def rows(self, table: pd.DataFrame, name: str) -> np.ndarray:
        edges = np.sort(self.keys[self.keys != UNKNOWN].astype(float))
        return super().rows(binned(table[name], edges).to_frame(name), name)


@dataclass(frozen=True)
class Prior:
    log_sizes: np.ndarray  # [classes]: the log of each one's count of observations, centred
    fields: dict[str, Field | Ranges]

    @classmethod
    def fit(
        cls,
        counts: pd.DataFrame,
        classes: pd.Index,
        fields: Sequence[str],
        settings: PriorsConfig,
        without_fold: int | None = None,
        without_part: int | None = None,
    ) -> Self:
        left_out = [without_fold] if settings.iso_mapping else [without_fold, LISTED]
        counts = counts[~counts["fold"].isin(left_out)]
        counts = counts.assign(label=classes.get_indexer(pd.Index(counts["class_id"])))
        everywhere = counts[counts["field"] == EVERYWHERE]
        log_sizes = np.log(np.bincount(everywhere["label"], everywhere["observations"], len(classes)).clip(min=1))
        if without_part is not None:  # The class sizes keep the part, as the models' training did.
            counts = counts[counts["part"] != without_part]
        fitted = {name: _fit_field(counts, name, fields, len(classes), settings) for name in fields}
        return cls((log_sizes - log_sizes.mean()).astype(np.float32), fitted)

    def log_priors(self, rows: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Each field's `rows` -> [rows, classes] for each field, and last the log class sizes."""
        terms = {name: field.matrix[rows[name]] for name, field in self.fields.items() if isinstance(field, Field)}
        if isinstance(ranges := self.fields.get(PLACE), Ranges):
            terms[PLACE] = ranges.log_likelihoods(rows[PLACE], terms.get("code", 0))
        return [*(terms[name] for name in self.fields), self.log_sizes]


def _fit_field(
    counts: pd.DataFrame, name: str, fields: Sequence[str], classes: int, settings: PriorsConfig
) -> Field | Ranges:
    counts, is_smoothed = counts[counts["field"] == name], settings.kind == "smoothed"
    if is_smoothed and name in (PLACE, SEASON):
        known = counts[counts["value"] != UNKNOWN]
        columns = numbers_in(known["value"]).astype(int), known["label"].to_numpy(), known["observations"].to_numpy()
        return Ranges.fit(*columns, classes) if name == PLACE else _season(*columns, classes)
    within = WITHIN[name] if is_smoothed and WITHIN.get(name) in fields else None
    field = _counted_field(counts, within, classes, settings)
    return Bins(None, field.keys, field.matrix) if (counts["within"] == BINNED).any() else field


def _season(months: np.ndarray, labels: np.ndarray, counts: np.ndarray, classes: int) -> Field:
    """[rows] each. A sighting counts half for its month and a quarter for each neighbour, around the year."""
    counted = np.bincount((months - 1) * classes + labels, counts, 12 * classes).reshape(12, classes)
    seen = counted / 2 + (np.roll(counted, 1, 0) + np.roll(counted, -1, 0)) / 4
    usual = (seen.sum(1, keepdims=True) + 1) / (seen.sum() + 12)
    matrix = np.log((seen + SEASON_CONCENTRATION * usual) / (seen.sum(0) + SEASON_CONCENTRATION))
    return Field(None, pd.RangeIndex(1, 13).astype(str), np.vstack([matrix, np.zeros(classes)], dtype=np.float32))


def _counted_field(counts: pd.DataFrame, within: str | None, classes: int, settings: PriorsConfig) -> Field:
    unknown, counts = counts[counts["value"] == UNKNOWN], counts[counts["value"] != UNKNOWN]
    rows, keys = pd.factorize(counts["within"] + "/" + counts["value"] if within else counts["value"])
    if len(keys) * classes > MAX_CELLS:
        raise InputError(
            f"The prior field {counts['field'].iloc[0]} has {len(keys):,} values, too many for {classes:,} classes. "
            "Group its values, or take it out of priors.fields."
        )
    seen, listed = matrices = np.zeros((2, len(keys), classes), np.float32)
    is_listed = (counts["fold"] == LISTED).to_numpy(int)
    np.add.at(matrices, (is_listed, rows, counts["label"].to_numpy()), counts["observations"].to_numpy(np.float32))
    if settings.kind == "masks":
        matrix = np.float32(VETO) * (seen + listed == 0)
    else:
        regions = np.zeros(len(keys), int)
        regions[rows] = pd.factorize(counts["within"])[0] if within else 0
        matrix = log_likelihoods(seen, listed, regions)
        if not within and len(unknown) and len(keys):
            withheld = _share_withheld(np.bincount(unknown["label"], unknown["observations"], classes), seen.sum(0))
            matrix = np.vstack([matrix + np.log1p(-withheld), np.log(withheld)], dtype=np.float32)
            keys = pd.Index([*keys, UNKNOWN])
    return Field(within, pd.Index(keys), np.vstack([matrix, np.zeros(classes, np.float32)]))


def _share_withheld(unknown: np.ndarray, known: np.ndarray) -> np.ndarray:
    """[classes] each. The places of threatened and of captive species are withheld more often than others'."""
    usual = (unknown.sum() + 1) / (unknown.sum() + known.sum() + 2)
    return np.asarray((unknown + WITHHELD_CONCENTRATION * usual) / (unknown + known + WITHHELD_CONCENTRATION))
