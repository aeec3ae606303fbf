"""Which photos might be copies: a descriptor for each thumbnail, and an approximate nearest-neighbour search."""

import math

import numpy as np

GRID = 4  # cosines kept along each side of a feature map
# The feature maps: two colours; edge strength; and the cosine and sine of 1, 2 and 4 times the edge's angle.
CUES = (slice(0, 2), slice(2, 3), slice(3, 5), slice(5, 7), slice(7, 9))
CUE_WEIGHTS = (1.0, 0.8, 1.0, 1.2, 0.8)
# The sign that each part of a descriptor takes when the photo is mirrored.
MIRROR = np.outer([1, 1, 1, -1, 1, 1, -1, 1, -1], np.tile((-1) ** np.arange(GRID), GRID)).ravel()
PROBES, MAX_CELL = 8, 4096
# A photo keeps its FEW nearest neighbours from a low similarity, and up to MANY from a high one.
FEW, LOW_SIMILARITY = 3, 0.48
MANY, HIGH_SIMILARITY = 16, 0.85
ROWS_AT_ONCE = 512


def describe(thumbnails: np.ndarray) -> np.ndarray:
    """uint8 [photos, side, side, 3] -> int8 [photos, 144]: where the colours and edges lie, as in GIST.

    The maps are pooled so coarsely that a small shift, turn or crop changes little. Exposure cancels out.
    """
    red, green, blue = np.moveaxis(thumbnails, 3, 0).astype(np.float32, order="C")
    grey = (red + green + blue) / 3
    down, across = np.gradient(np.sqrt(grey), axis=(1, 2))
    length = np.sqrt(down**2 + across**2) + 0.01
    strength, once = np.sqrt(length), (across + 1j * down) * (1 / length)
    twice = once * once
    maps = [(red - green) / (grey + 16), ((red + green) / 2 - blue) / (grey + 16)]
    maps.append(strength - strength.mean((1, 2), keepdims=True))
    for angle in (once, twice, twice * twice):
        maps += [angle.real * strength, angle.imag * strength]
    basis = _windowed_cosines(thumbnails.shape[1])
    pooled = np.stack([one.reshape(len(one), len(basis)) @ basis for one in maps], 1)
    pooled[:, :2, 0] /= 4  # The mean colour would drown the colours' layout.
    for cue, weight in zip(CUES, CUE_WEIGHTS, strict=True):
        # The constant keeps a cue that is only noise, such as a grey photo's colour, near zero.
        pooled[:, cue] *= weight / (np.linalg.norm(pooled[:, cue], axis=(1, 2), keepdims=True) + 0.05)
    descriptors: np.ndarray = np.rint(100 * pooled).astype(np.int8).reshape(len(pooled), len(MIRROR))
    return descriptors


def _windowed_cosines(side: int) -> np.ndarray:
    """[side * side, GRID * GRID]. The window fades the border, which a crop or a turn changes most."""
    angle = (np.arange(side) + 0.5) * np.pi / side
    window = np.sqrt(np.sin(angle))[:, None]
    cosines = np.linalg.qr(np.cos(np.outer(angle, np.arange(GRID))) * window)[0] * window
    return np.kron(cosines, cosines).astype(np.float32)


def candidates(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """[pairs] each: a photo, one of its nearest neighbours, and whether that one looks mirrored.

    This is an inverted file (IVF). A photo lies in the cell of its nearest centre, and is compared with the photos
    of its PROBES nearest cells. The first photos serve as centres, so the rows should come in a pseudo-random order.
    scikit-learn's exact search would take about a minute for 100,000 photos, where this takes 2 s.
    """
    count = len(descriptors)
    # A mirror keeps the even parts and negates the odd ones. Sums of these small integers are exact in float32.
    even, odd = (np.ascontiguousarray(descriptors[:, sign == MIRROR]) for sign in (1, -1))
    scale = 1 / np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors, dtype=np.float32, casting="unsafe") + 1)
    probed = _nearest_cells(even)
    similarity, nearest = np.zeros((count, MANY), np.float32), np.zeros((count, MANY), np.int32)
    askers = np.argsort(probed.ravel(), kind="stable") // probed.shape[1]
    for cell, asking in enumerate(np.split(askers, np.cumsum(np.bincount(probed.ravel()))[:-1])):
        members = asking[probed[asking, 0] == cell][:MAX_CELL]
        their_even, their_odd = even[members].T.astype(np.float32), odd[members].T.astype(np.float32)
        for start in range(0, len(asking), ROWS_AT_ONCE):
            rows = asking[start : start + ROWS_AT_ONCE]
            scores = even[rows] @ their_even + np.abs(odd[rows] @ their_odd)
            scores *= scale[members]
            scores *= scale[rows, None]
            own = np.flatnonzero(np.isin(rows, members))
            scores[own, np.searchsorted(members, rows[own])] = 0
            _keep_best(similarity, nearest, rows, members, scores)
    photos, ranks = np.nonzero(similarity > np.where(np.arange(MANY) < FEW, LOW_SIMILARITY, HIGH_SIMILARITY))
    others = nearest[photos, ranks]
    return photos, others, np.einsum("ij,ij->i", odd[photos], odd[others], dtype=np.int32) < 0


def _nearest_cells(even: np.ndarray) -> np.ndarray:
    """[photos, probes], nearest first. The number of cells is a power of two, so a new photo seldom changes it."""
    cells = 2 ** int(math.log2(len(even)) / 2 + 0.5) if len(even) > MAX_CELL else 1
    centres = even[:cells].astype(np.float32)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1
    blocks = (even[start : start + ROWS_AT_ONCE] for start in range(0, len(even), ROWS_AT_ONCE))
    return np.concatenate([np.argsort(block @ -centres.T)[:, :PROBES].astype(np.int16) for block in blocks])


def _keep_best(
    similarity: np.ndarray, nearest: np.ndarray, rows: np.ndarray, members: np.ndarray, scores: np.ndarray
) -> None:
    """Merge scores [rows, members] into the best so far: similarity and nearest [photos, MANY], best first."""
    floor = np.minimum(similarity[rows, FEW - 1].clip(LOW_SIMILARITY), similarity[rows, -1].clip(HIGH_SIMILARITY))
    gains = np.flatnonzero(scores.max(1, initial=0) > floor)
    rows = rows[gains]
    scores = np.hstack([similarity[rows], scores[gains]])
    photos = np.hstack([nearest[rows], np.broadcast_to(members.astype(np.int32), (len(rows), len(members)))])
    best = np.argpartition(-scores, MANY - 1)[:, :MANY]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
    similarity[rows], nearest[rows] = np.take_along_axis(scores, best, 1), np.take_along_axis(photos, best, 1)
