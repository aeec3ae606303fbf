"""The grid that coordinates are snapped to as they are read. Priors and exports know nothing finer than its cells."""

import numpy as np

EARTH_KM = 6371
ROWS = 900  # of 0.2 degrees, or 22 km
ROW_STEP = 10_000  # A cell's number is its row, from the south, times this, plus its column, from 180 degrees west.


def cells(latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
    """Degrees: [places] each -> [places], the cells' numbers."""
    rows = np.minimum((latitudes + 90) * (ROWS / 180), ROWS - 1).astype(int)
    return np.asarray(rows * ROW_STEP + ((longitudes + 180) % 360 / 360 * _columns(rows)).astype(int))


def centres(numbers: np.ndarray) -> np.ndarray:
    """[cells] -> [cells, 3], in km from the Earth's centre, where neither the poles nor the date line is special."""
    rows, columns = np.divmod(numbers, ROW_STEP)
    north, east = _latitude(rows), 2 * np.pi * (columns + 0.5) / _columns(rows) - np.pi
    axes = np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)
    return np.asarray(EARTH_KM * np.stack(axes, 1))


def _latitude(rows: np.ndarray) -> np.ndarray:
    return np.asarray(np.pi * ((rows + 0.5) / ROWS - 0.5))


def _columns(rows: np.ndarray) -> np.ndarray:
    """Fewer towards the poles, so that a cell is as wide as it is high."""
    return np.asarray((2 * ROWS * np.cos(_latitude(rows))).astype(int))
