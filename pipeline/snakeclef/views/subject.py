"""Where a photo's subject is, from the locator's attention: [side, side] over the whole photo, summing to 1."""

import numpy as np
from PIL import Image

TAIL = 0.03  # the share of the attention that the box leaves out on each side
MARGIN = 1.1
LEAST_SIDE = 0.2  # of the photo's short side


def subject_box(attention: np.ndarray, width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, right and bottom. It is square, unless the subject is longer than the photo's short side."""
    # Only attention above the mean counts. Where it is even, all does, and the box is the whole photo.
    mass, size = (attention - attention.mean()).clip(min=0) + 1e-6, np.array([width, height])
    spans = np.array([_span(mass.sum(axis, dtype=float)) for axis in (0, 1)]) * size[:, None]
    side = max(MARGIN * np.diff(spans).max(), LEAST_SIDE * size.min())
    sides = np.minimum(np.ceil(side), size)
    corner = (spans.mean(1) - sides / 2).round().clip(0, size - sides)
    left, top, right, bottom = np.r_[corner, corner + sides].astype(int).tolist()
    return left, top, right, bottom


def _span(mass: np.ndarray) -> np.ndarray:
    """Where it begins and ends, from 0 to 1."""
    edges = np.linspace(0, 1, len(mass) + 1)
    return np.asarray(np.interp([TAIL, 1 - TAIL], np.r_[0, mass.cumsum()] / mass.sum(), edges))


def attention_in(attention: np.ndarray, box: np.ndarray, side: int) -> np.ndarray:
    """uint8 [side, side], in the attention's own order. box: left, top, right and bottom, from 0 to 1."""
    left, top, right, bottom = (box.clip(0, 1) * len(attention)).tolist()
    part = Image.fromarray(attention).resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))
    # The root keeps small values apart.
    return np.asarray(255 * np.sqrt(np.asarray(part) / attention.max()), np.uint8)
