"""Training augmentation. A photo's draws follow (seed, epoch, photo), whichever worker makes them."""

import os
import random

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import calls PyPI

import albumentations
import cv2
import numpy as np
import torch
from PIL import Image
from timm.data import rand_augment_transform
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from snakeclef.settings import Model
from snakeclef.vision.views import cut_views, resize

cv2.setNumThreads(0)  # the loader's processes are the parallelism


def seed_globals(*key: int) -> int:
    """timm's augmentations draw from the global generators."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    return seed


class PhotoAugmentation:
    """Random crop, flip, blur and RandAugment: on the loader's side, in uint8."""

    def __init__(self, model: Model, fill: tuple[int, ...]) -> None:
        self.model = model
        # Bicubic alone would alias when it shrinks; Pillow's, which the paper used, does not.
        crop = albumentations.RandomResizedCrop(
            (model.size, model.size), (model.crop_area, 1), interpolation=cv2.INTER_CUBIC, area_for_downscale="image"
        )
        self.steps = (
            [albumentations.RandomCrop(model.size, model.size)] if model.squash else [crop] * (model.crop_area < 1)
        )
        self.steps.append(albumentations.HorizontalFlip(p=model.flip))
        self.steps += [albumentations.GaussianBlur((5, 5), (0.1, 5), p=model.blur)] * (model.blur > 0)
        limits = {
            "translate_const": int(0.45 * model.size),
            "img_mean": fill,
            "interpolation": Image.Resampling.BICUBIC,
        }
        self.randaugment = rand_augment_transform(model.randaugment, limits) if model.randaugment else None

    def __call__(self, photo: Image.Image, epoch: int, index: int) -> np.ndarray:
        """uint8 [size, size, 3]."""
        seed = seed_globals(self.model.seed, epoch, index)
        generators = np.random.default_rng(seed), random.Random(seed + 1)
        if self.model.squash:
            pixels = resize(photo, self.model)
        else:
            pixels = np.asarray(photo) if self.model.crop_area < 1 else cut_views(photo, self.model, ("centre",))[0]
        for step in self.steps:
            step.set_random_state(*generators)
            pixels = step(image=pixels)["image"]
        return np.array(self.randaugment(Image.fromarray(pixels)) if self.randaugment else pixels)


def erase_and_mix(images: Tensor, targets: Tensor, model: Model) -> tuple[Tensor, Tensor]:
    """Random erasing, then Mixup or CutMix with the batch reversed: on the device, with draws made on the host.

    images: [photos, 3, size, size], changed in place. targets: [photos, classes]. timm's Mixup refuses an odd batch.
    """
    if model.erasing:
        images = RandomErasing(model.erasing, mode="pixel", device=images.device)(images)
    if not (model.mixup or model.cutmix):
        return images, targets
    if model.cutmix and (not model.mixup or np.random.rand() < 0.5):
        (top, bottom, left, right), kept = cutmix_bbox_and_lam(images.shape, np.random.beta(model.cutmix, model.cutmix))
        box = images[..., top:bottom, left:right]
        box.copy_(box.flip(0))
    else:
        kept = np.random.beta(model.mixup, model.mixup)
        images.lerp_(images.flip(0), 1 - kept)
    return images, torch.lerp(targets, targets.flip(0), 1 - float(kept))
