"""Measurements, such as elevations, as a prior: ten bins, each with as many distinct values."""

import re

import numpy as np
import pandas as pd

from snakeclef.tables.columns import UNKNOWN, is_blank, numbers_in

BINS = 10
MOST_CATEGORIES = 20
MEASURES = r"elev|altitude|depth|height|length|weight|temperature|easting|northing"
MOST_DISTINCT = 0.8  # of the rows. Ids that recur less often would tell nothing.


def is_measurement(column: pd.Series) -> bool:
    """Whole numbers that recur are the ids of sites or habitats, unless the header says otherwise."""
    numbers = numbers_in(column[~is_blank(column)])
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) <= MOST_CATEGORIES or np.isfinite(numbers).mean() < 0.9:
        return False
    is_named = re.search(MEASURES, str(column.name).lower())
    return bool(is_named or (values % 1).any() or len(values) > MOST_DISTINCT * len(numbers))


def bin_edges(column: pd.Series) -> np.ndarray:
    """The lower edges, rounded so that none gives away a row's exact value."""
    numbers = numbers_in(column)
    edges = np.quantile(np.unique(numbers[np.isfinite(numbers)]), np.arange(1, BINS) / BINS)
    return np.unique(np.r_[-np.inf, edges.round(1 - int(np.floor(np.log10(np.ptp(edges)))))])


def binned(column: pd.Series, edges: np.ndarray) -> pd.Series:
    """Each value's lower edge, as text."""
    numbers, names = numbers_in(column), pd.Index([UNKNOWN, *map(str, edges.tolist())])
    return pd.Series(names[np.searchsorted(edges, numbers, "right") * np.isfinite(numbers)], column.index)
