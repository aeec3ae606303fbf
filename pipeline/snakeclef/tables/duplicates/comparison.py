"""Whether two photos are one picture: lay one over the other, match their exposure, and look for what differs."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from snakeclef import imaging
from snakeclef.tables.duplicates.alignment import align

MAX_SIDE, ALIGNED_SIDE = 192, 64
MIN_SHARED = 0.3  # of the area
STRIP_SHARE = 0.15  # of the height, at the top and at the bottom
MAX_COLOUR_CAST = 12
MIN_DETAIL, MIN_DETAIL_CORRELATION = 0.75, 0.65
# For Y, Cr and Cb. JPEG keeps colour at half the resolution, so colour is blurred more.
BLURS = (1.2, 2.4, 2.4)
# A pixel may differ by this many levels, by this share of the contrast around it, and by more in a highlight.
TOLERANCE, CONTRAST_TOLERANCE = 9, 0.2
HIGHLIGHT, HIGHLIGHT_TOLERANCE = 210, 0.25
DIM = 80  # Below this mean level the tolerance shrinks.
# Limits on the worst pixel, in tolerances. The one for Y rises with the 99th percentile.
LEAST_LIMIT, STANDS_OUT, MOST_LIMIT, COLOUR_LIMIT = 0.3, 2.5, 1.4, 1.2
AROUND = np.ones((5, 5), np.uint8)


def is_same_picture(path: Path, other_path: Path, warp: np.ndarray) -> bool:
    """`warp` is the one that aligns their thumbnails."""
    photos = [imaging.decode(file.read_bytes(), MAX_SIDE) for file in (path, other_path)]
    side = max(imaging.THUMBNAIL_SIDE, min(MAX_SIDE, *photos[0].size, *photos[1].size))
    one, other = (np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=4)) for photo in photos)
    other, shared = _overlaid(one, other, warp)
    if shared.mean() < MIN_SHARED:
        return False
    # The darker one is brightened, since clipped highlights cannot be brought back.
    dark, bright = sorted([one, other], key=lambda pixels: sum(cv2.mean(pixels, shared)))
    gain = sum(cv2.mean(bright, shared)) / (sum(cv2.mean(dark, shared)) + 0.01)
    exposures = bright, _exposed_like(dark, bright, shared), cv2.convertScaleAbs(dark, alpha=gain)
    planes = list(zip(*map(_blurred_planes, exposures), strict=True))
    is_shared = shared.astype(bool)
    if not _share_detail(planes[0][:2], is_shared):
        return False
    # In a dim photo, such as a night frame, an animal stands out by fewer levels.
    brightness = min(1, max(0.4, sum(cv2.mean(bright, shared)) / 3 / DIM))
    tolerance = brightness * TOLERANCE + _highlight_tolerance(dark, gain)
    light, red, blue = (_differences(seen, matched, scaled, tolerance)[is_shared] for seen, matched, scaled in planes)
    # Saving and resampling leave differences all over. Another animal leaves one spot that stands out from those.
    usual = np.partition(light, len(light) * 99 // 100)[len(light) * 99 // 100]
    limit = min(LEAST_LIMIT + STANDS_OUT * usual, MOST_LIMIT)
    return bool(light.max() < limit and max(red.max(), blue.max()) < COLOUR_LIMIT)


def _overlaid(one: np.ndarray, other: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other photo in this one's frame, and a mask of the scene that both show."""
    side = len(one)
    greys = [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in (one, other)]
    small = [cv2.resize(cv2.GaussianBlur(grey, (0, 0), side / 80), (ALIGNED_SIDE,) * 2)[None] for grey in greys]
    warp = align(small[0], small[1], warp[None], steps=4, margin=1 / 16)[0][0]
    offset = warp[:, 2] * side / 2 + (side - 1) / 2 * (1 - warp[:, :2].sum(1))
    in_pixels = np.column_stack([warp[:, :2], offset])

    def moved(pixels: np.ndarray, interpolation: int = cv2.INTER_NEAREST, border: int = 0) -> np.ndarray:
        flags = cv2.WARP_INVERSE_MAP | interpolation
        return cv2.warpAffine(pixels, in_pixels, (side, side), flags=flags, borderMode=border)

    shared = moved(np.ones_like(greys[1])) & ~(_info_strips(greys[0]) & moved(_info_strips(greys[1])))
    shared = cv2.erode(shared, np.ones((7, 7), np.uint8), borderValue=0)
    return moved(other, cv2.INTER_CUBIC, cv2.BORDER_REPLICATE), shared


def _info_strips(grey: np.ndarray) -> np.ndarray:
    """1 on a camera trap's black or white band at the top or the bottom, whose text is no evidence either way."""
    strips = np.zeros_like(grey)
    depth = int(STRIP_SHARE * len(grey))
    for rows, mask in ((grey, strips), (grey[::-1], strips[::-1])):
        level = np.median(rows[0])
        if level < 48 or level > 207:
            is_even = (np.abs(rows[: depth + 1] - level) < 12).mean(1) > 0.8
            # An even band that goes on further is a plain background, and a specimen may reach into it.
            if is_even[0] and not is_even[-1]:
                mask[: np.flatnonzero(is_even)[-1] + 1] = 1
    return strips


def _exposed_like(dark: np.ndarray, bright: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Histogram matching. Each channel's curve stays near a common one, so that another colour is not undone."""
    ours, theirs = (
        np.array([cv2.calcHist([pixels], [channel], mask, [256], [0, 256]).ravel() for channel in range(3)])
        for pixels in (dark, bright)
    )
    common = _tone_curve(ours.sum(0), theirs.sum(0))
    curves = np.array([_tone_curve(*counts) for counts in zip(ours, theirs, strict=True)])
    curves = curves.clip(common - MAX_COLOUR_CAST, common + MAX_COLOUR_CAST)
    return cv2.LUT(dark, np.ascontiguousarray(curves.T[None].round(), np.uint8))


def _tone_curve(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[256]: for each of our levels, their level of the same rank."""
    levels, present = np.arange(256), np.flatnonzero(ours)
    matched = np.searchsorted(theirs.cumsum(), (ours.cumsum() - ours / 2)[present])
    # A level that lies only outside the mask is moved as far as its neighbours are.
    curve: np.ndarray = (levels + np.interp(levels, present, matched - present)).clip(0, 255)
    return curve


def _blurred_planes(pixels: np.ndarray) -> list[np.ndarray]:
    planes = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    return [cv2.GaussianBlur(plane, (0, 0), blur) for plane, blur in zip(planes, BLURS, strict=True)]


def _share_detail(greys: Sequence[np.ndarray], is_shared: np.ndarray) -> bool:
    """Blanks and dark frames differ in nothing, but they have no detail, or only their own noise."""
    one, other = ((grey - cv2.boxFilter(grey, cv2.CV_32F, (9, 9)))[is_shared] for grey in greys)
    energy = np.sqrt((one @ one) * (other @ other))
    return bool(energy > MIN_DETAIL**2 * len(one) and one @ other > MIN_DETAIL_CORRELATION * energy)


def _highlight_tolerance(dark: np.ndarray, gain: float) -> np.ndarray:
    """Highlights were clipped before the photo was scaled down, so no tone curve accounts for them."""
    red, green, blue = cv2.split(dark)
    peak = cv2.dilate(cv2.max(cv2.max(red, green), blue), AROUND) * np.float32(gain)
    tolerance: np.ndarray = (peak - HIGHLIGHT).clip(0) * (HIGHLIGHT_TOLERANCE * min(1, 2.5 * max(0, gain - 1)))
    return tolerance


def _differences(seen: np.ndarray, matched: np.ndarray, scaled: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Each pixel's difference over its tolerance. Only contrast that both photos have excuses a difference.

    Histogram matching errs on rare levels, and a plain gain errs on a tone curve, so the nearer of them counts.
    """
    one, other = (cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, AROUND) for plane in (seen, matched))
    tolerance = tolerance + np.float32(CONTRAST_TOLERANCE) * cv2.min(one, other)
    differences: np.ndarray = cv2.min(cv2.absdiff(seen, matched), cv2.absdiff(seen, scaled)) / tolerance
    return differences
