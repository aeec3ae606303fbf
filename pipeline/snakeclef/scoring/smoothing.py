"""How likely each value of a field is for each class, from counts that are mostly zero."""

from itertools import product
from typing import NamedTuple

import numpy as np

CONCENTRATIONS = (0.001, 0.01, 0.1, 0.3, 1, 3, 10, 100, 1000)
DISCOUNTS = (0, 0.2, 0.4, 0.6)
SHARES = (0, 0.5, 0.8, 0.95)
MOST_CELLS = 20_000  # to choose the smoothing by


class Smoothing(NamedTuple):
    concentration: float = 0.3
    discount: float = 0.2
    neighbours: float = 0.5
    listed: float = 0.5


class Cells(NamedTuple):
    """For (value, class) pairs. The last three are estimates of P(value | class) that ignore the pair's own count."""

    seen: np.ndarray
    total: np.ndarray  # the class's observations
    kinds: np.ndarray  # the values that the class was seen with
    usual: np.ndarray  # where any observation is
    near: np.ndarray  # where the species are that share this one's range
    listed: np.ndarray  # where the organisers list it

    def likelihood(self, smoothing: Smoothing) -> np.ndarray:
        """Pitman-Yor: a class that was seen little, or in many places, leans more on the base distribution."""
        base = self.usual + smoothing.neighbours * (self.near - self.usual)
        base += smoothing.listed * np.where(np.isnan(self.listed), 0, self.listed - base)
        lent = smoothing.concentration + smoothing.discount * self.kinds
        kept = np.maximum(self.seen - smoothing.discount, 0)
        return np.asarray((kept + lent * base) / (self.total + smoothing.concentration))


def log_likelihoods(counts: np.ndarray, listed: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """log P(value | class, the value's region). counts, listed: [values, classes]. regions: [values]."""
    groups = [np.flatnonzero(regions == region) for region in np.unique(regions)]
    # A class that was never seen in a region keeps the region's usual shares.
    result, parts = np.empty_like(counts), []
    for rows in groups:
        usual = (counts[rows].sum(1, keepdims=True) + 1) / (counts[rows].sum() + len(rows))
        result[rows] = usual
        place = np.ix_(rows, np.flatnonzero((counts[rows] + listed[rows]).any(0)))
        parts.append((place, _cells(counts[place], listed[place], usual)))
    if parts:
        smoothing = _best_smoothing([cells for _, cells in parts])
        for place, cells in parts:
            result[place] = cells.likelihood(smoothing)
    return np.asarray(np.log(result))


def _cells(counts: np.ndarray, listed: np.ndarray, usual: np.ndarray) -> Cells:
    total, seen = counts.sum(0), (counts > 0).astype(np.float32)
    shares = counts / np.maximum(total, 1)
    # Two steps of a walk: from the class to one of its values, and on to another value of the classes seen there.
    back = (shares * seen).sum(1, keepdims=True)
    steps = shares / np.maximum(seen.sum(1, keepdims=True) - back, 1)
    near = np.maximum(np.linalg.multi_dot([shares, seen.T, steps]) - back * steps, 0)
    near += usual * np.maximum(1 - near.sum(0), 0)
    allowed = listed * usual
    allowed /= np.where(listed.any(0), allowed.sum(0), np.nan)
    return Cells(*np.broadcast_arrays(counts, total, seen.sum(0), usual, near, allowed))


def _best_smoothing(parts: list[Cells]) -> Smoothing:
    """The one with the highest leave-one-out likelihood of the counted observations."""
    seen = [[column[(cells.seen > 0) & (cells.total > 1)] for column in cells] for cells in parts]
    columns = [np.concatenate(pieces) for pieces in zip(*seen, strict=True)]
    cells = Cells(*(column[:: 1 + len(column) // MOST_CELLS] for column in columns))
    others = cells._replace(seen=cells.seen - 1, total=cells.total - 1, kinds=cells.kinds - (cells.seen == 1))
    listed = (0,) if np.isnan(cells.listed).all() else SHARES
    choices = [Smoothing(), *map(Smoothing._make, product(CONCENTRATIONS, DISCOUNTS, SHARES, listed))]
    # The neighbours never include a class's own value, so they may not outweigh the one place where it was seen.
    choices = [one for one in choices if not one.neighbours or one.concentration + 2 * one.discount <= 1]

    def log_posterior(choice: Smoothing) -> float:
        # A few observations that all agree do not show that there is no exception.
        penalty = abs(np.log(choice.concentration / Smoothing().concentration))
        return float(cells.seen @ np.log(others.likelihood(choice)) - penalty)

    return max(choices, key=log_posterior)
