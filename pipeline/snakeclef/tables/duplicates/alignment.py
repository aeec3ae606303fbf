"""Lay one grey thumbnail over another, for many pairs at once.

A warp [2, 3] takes a point (x, y, 1) of the first photo to the second. Each photo spans -1 to 1 both ways.
"""

import cv2
import numpy as np

MIN_COARSE_CORRELATION, MIN_CORRELATION = 0.9, 0.93
MAX_ZOOM, MAX_SHIFT = 1.6, 0.5


def match_thumbnails(ones: np.ndarray, others: np.ndarray, mirrored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The warps [pairs, 2, 3], and the worst difference [pairs] that each leaves: infinite where none fits.

    ones, others: uint8 [pairs, side, side], for at most 1,000 pairs.
    """
    warps = np.tile(np.eye(2, 3, dtype=np.float32), (len(ones), 1, 1))
    warps[mirrored, 0, 0] = -1
    difference = np.full(len(ones), np.inf, np.float32)
    warps, correlation, _ = align(_halved(ones), _halved(others), warps, steps=6)
    if (close := np.flatnonzero(correlation > MIN_COARSE_CORRELATION)).size:
        warps[close], correlation, _ = align(ones[close], others[close], warps[close], steps=4)
        # The border is too often filled or cut to be fitted, but an animal may stand there.
        _, _, worst = align(ones[close], others[close], warps[close], steps=1, margin=1 / 32)
        zooms = np.linalg.svd(warps[close, :, :2], compute_uv=False)
        is_slight = ((zooms < MAX_ZOOM) & (zooms > 1 / MAX_ZOOM) & (np.abs(warps[close, :, 2]) < MAX_SHIFT)).all(1)
        difference[close] = np.where(is_slight & (correlation > MIN_CORRELATION), worst, np.inf)
    return warps, difference


def _halved(greys: np.ndarray) -> np.ndarray:
    """The thumbnails are stacked into one tall image. Only their outer rows mix, and those are not fitted."""
    count, side, _ = greys.shape
    tall = cv2.blur(greys.reshape(-1, side).astype(np.float32), (3, 3))
    return cv2.resize(tall, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA).reshape(count, side // 2, side // 2)


def align(
    ones: np.ndarray, others: np.ndarray, warps: np.ndarray, steps: int, margin: float = 1 / 8
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inverse compositional Lucas-Kanade with a tone curve: better warps, correlations, and the worst differences.

    It is ours because it takes a batch: cv2.findTransformECC takes one pair, at 2.5 times the cost for thumbnails.
    """
    count, side, _ = ones.shape
    ones, tall = ones.astype(np.float32), others.reshape(-1, side).astype(np.float32)
    inner = slice(int(margin * side), side - int(margin * side))
    y, x = (np.mgrid[inner, inner].reshape(2, -1).astype(np.float32) + 0.5) * (2 / side) - 1
    points = np.stack([x, y, np.ones_like(x)])
    ones = (ones - ones.mean((1, 2), keepdims=True)) / (ones.std((1, 2), keepdims=True) + 1)
    level, dy, dx = (one[:, inner, inner].reshape(count, -1) for one in (ones, *np.gradient(ones, axis=(1, 2))))
    # The other photo is regressed on these: how this one changes with each entry of the warp, and a tone curve.
    terms = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy, level, level**2, np.ones_like(level)], 1)
    first_rows = side * np.arange(count, dtype=np.float32)[:, None]
    for _ in range(steps):
        across, down = np.moveaxis((warps @ points + 1) * (side / 2) - 0.5, 1, 0)
        inside = (np.minimum(across, down) >= 0) & (np.maximum(across, down) <= side - 1)
        seen = cv2.remap(tall, across.clip(0, side - 1), down.clip(0, side - 1) + first_rows, cv2.INTER_LINEAR)
        used = terms * inside[:, None].astype(np.float32)
        fit = np.linalg.solve(used @ terms.swapaxes(1, 2) + 0.01 * np.eye(9), used @ seen[..., None]).astype(np.float32)
        change = (fit[:, :6] / fit[:, 6:7].clip(1) * (2 / side)).clip(-0.15, 0.15).reshape(count, 2, 3)
        warps = warps - warps[:, :, :2] @ change
    residual = (seen - (fit.swapaxes(1, 2) @ terms)[:, 0]) * inside
    mean = (seen * inside).sum(1, keepdims=True) / inside.sum(1, keepdims=True).clip(1)
    unexplained = ((residual**2).sum(1) + 1) / ((((seen - mean) * inside) ** 2).sum(1) + 1)
    return warps, np.sqrt((1 - unexplained).clip(0)), np.abs(residual).max(1)
