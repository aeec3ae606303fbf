"""Which species live near a place: kernel estimates at four widths, each of which backs off to the next wider one."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.tables import grid
from snakeclef.tables.columns import numbers_in

WIDTHS_KM = (20, 60, 180, 540)
CONCENTRATION = 20  # how many sightings nearby weigh as much as the wider estimate
STRAYS = 0.3  # sightings that each class is taken to have anywhere in its countries
SPAN = 1024  # more than the narrowest cubes across the Earth
STEPS = SPAN ** np.arange(3)
NEIGHBOURS = np.array(list(product(range(-2, 3), repeat=3))) @ STEPS


def _cubes(points: np.ndarray, width: float) -> np.ndarray:
    """[points, 3] -> [points]: the number of the cube of this width that holds each."""
    return np.asarray((points // width + SPAN // 2).astype(np.int64) @ STEPS)


@dataclass(frozen=True)
class Kernel:
    """The sightings, summed in cubes as wide as the kernel, so that a place looks at its neighbouring cubes alone."""

    width: float
    cubes: np.ndarray  # [cubes]: their numbers, in order
    centroids: np.ndarray  # [cubes, 3]
    starts: np.ndarray  # [cubes + 1]: where each one's entries begin
    labels: np.ndarray  # [entries]
    counts: np.ndarray  # [entries]

    @classmethod
    def of(cls, width: float, points: np.ndarray, labels: np.ndarray, counts: np.ndarray, classes: int) -> Self:
        """points: [rows, 3]. labels, counts: [rows]."""
        cube, cubes = pd.factorize(_cubes(points, width), sort=True)
        centroids = np.stack([np.bincount(cube, counts * axis) / np.bincount(cube, counts) for axis in points.T], 1)
        entries, entry = np.unique(cube * classes + labels, return_inverse=True)
        starts, summed = np.searchsorted(entries, np.arange(len(cubes) + 1) * classes), np.bincount(entry, counts)
        return cls(width, cubes, centroids, starts, (entries % classes).astype(np.int32), summed.astype(np.float32))

    def near(self, points: np.ndarray, classes: int) -> np.ndarray:
        """[points, 3] -> [points, classes]: the sightings, weighted by a Gaussian of their distance."""
        wanted = _cubes(points, self.width)[:, None] + NEIGHBOURS
        found = np.searchsorted(self.cubes, wanted).clip(max=len(self.cubes) - 1)
        point, neighbour = np.nonzero(self.cubes[found] == wanted)
        cube = found[point, neighbour]
        weights = np.exp(-np.square((points[point] - self.centroids[cube]) / self.width).sum(1) / 2)
        sizes = self.starts[cube + 1] - self.starts[cube]
        entries = np.arange(sizes.sum()) + (self.starts[cube + 1] - sizes.cumsum()).repeat(sizes)
        cells = (point * classes).repeat(sizes) + self.labels[entries]
        sums = np.bincount(cells, weights.repeat(sizes) * self.counts[entries], len(points) * classes)
        return sums.astype(np.float32).reshape(len(points), classes)


@dataclass(frozen=True)
class Ranges:
    """The prior for coordinates. A matrix of cells by classes would be too large, so its rows are made when needed."""

    sizes: np.ndarray  # [classes]: the sightings that have coordinates
    kernels: list[Kernel]  # the widest first

    @classmethod
    def fit(cls, cells: np.ndarray, labels: np.ndarray, counts: np.ndarray, classes: int) -> Self:
        """[rows] each."""
        cell, distinct = pd.factorize(cells)
        points = grid.centres(distinct)[cell]
        kernels = [Kernel.of(width, points, labels, counts, classes) for width in WIDTHS_KM[::-1] if len(cells)]
        return cls(np.bincount(labels, counts, classes).astype(np.float32), kernels)

    def rows(self, table: pd.DataFrame, name: str) -> np.ndarray:
        """[rows of the table]: the grid cell, or -1."""
        return np.asarray(np.nan_to_num(numbers_in(table[name]), nan=-1), int)

    def log_likelihoods(self, cells: np.ndarray, of_country: np.ndarray | float) -> np.ndarray:
        """log P(cell | class, country), less a constant of each row. It is 0 far from every sighting.

        cells: [rows]. of_country: [rows, classes], log P(country | class).
        """
        result, is_known = np.zeros((len(cells), len(self.sizes)), np.float32), cells >= 0
        in_country = np.exp((result + of_country)[is_known]) * (self.sizes + STRAYS)
        in_country /= in_country.sum(1, keepdims=True)
        shares, points = in_country, grid.centres(cells[is_known])
        for kernel in self.kernels:
            near = kernel.near(points, len(self.sizes))
            shares = (near + CONCENTRATION * shares) / (near.sum(1, keepdims=True) + CONCENTRATION)
        # A class whose coordinates are all withheld is not held to be absent.
        result[is_known] = np.log((self.sizes * shares / in_country + STRAYS) / (self.sizes + STRAYS))
        return result
