"""Photos as uint8 pixels, for a loader. A dataset is pickled for its workers, so it holds no closure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

from snakeclef.config.member import MemberConfig
from snakeclef.runtime.job import FoldJob
from snakeclef.vision.data.photos import Photos, ShrunkPhotos
from snakeclef.vision.data.subject import subject_box
from snakeclef.vision.data.views import cut_views, resized_side, shows_nothing

Attention = np.ndarray | None  # the locator's, [photos, side, side], where the member needs it


@dataclass(frozen=True)
class TrainingDataset(Dataset[Any]):
    load: Callable[[int, int], np.ndarray]  # by epoch and photo
    labels: np.ndarray  # as `FoldJob.targets`

    def __getitem__(self, sample: tuple[int, int, float]) -> tuple[np.ndarray, np.ndarray, np.float32]:
        epoch, index, weight = sample
        return self.load(epoch, index), self.labels[index], np.float32(weight)


@dataclass(frozen=True)
class ViewDataset(Dataset[Any]):
    load: Callable[[int], np.ndarray]  # [views, ...] of a photo
    pixels: int  # in all the views of a photo

    def __getitem__(self, index: int) -> np.ndarray:
        return self.load(index)


def augmented_photos(
    job: FoldJob, fill: tuple[int, ...], shrunk: ShrunkPhotos | None = None, attention: Attention = None
) -> TrainingDataset:
    from snakeclef.vision.data.augment import PhotoAugmentation  # Prediction is spared this slow import.

    photos, config = Photos.of(job.data, job.train, shrunk), job.config
    sizes = [config.size_in(epoch) for epoch in range(config.training.epochs)]
    augment = {size: PhotoAugmentation(config.replace(size=size), fill, attention) for size in set(sizes)}
    return TrainingDataset(partial(_augmented, [augment[size] for size in sizes], photos), job.targets)


def _augmented(by_epoch: list[Callable[..., np.ndarray]], photos: Photos, epoch: int, index: int) -> np.ndarray:
    return by_epoch[epoch](photos, epoch, index)


def photo_views(
    folder: Path, photos: pd.DataFrame, config: MemberConfig, views: Sequence[str], attention: Attention = None
) -> ViewDataset:
    load = partial(_views, Photos.of(folder, photos), config, views, attention)
    return ViewDataset(load, len(views) * config.model.size**2)


def _views(photos: Photos, config: MemberConfig, views: Sequence[str], attention: Attention, index: int) -> np.ndarray:
    # From twice the side, a reduced decode and a full one resize to all but the same pixels.
    least_side = 2 * resized_side(config)
    if attention is None:
        return cut_views(photos.open(index, least_side), config, views)
    # A zoom keeps a pixel for each of the input's.
    left, _, right, _ = subject_box(attention[index], least_side, least_side)
    least_side = max(least_side, least_side * config.model.size // (right - left))
    return cut_views(photos.open(index, least_side), config, views, attention[index])


def unchecked_views(
    folder: Path, photos: pd.DataFrame, config: MemberConfig, views: Sequence[str], attention: Attention = None
) -> tuple[ViewDataset, np.ndarray, np.ndarray]:
    """For photos that nothing has checked. One that cannot be read is black.

    As the photos are met, the first array marks those, and the second those that show nothing.
    """
    dataset = photo_views(folder, photos, config, views, attention)
    marks = torch.zeros(2, len(photos), dtype=torch.bool).share_memory_()  # with the workers
    failed, blank = marks.numpy()
    black = np.zeros((len(views), config.model.size, config.model.size, 4 if config.tta.patches else 3), np.uint8)
    return ViewDataset(partial(_marked_views, dataset, marks, black), dataset.pixels), failed, blank


def _marked_views(dataset: ViewDataset, marks: torch.Tensor, black: np.ndarray, index: int) -> np.ndarray:
    try:
        pixels = dataset.load(index)
    except Exception:  # Decoders raise many kinds of error on damaged files.
        marks[0, index] = True
        return black
    marks[1, index] = bool(shows_nothing(pixels[0, ..., :3]))
    return pixels
