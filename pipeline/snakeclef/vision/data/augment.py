"""Training augmentation. A photo's draws follow (seed, epoch, photo), whichever worker makes them."""

import difflib
import inspect
import os
import random
import re
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor

from snakeclef.config.member import AugmentationConfig, MemberConfig, Transform
from snakeclef.errors import InputError
from snakeclef.views.subject import subject_box
from snakeclef.vision.data.photos import Photos
from snakeclef.vision.data.randaugment import create_randaugment
from snakeclef.vision.data.torch_views import cut_views, resample, resize

# albumentations calls PyPI as it is imported, and only this variable stops it.
_was_set = "NO_ALBUMENTATIONS_UPDATE" in os.environ
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
import albumentations as A  # noqa: E402

if not _was_set:
    del os.environ["NO_ALBUMENTATIONS_UPDATE"]

# What a recipe's `transforms` may name. The refused ones take code, files, other photos, masks, boxes or volumes.
TRANSFORMS: dict[str, Any] = {
    name: kind
    for name, kind in inspect.getmembers(A, inspect.isclass)
    if ".augmentations." in kind.__module__ or name in ("OneOf", "SomeOf", "RandomOrder", "Sequential", "NoOp")
}
REFUSED = "Lambda|Text|Overlay|Mosaic|FDA|Matching|Adaptation|MaskDrop|MaskIf|Constrained|BBox|3D|Cubic"
# OpenCV's quick resize has no antialiasing, and up to this factor needs next to none.
UNALIASED_SHRINK = 1.5


def seed_globals(*key: int) -> int:
    """timm's augmentations draw from the global generators."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    return seed


class PhotoAugmentation:
    """A random crop, then `transforms`, then RandAugment: in the loader's workers, on uint8 [height, width, 3]."""

    def __init__(self, config: MemberConfig, fill: tuple[int, ...], attention: np.ndarray | None = None) -> None:
        self.attention = attention  # the locator's, for each photo
        self.config, self.fill, settings, size = config, fill, config.augmentation, config.model.size
        # To add an augmentation, add it to this list, or name it in a recipe's `transforms`.
        self.transforms = [A.HorizontalFlip(p=settings.flip)]
        if settings.blur:
            self.transforms.append(A.GaussianBlur((5, 5), (0.1, 5), p=settings.blur))
        self.transforms += [create_transform(transform, size) for transform in settings.transforms]
        if config.tta.squash:
            self.transforms.insert(0, A.RandomCrop(size, size))
        self.randaugment = create_randaugment(config, fill) if settings.randaugment else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker builds its own, since RandAugment's operations do not pickle."""
        return type(self), (self.config, self.fill, self.attention)

    def __call__(self, photos: Photos, epoch: int, index: int) -> np.ndarray:
        """uint8 [size, size, 3]."""
        seed = seed_globals(self.config.start.seed, epoch, index)
        generators = np.random.default_rng(seed), random.Random(seed + 1)
        pixels = self._crop(photos, index)
        for transform in self.transforms:
            transform.set_random_state(*generators)
            pixels = transform(image=pixels)["image"]
        if self.randaugment:
            pixels = self.randaugment(pixels)
        return np.require(pixels, np.uint8, ["C", "W"])

    def _crop(self, photos: Photos, index: int) -> np.ndarray:
        config, size, interpolation = self.config, self.config.model.size, self.config.augmentation.interpolation
        zooms = config.augmentation.zoom and random.random() < config.augmentation.zoom
        attention = self.attention[index] if self.attention is not None and zooms else None
        if config.trains_on_views:
            photo = Image.fromarray(photos.for_training(index))
            if attention is not None:
                return resample(photo.crop(subject_box(attention, *photo.size)), size, size)
            return resize(photo, config) if config.tta.squash else cut_views(photo, config, ("centre",))[0]
        crop = photos.for_training(index, partial(self._random_box, attention))
        if interpolation == "bilinear" and max(crop.shape[:2]) <= UNALIASED_SHRINK * size:
            return cv2.resize(crop, (size, size))
        return resample(crop, size, size, interpolation)

    def _random_box(self, attention: np.ndarray | None, height: int, width: int) -> tuple[slice, slice]:
        """Within the subject's box, if there is `attention`. timm reads only the size of the frame."""
        x, y, right, bottom = (0, 0, width, height) if attention is None else subject_box(attention, width, height)
        frame, area = Image.new("1", (right - x, bottom - y), None), (self.config.augmentation.crop_area, 1)
        top, left, height, width = RandomResizedCropAndInterpolation.get_params(frame, area, (3 / 4, 4 / 3))
        return slice(y + top, y + top + max(1, height)), slice(x + left, x + left + max(1, width))


def create_transform(transform: Transform, size: int) -> Any:
    """One of a recipe's `transforms`. It is tried on noise, so that a bad one is met before training."""
    name, arguments = transform.name, transform.model_dump(exclude={"name"}, exclude_defaults=True)
    if name not in TRANSFORMS:
        nearest = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, TRANSFORMS, n=1))
        raise InputError(f"transforms: albumentations has no image transform {name!r}.{nearest}")
    if re.search(REFUSED, name):
        raise InputError(f"transforms: {name} needs code, a file or more than one photo's pixels. Leave it out.")
    known = list(inspect.signature(TRANSFORMS[name].__init__).parameters)[1:]
    if unknown := arguments.keys() - known:
        raise InputError(f"transforms: {name} has no argument {min(unknown)}. It takes {', '.join(known)}.")
    if transform.transforms:
        arguments["transforms"] = [create_transform(inner, size) for inner in transform.transforms]
    if "InitSchema" in vars(TRANSFORMS[name]):
        arguments["strict"] = True  # Otherwise some bad values only give a warning, and the defaults.
    noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    try:
        created = TRANSFORMS[name](**arguments)
        created.set_random_seed(0)
        outputs = [created(image=noise.copy(), force_apply=True)["image"] for _ in range(8)]
    except Exception as error:  # albumentations and OpenCV raise many kinds of error on bad values.
        cause = " ".join(re.sub(r".*for InitSchema|\[type=.*|For further.*", "", str(error)).split())
        raise InputError(f"transforms: {name} does not work with these arguments: {cause}") from None
    if any((output.shape, output.dtype) != (noise.shape, noise.dtype) for output in outputs):
        raise InputError(f"transforms: {name} changes the photo's size or dtype. It must stay {size} x {size}, uint8.")
    return created


def erase_and_mix(images: Tensor, targets: Tensor, config: AugmentationConfig) -> tuple[Tensor, Tensor]:
    """Random erasing, then Mixup or CutMix with the batch reversed: on the device, with draws made on the host.

    images: [photos, 3, size, size], changed in place. targets: [photos, classes]. timm's Mixup refuses an odd batch.
    """
    if config.erasing:
        images = RandomErasing(config.erasing, mode="pixel", device=images.device)(images)
    if not (config.mixup or config.cutmix):
        return images, targets
    if config.cutmix and (not config.mixup or np.random.rand() < 0.5):
        kept = np.random.beta(config.cutmix, config.cutmix)
        (top, bottom, left, right), kept = cutmix_bbox_and_lam(images.shape, kept)
        box = images[..., top:bottom, left:right]
        box.copy_(box.flip(0))
    else:
        kept = np.random.beta(config.mixup, config.mixup)
        images.lerp_(images.flip(0), 1 - kept)
    return images, torch.lerp(targets, targets.flip(0), 1 - float(kept))
