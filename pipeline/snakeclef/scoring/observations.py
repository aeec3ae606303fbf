"""The observations to predict, and the members' logits joined to their photos."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from snakeclef.scoring.priors import Prior
from snakeclef.tables.columns import UNKNOWN, places

TEST = -1  # in place of a fold, for test photos
PARTS = 5  # of the validation observations, to cross-validate the tuning. The test observations are part number PARTS.
OWNER = "owner of the part"  # a column of `photos`, beside `part`: see observers.py
ROWS_IN_CACHE = 256


def in_batches(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + ROWS_IN_CACHE] for start in range(0, len(rows), ROWS_IN_CACHE))


@dataclass(frozen=True)
class Source:
    """One model's logits, or one file of external predictions."""

    member: str
    file_paths: pd.Index
    blocks: Callable[[], Iterable[np.ndarray]]  # [photos, classes], in the order of `file_paths`

    @classmethod
    def in_memory(cls, member: str, file_paths: Sequence[str] | pd.Series, logits: np.ndarray) -> Self:
        return cls(member, pd.Index(file_paths), lambda: [logits])

    def read(self, place: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """place: [photos], each one's row here, or -1. Yields batches of those photos, with their logits."""
        rows, first = np.argsort(place, kind="stable"), 0
        for block in self.blocks() if (place >= 0).any() else ():
            begin, end = np.searchsorted(place, [first, first + len(block)], sorter=rows)
            for batch in in_batches(rows[begin:end]):
                yield batch, np.ascontiguousarray(block[place[batch] - first], np.float32)
            if end == len(rows):
                break
            first += len(block)


@dataclass(frozen=True)
class Observations:
    photos: pd.DataFrame  # file_path, observation_id, label, the priors' fields, and fold (TEST for test photos)
    sources: Sequence[Source]
    # For each fold, the prior that has not counted it. Where `photos` has a `part`, for each (fold, part) but TEST.
    priors: Mapping[Any, Prior]

    @cached_property
    def of_photo(self) -> np.ndarray:
        """[photos]: each one's row in `table`."""
        return self.photos.groupby(["fold", "observation_id"], sort=False).ngroup().to_numpy()

    @cached_property
    def table(self) -> pd.DataFrame:
        """observation_id, fold, label, part, and each field's first known value."""
        first = np.unique(self.of_photo, return_index=True)[1]
        table = self.photos[["observation_id", "fold", "label"]].iloc[first].reset_index(drop=True)
        for field in self.fields:
            known = self.photos[field].mask(self.photos[field] == UNKNOWN)
            table[field] = known.groupby(self.of_photo).first().fillna(UNKNOWN).astype(str)
        # The id decides, so that an observation is in the same part of any subset.
        part = pd.util.hash_array(table["observation_id"].to_numpy(object)) % PARTS
        if "part" in self.photos:  # An observer's are in one part.
            part, table[OWNER] = self.photos[["part", OWNER]].fillna(PARTS).to_numpy()[first].T
        return table.assign(part=np.where(table["fold"] == TEST, PARTS, part.astype(int)))

    @property
    def fields(self) -> list[str]:
        return list(self.priors[TEST].fields)

    @property
    def classes(self) -> int:
        return len(self.priors[TEST].log_sizes)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """For each source, [photos]: the photo's row in it, or -1."""
        return [places(self.photos["file_path"], source.file_paths) for source in self.sources]

    @cached_property
    def models(self) -> dict[str, np.ndarray]:
        """For each member, [photos]: how many of its models saw the photo."""
        counts = {source.member: np.zeros(len(self.photos), int) for source in self.sources}
        for source, place in zip(self.sources, self._places, strict=True):
            counts[source.member] += place >= 0
        return counts

    def logits(self, member: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of rows of `photos`, with the mean logits of the member's models: [rows, classes]."""
        models = self.models[member]
        shared = np.flatnonzero(models > 1)
        sums = np.zeros((len(shared), self.classes), np.float32)
        for source, place in zip(self.sources, self._places, strict=True):
            for rows, logits in source.read(place) if source.member == member else ():
                if (is_shared := models[rows] > 1).any():
                    sums[np.searchsorted(shared, rows[is_shared])] += logits[is_shared]
                    rows, logits = rows[~is_shared], logits[~is_shared]
                yield rows, logits
        for rows in in_batches(shared):
            yield rows, sums[np.searchsorted(shared, rows)] / models[rows, None].astype(np.float32)

    def batches(self, rows: np.ndarray | pd.Index) -> Iterator[tuple[np.ndarray, int, list[np.ndarray]]]:
        """These rows of `table`, in batches of one fold and part: the rows, the part, and their log priors."""
        for _, group in self.table.iloc[rows].groupby(["fold", "part"]):
            prior, part = self._prior_of(group), group["part"].iloc[0]
            for batch in in_batches(group.index.to_numpy()):
                yield batch, part, prior.log_priors({name: rows[batch] for name, rows in self._prior_rows.items()})

    def _prior_of(self, group: pd.DataFrame) -> Prior:
        fold, part = group["fold"].iloc[0], group["part"].iloc[0]
        return self.priors.get((fold, part)) or self.priors[fold]

    @cached_property
    def _prior_rows(self) -> dict[str, np.ndarray]:
        """For each field, [observations]: the row in the matrix of its prior."""
        rows = {name: np.zeros(len(self.table), int) for name in self.fields}
        for _, group in self.table.groupby(["fold", "part"] if "part" in self.photos else "fold"):
            for name, field in self._prior_of(group).fields.items():
                rows[name][group.index] = field.rows(group, name)
        return rows
