"""The views: ten-crop's, the whole photo squeezed into a square, and a zoom on its subject."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from snakeclef.config.member import MemberConfig
from snakeclef.views.subject import attention_in, subject_box

LEAST_VARIANCE, LEAST_CORRELATION = 9, 0.3  # of a view that shows something
# How far down and across each crop lies, in the room that it has.
PLACES = {"centre": (0.5, 0.5), "top-left": (0, 0), "top-right": (0, 1), "bottom-left": (1, 0), "bottom-right": (1, 1)}
# A photo that is longer than this many times its short side is a strip. Enlarging all of one could take gigabytes.
MAX_ASPECT = 16

Box = tuple[float, float, float, float]  # left, top, right and bottom
Kernel = Callable[[Image.Image | np.ndarray, int, int, str], np.ndarray]  # resizes to a height and width, by a mode


def resized_side(config: MemberConfig) -> int:
    return int(config.model.size / config.tta.crop_fraction)


def view_shape(config: MemberConfig) -> tuple[int, int, int]:
    """For `patches`, the locator's attention is a fourth channel."""
    return config.model.size, config.model.size, 4 if config.tta.patches else 3


def pillow_kernel(photo: Image.Image | np.ndarray, height: int, width: int, mode: str) -> np.ndarray:
    photo = Image.fromarray(photo) if isinstance(photo, np.ndarray) else photo
    return np.asarray(photo.resize((width, height), Image.Resampling[mode.upper()]))


def resample(
    photo: Image.Image | np.ndarray, height: int, width: int, mode: str = "bicubic", *, kernel: Kernel
) -> np.ndarray:
    """uint8 [height, width, 3]."""
    photo_height, photo_width = photo.shape[:2] if isinstance(photo, np.ndarray) else photo.size[::-1]
    if max(photo_height, photo_width) > MAX_ASPECT * min(photo_height, photo_width):
        # The width is resized first, which would widen every row of a tall strip.
        photo = Image.fromarray(photo) if isinstance(photo, np.ndarray) else photo
        photo = photo.reduce((max(1, photo_width // (8 * width)), max(1, photo_height // (8 * height))))
    return kernel(photo, height, width, mode)


def resize_short_side(photo: Image.Image, side: int, kernel: Kernel) -> np.ndarray:
    short = min(photo.size)
    return resample(photo, photo.height * side // short, photo.width * side // short, kernel=kernel)


def resize(photo: Image.Image, config: MemberConfig, kernel: Kernel) -> np.ndarray:
    side = resized_side(config)
    if config.tta.squash:
        return resample(photo, side, side, "bilinear", kernel=kernel)
    return resize_short_side(photo, side, kernel)


def side_to_decode(config: MemberConfig, attention: np.ndarray | None) -> int:
    """From twice the side, a reduced decode and a full one resize to all but the same pixels."""
    side = 2 * resized_side(config)
    if attention is None:
        return side
    left, _, right, _ = subject_box(attention, side, side)
    return max(side, side * config.model.size // (right - left))  # A zoom keeps a pixel for each of the input's.


def cut_views(
    photo: Image.Image,
    config: MemberConfig,
    views: Sequence[str],
    attention: np.ndarray | None = None,
    kernel: Kernel = pillow_kernel,
) -> np.ndarray:
    """uint8 [views, *view_shape]."""
    size, places = config.model.size, [view.removesuffix("-flip") for view in views]
    is_strip = not config.tta.squash and max(photo.size) > MAX_ASPECT * min(photo.size)
    pixels = resize(photo, config, kernel) if PLACES.keys() & places and not is_strip else np.empty(0)
    crops = []
    for view, place in zip(views, places, strict=True):
        box = view_box(photo, config, place, attention)
        if place not in PLACES:
            crop = resample(photo.crop(box) if place == "zoom" else photo, size, size, kernel=kernel)
        elif is_strip:
            crop = _cut_from_strip(photo, box, size)
        else:
            top, left = (round(share * (side - size)) for share, side in zip(PLACES[place], pixels.shape, strict=False))
            crop = pixels[top : top + size, left : left + size]
        if config.tta.patches and attention is not None:
            crop = np.dstack([crop, attention_in(attention, np.divide(box, photo.size * 2), size)])
        crops.append(_mirrored(crop) if view.endswith("-flip") else crop)
    return np.stack(crops)


def view_box(photo: Image.Image, config: MemberConfig, place: str, attention: np.ndarray | None) -> Box:
    if place == "whole":
        return 0, 0, photo.width, photo.height
    if place == "zoom":
        assert attention is not None
        return subject_box(attention, *photo.size)
    sides = photo.size if config.tta.squash else (min(photo.size),) * 2
    width, height = (side * config.model.size / resized_side(config) for side in sides)
    down, across = PLACES[place]
    left, top = across * (photo.width - width), down * (photo.height - height)
    return left, top, left + width, top + height


def _cut_from_strip(photo: Image.Image, box: Box, size: int) -> np.ndarray:
    """The crop that resizing the whole photo would give, made from just the pixels under it."""
    left, top, right, bottom = box
    # Pillow holds a box in float32, which is too coarse far along a strip. So the box's surroundings are cut first.
    margin = math.ceil(right - left) + 2
    x, y = max(0, int(left) - margin), max(0, int(top) - margin)
    near = photo.crop((x, y, min(photo.width, x + 3 * margin), min(photo.height, y + 3 * margin)))
    box = left - x, top - y, min(near.width, right - x), min(near.height, bottom - y)
    return np.array(near.resize((size, size), Image.Resampling.BICUBIC, box))


def views_or_black(load: Callable[[], np.ndarray], shape: tuple[int, ...]) -> tuple[np.ndarray, bool, bool]:
    """For a photo that nothing has checked: its views, whether it cannot be read, and whether it shows nothing."""
    try:
        pixels = load()
    except Exception:  # Decoders raise many kinds of error on damaged files.
        return np.zeros(shape, np.uint8), True, False
    return pixels, False, shows_nothing(pixels[0, ..., :3])


def shows_nothing(pixels: np.ndarray) -> bool:
    """One flat colour, or noise, in which a pixel says next to nothing of its neighbour. uint8 [height, width, 3]."""
    rows = pixels[:: max(1, len(pixels) // 32)].astype(np.float32)
    rows -= rows.mean((0, 1))
    variance, covariance = np.mean(rows * rows), np.mean(rows[:, 1:] * rows[:, :-1])
    return bool(variance < LEAST_VARIANCE or covariance < LEAST_CORRELATION * variance)


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    """NumPy copies a reversed axis a byte at a time, unless a pixel is one item."""
    return pixels.view(f"V{pixels.shape[2]}")[:, ::-1].copy().view(np.uint8)
