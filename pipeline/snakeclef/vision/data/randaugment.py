"""timm's RandAugment, with its own draws, on uint8 [height, width, 3]. OpenCV does the work that is slow in Pillow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from PIL import Image
from timm.data import auto_augment, rand_augment_transform

from snakeclef.config.member import MemberConfig

Operation = Callable[..., np.ndarray]

GREY = np.array([0.299, 0.587, 0.114])
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
TRUNCATE = -0.499  # Pillow's blends round down, and OpenCV's to the nearest
LEVELS = Image.fromarray(np.arange(256, dtype=np.uint8)[None])


def _in_pillow(operation: Callable[..., Image.Image], pixels: np.ndarray, *level: float, **options: Any) -> np.ndarray:
    return np.asarray(operation(Image.fromarray(pixels), *level, **options))


def _by_table(operation: Callable[..., Image.Image], pixels: np.ndarray, *level: float, **_: Any) -> np.ndarray:
    """For an operation on each value alone, which need only be asked about the 256 that there are."""
    return cv2.LUT(pixels, np.asarray(operation(LEVELS, *level)))


def _colour(pixels: np.ndarray, factor: float, **_: Any) -> np.ndarray:
    return cv2.transform(pixels, np.c_[factor * np.eye(3) + (1 - factor) * GREY, np.full(3, TRUNCATE)])


def _contrast(pixels: np.ndarray, factor: float, **_: Any) -> np.ndarray:
    mean = round(GREY @ cv2.mean(pixels)[:3])
    return cv2.addWeighted(pixels, factor, pixels, 0, (1 - factor) * mean + TRUNCATE)


def _sharpness(pixels: np.ndarray, factor: float, **_: Any) -> np.ndarray:
    kernel = (1 - factor) * SMOOTH
    kernel[1, 1] += factor
    sharpened = cv2.filter2D(pixels, -1, kernel, delta=TRUNCATE)
    sharpened[[0, -1]], sharpened[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]  # Pillow leaves the rim
    return sharpened


def _warp(
    source: Callable[[float, int], Any], pixels: np.ndarray, level: float, resample: int, fillcolor: tuple[int, ...]
) -> np.ndarray:
    """`source` gives, for a level and a square's side, the [2, 3] map from a new point to the old one."""
    matrix = np.array(source(level, len(pixels)), float)
    matrix[:, 2] += (matrix[:, :2].sum(1) - 1) / 2  # Pillow's pixels have their centres at 0.5
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if resample == Image.Resampling.BICUBIC else cv2.INTER_LINEAR)
    return cv2.warpAffine(pixels, matrix, pixels.shape[1::-1], flags=flags, borderValue=fillcolor)


QUICKER: dict[Callable[..., Image.Image], Operation] = {
    auto_augment.color: _colour,
    auto_augment.contrast: _contrast,
    auto_augment.sharpness: _sharpness,
    auto_augment.rotate: partial(_warp, lambda angle, side: cv2.getRotationMatrix2D((side / 2, side / 2), -angle, 1)),
    auto_augment.shear_x: partial(_warp, lambda shear, _: [[1, shear, 0], [0, 1, 0]]),
    auto_augment.shear_y: partial(_warp, lambda shear, _: [[1, 0, 0], [shear, 1, 0]]),
    auto_augment.translate_x_rel: partial(_warp, lambda share, side: [[1, 0, share * side], [0, 1, 0]]),
    auto_augment.translate_y_rel: partial(_warp, lambda share, side: [[1, 0, 0], [0, 1, share * side]]),
    auto_augment.invert: partial(_by_table, auto_augment.invert),
    auto_augment.posterize: partial(_by_table, auto_augment.posterize),
    auto_augment.solarize: partial(_by_table, auto_augment.solarize),
    auto_augment.solarize_add: partial(_by_table, auto_augment.solarize_add),
    auto_augment.brightness: partial(_by_table, auto_augment.brightness),
}


def create_randaugment(config: MemberConfig, fill: tuple[int, ...]) -> Any:
    limits = {"img_mean": fill, "interpolation": Image.Resampling[config.augmentation.interpolation.upper()]}
    randaugment = rand_augment_transform(config.augmentation.randaugment, limits)
    for operation in randaugment.ops:
        operation.aug_fn = QUICKER.get(operation.aug_fn) or partial(_in_pillow, operation.aug_fn)
    return randaugment
