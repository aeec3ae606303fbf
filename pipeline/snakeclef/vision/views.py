"""Ten-crop and its subsets."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from snakeclef.imaging import resize_short_side
from snakeclef.settings import Model

# How far down and across each crop lies, in the room that it has.
PLACES = {"centre": (0.5, 0.5), "top-left": (0, 0), "top-right": (0, 1), "bottom-left": (1, 0), "bottom-right": (1, 1)}


def resized_side(model: Model) -> int:
    return int(model.size / model.crop_fraction)


def resize(photo: Image.Image, model: Model) -> np.ndarray:
    side = resized_side(model)
    return np.asarray(
        photo.resize((side, side), Image.Resampling.BILINEAR) if model.squash else resize_short_side(photo, side)
    )


def cut_views(photo: Image.Image, model: Model, views: Sequence[str]) -> np.ndarray:
    """uint8 [views, size, size, 3]."""
    pixels = resize(photo, model)
    crops = []
    for view in views:
        down, across = PLACES[view.removesuffix("-flip")]
        top, left = round(down * (pixels.shape[0] - model.size)), round(across * (pixels.shape[1] - model.size))
        crop = pixels[top : top + model.size, left : left + model.size]
        crops.append(crop[:, ::-1] if view.endswith("-flip") else crop)
    return np.stack(crops)
