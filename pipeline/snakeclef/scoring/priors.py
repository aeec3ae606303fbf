"""What a photo's metadata say about its class."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.settings import Priors
from snakeclef.tables.reading import UNKNOWN

ALL_PHOTOS = ""  # the field and value under which each class's size is counted
LISTED = -2  # the fold of the ISO mapping's rows, which nothing holds out


def count_photos(train: pd.DataFrame, fields: list[str], ranges: pd.DataFrame) -> pd.DataFrame:
    """The matrices in long form: field, value, class_id, fold, photos. By fold, so that one can be left out."""
    parts = []
    for field in (ALL_PHOTOS, *fields):
        rows = train[["class_id", "fold"]].assign(field=field, value=train[field] if field else ALL_PHOTOS)
        parts.append(rows[rows["value"] != UNKNOWN].value_counts(sort=False).reset_index(name="photos"))
    if "code" in fields:
        parts.append(ranges.rename(columns={"code": "value"}).assign(field="code", fold=LISTED, photos=1))
    counts = pd.concat(parts)[["field", "value", "class_id", "fold", "photos"]]
    return counts.sort_values(list(counts.columns), ignore_index=True)


@dataclass(frozen=True)
class Prior:
    settings: Priors
    class_sizes: np.ndarray  # [classes]
    values: dict[str, pd.Index]  # for each field, the values that were seen
    # For each field: [values + 1, classes]. The last row, all ones, is for an unknown or unseen value.
    matrices: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls,
        counts: pd.DataFrame,
        classes: pd.Index,
        fields: list[str],
        settings: Priors,
        without_fold: int | None = None,
    ) -> Self:
        left_out = [without_fold] * (without_fold is not None) + [LISTED] * (not settings.iso_mapping)
        counts = counts[~counts["fold"].isin(left_out)]
        class_sizes = _matrix(counts, ALL_PHOTOS, classes)[1].sum(0)
        values, matrices = {}, {}
        for field in fields:
            values[field], photos = _matrix(counts, field, classes)
            if settings.kind == "masks":
                known = photos > 0
            else:
                placed = _matrix(counts[counts["fold"] != LISTED], field, classes)[1].sum(0)
                known = (photos + settings.smoothing) / (placed + settings.smoothing)
                # A class whose values are all withheld is taken to occur where photos do.
                usual = photos.sum(1, keepdims=True) / max(1, photos.sum())
                known = np.where((placed == 0) & (photos == 0), usual, known.clip(max=1))
            matrices[field] = np.vstack([known, np.ones(len(classes))]).astype(np.float32)
        return cls(settings, class_sizes, values, matrices)

    def factors(self, photos: pd.DataFrame) -> np.ndarray:
        """What each probability is multiplied by: [photos, classes]. No row is all zero."""
        rows = [
            matrix[self.values[field].get_indexer(pd.Index(photos[field]))] for field, matrix in self.matrices.items()
        ]
        factors = np.ones((len(photos), len(self.class_sizes)), np.float32)
        if self.settings.kind == "masks":
            # Where the masks between them veto every class, those that pass the most masks remain.
            for row in rows:
                factors += row
            factors = (factors == factors.max(1, keepdims=True)).astype(np.float32)
        else:
            for row in rows:
                factors *= row
        if self.settings.frequency_power:
            factors *= np.maximum(self.class_sizes, 1) ** self.settings.frequency_power
        return factors


def _matrix(counts: pd.DataFrame, field: str, classes: pd.Index) -> tuple[pd.Index, np.ndarray]:
    counts = counts[counts["field"] == field]
    rows, values = pd.factorize(counts["value"])
    matrix = np.zeros((len(values), len(classes)), np.float32)
    np.add.at(matrix, (rows, classes.get_indexer(pd.Index(counts["class_id"]))), counts["photos"].to_numpy())
    return pd.Index(values), matrix
