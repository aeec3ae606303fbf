"""The views: ten-crop's, and the whole photo squeezed into a square."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from snakeclef.members import Model

# How far down and across each crop lies, in the room that it has.
PLACES = {"centre": (0.5, 0.5), "top-left": (0, 0), "top-right": (0, 1), "bottom-left": (1, 0), "bottom-right": (1, 1)}


def resized_side(model: Model) -> int:
    return int(model.size / model.crop_fraction)


def resample(photo: Image.Image | np.ndarray, height: int, width: int, mode: str = "bicubic") -> np.ndarray:
    """uint8 [height, width, 3]. torch's antialiased kernel is Pillow's own, at three times the speed."""
    pixels = torch.from_numpy(np.require(photo, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, (height, width), mode=mode, antialias=True)[0].permute(1, 2, 0).contiguous().numpy()


def resize_short_side(photo: Image.Image, side: int) -> np.ndarray:
    short = min(photo.size)
    return resample(photo, photo.height * side // short, photo.width * side // short)


def resize(photo: Image.Image, model: Model) -> np.ndarray:
    side = resized_side(model)
    return resample(photo, side, side, "bilinear") if model.squash else resize_short_side(photo, side)


def cut_views(photo: Image.Image, model: Model, views: Sequence[str]) -> np.ndarray:
    """uint8 [views, size, size, 3]."""
    places = [view.removesuffix("-flip") for view in views]
    pixels = resize(photo, model) if set(places) != {"whole"} else np.empty(0)
    crops = []
    for view, place in zip(views, places, strict=True):
        if place == "whole":
            crop = resample(photo, model.size, model.size)
        else:
            top, left = (
                round(share * (room - model.size)) for share, room in zip(PLACES[place], pixels.shape, strict=False)
            )
            crop = pixels[top : top + model.size, left : left + model.size]
        crops.append(_mirrored(crop) if view.endswith("-flip") else crop)
    return np.stack(crops)


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    """NumPy copies a reversed axis a byte at a time, unless a pixel is one item."""
    return pixels.view("V3")[:, ::-1].copy().view(np.uint8)
