"""The observations to answer, and the members' logits joined to their photos."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.scoring.priors import Prior
from snakeclef.tables.columns import UNKNOWN, places

TEST = -1  # in place of a fold, for test photos
PARTS = 5  # of the held-out observations, for cross-fitting. The test observations are part number PARTS.
ROWS_IN_CACHE = 512


@dataclass(frozen=True)
class Source:
    """One model's logits, or one outside file's."""

    member: str
    file_paths: pd.Index
    blocks: Callable[[], Iterable[np.ndarray]]  # [photos, classes], in the order of `file_paths`

    @classmethod
    def in_memory(cls, member: str, file_paths: Sequence[str] | pd.Series, logits: np.ndarray) -> Self:
        return cls(member, pd.Index(file_paths), lambda: [logits])


@dataclass(frozen=True)
class Observations:
    photos: pd.DataFrame  # file_path, observation_id, label, the priors' fields, and fold (TEST for test photos)
    sources: Sequence[Source]
    priors: Mapping[int, Prior]  # for each fold, the prior that has not counted it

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
        # By its id, so that an observation is in the same part of any subset.
        part = pd.util.hash_array(table["observation_id"].to_numpy(object)) % PARTS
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
        """Rows of `photos`, and the mean logits of the member's models: a fresh [rows, classes], a few at a time."""
        shared = np.flatnonzero(self.models[member] > 1)
        sums = np.zeros((len(shared), self.classes), np.float32)
        for source, place in zip(self.sources, self._places, strict=True):
            for rows, logits in _joined(source.blocks(), place) if source.member == member else ():
                if (alone := self.models[member][rows] == 1).all():
                    yield rows, logits
                    continue
                sums[np.searchsorted(shared, rows[~alone])] += logits[~alone]
                yield rows[alone], logits[alone]
        for start in range(0, len(shared), ROWS_IN_CACHE):
            rows = shared[start : start + ROWS_IN_CACHE]
            yield rows, sums[start : start + ROWS_IN_CACHE] / self.models[member][rows, None].astype(np.float32)

    def log_sizes(self, rows: slice | np.ndarray) -> np.ndarray:
        """[rows, classes], and so is `log_prior`."""
        sizes, place = self._sizes
        return np.asarray(sizes[place[rows]])

    def log_prior(self, field: str, rows: slice | np.ndarray) -> np.ndarray:
        matrix, place = self._fields[field]
        return np.asarray(matrix[place[rows]])

    @cached_property
    def _sizes(self) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.stack([prior.log_sizes for prior in self.priors.values()])
        return sizes, pd.Index(list(self.priors)).get_indexer(pd.Index(self.table["fold"]))

    @cached_property
    def _fields(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Every fold's matrix in one, and each observation's row in it."""
        stacked = {}
        for name in self.fields:
            place, first = np.zeros(len(self.table), int), 0
            for fold, prior in self.priors.items():
                field, in_fold = prior.fields[name], (self.table["fold"] == fold).to_numpy()
                place[in_fold] = first + field.rows(self.table[in_fold], name) % len(field.matrix)
                first += len(field.matrix)
            stacked[name] = np.vstack([prior.fields[name].matrix for prior in self.priors.values()]), place
        return stacked

    def slices(self) -> Iterator[slice]:
        return (slice(start, start + ROWS_IN_CACHE) for start in range(0, len(self.table), ROWS_IN_CACHE))


def _joined(blocks: Iterable[np.ndarray], place: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rows = np.argsort(place, kind="stable")
    ordered, first = place[rows], 0
    for block in blocks if place.max(initial=-1) >= 0 else ():
        begin, end = np.searchsorted(ordered, [first, first + len(block)])
        for start in range(begin, end, ROWS_IN_CACHE):
            part = slice(start, min(start + ROWS_IN_CACHE, end))
            yield rows[part], np.ascontiguousarray(block[ordered[part] - first], np.float32)
        if (first := first + len(block)) > ordered[-1]:
            break
