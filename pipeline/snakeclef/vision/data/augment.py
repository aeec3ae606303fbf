"""Training augmentation. A photo's draws follow (seed, epoch, photo), whichever worker makes them."""

import os
import random

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import calls PyPI

import albumentations
import cv2
import numpy as np
import torch
from PIL import Image
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torch import Tensor

from snakeclef.config.member import AugmentationConfig, MemberConfig
from snakeclef.vision.data.randaugment import create_randaugment
from snakeclef.vision.data.views import cut_views, resample, resize

cv2.setNumThreads(0)  # the loader's processes are the parallelism
# OpenCV's quick resize has no antialiasing, and up to this factor needs next to none.
UNALIASED_SHRINK = 1.5


def seed_globals(*key: int) -> int:
    """timm's augmentations draw from the global generators."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    return seed


class PhotoAugmentation:
    """Random crop, flip, blur and RandAugment: on the loader's side, in uint8."""

    def __init__(self, config: MemberConfig, fill: tuple[int, ...]) -> None:
        self.config = config
        self.steps = [albumentations.RandomCrop(config.model.size, config.model.size)] * config.tta.squash
        self.steps.append(albumentations.HorizontalFlip(p=config.augmentation.flip))
        self.steps += [albumentations.GaussianBlur((5, 5), (0.1, 5), p=config.augmentation.blur)] * (
            config.augmentation.blur > 0
        )
        self.randaugment = create_randaugment(config, fill) if config.augmentation.randaugment else None

    def __call__(self, photo: Image.Image | np.ndarray, epoch: int, index: int) -> np.ndarray:
        """uint8 [size, size, 3]."""
        seed = seed_globals(self.config.start.seed, epoch, index)
        generators = np.random.default_rng(seed), random.Random(seed + 1)
        if self.config.augmentation.crop_area < 1 and not self.config.tta.squash:
            pixels = self._crop(photo)
        else:
            photo = Image.fromarray(photo) if isinstance(photo, np.ndarray) else photo
            pixels = (
                resize(photo, self.config) if self.config.tta.squash else cut_views(photo, self.config, ("centre",))[0]
            )
        for step in self.steps:
            step.set_random_state(*generators)
            pixels = step(image=pixels)["image"]
        pixels = self.randaugment(pixels) if self.randaugment else pixels
        return np.require(pixels, np.uint8, ["C", "W"])

    def _crop(self, photo: Image.Image | np.ndarray) -> np.ndarray:
        size, mode = self.config.model.size, self.config.augmentation.interpolation
        frame = Image.new("1", photo.shape[1::-1], None) if isinstance(photo, np.ndarray) else photo  # only its size
        shape = (self.config.augmentation.crop_area, 1), (3 / 4, 4 / 3)
        top, left, height, width = RandomResizedCropAndInterpolation.get_params(frame, *shape)
        bottom, right = top + max(1, height), left + max(1, width)
        crop = (
            photo[top:bottom, left:right] if isinstance(photo, np.ndarray) else photo.crop((left, top, right, bottom))
        )
        if mode == "bilinear" and max(height, width) <= UNALIASED_SHRINK * size:
            return cv2.resize(np.asarray(crop), (size, size))
        return resample(crop, size, size, mode)


def erase_and_mix(images: Tensor, targets: Tensor, config: AugmentationConfig) -> tuple[Tensor, Tensor]:
    """Random erasing, then Mixup or CutMix with the batch reversed: on the device, with draws made on the host.

    images: [photos, 3, size, size], changed in place. targets: [photos, classes]. timm's Mixup refuses an odd batch.
    """
    if config.erasing:
        images = RandomErasing(config.erasing, mode="pixel", device=images.device)(images)
    if not (config.mixup or config.cutmix):
        return images, targets
    if config.cutmix and (not config.mixup or np.random.rand() < 0.5):
        (top, bottom, left, right), kept = cutmix_bbox_and_lam(
            images.shape, np.random.beta(config.cutmix, config.cutmix)
        )
        box = images[..., top:bottom, left:right]
        box.copy_(box.flip(0))
    else:
        kept = np.random.beta(config.mixup, config.mixup)
        images.lerp_(images.flip(0), 1 - kept)
    return images, torch.lerp(targets, targets.flip(0), 1 - float(kept))
