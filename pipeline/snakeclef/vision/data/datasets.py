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
from snakeclef.views.cutting import side_to_decode, view_shape, views_or_black
from snakeclef.vision.data.photos import Photos, ShrunkPhotos
from snakeclef.vision.data.torch_views import cut_views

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
    theirs = None if attention is None else attention[index]
    return cut_views(photos.open(index, side_to_decode(config, theirs)), config, views, theirs)


def unchecked_views(
    folder: Path, photos: pd.DataFrame, config: MemberConfig, views: Sequence[str], attention: Attention = None
) -> tuple[ViewDataset, np.ndarray, np.ndarray]:
    """For photos that nothing has checked. One that cannot be read is black.

    As the photos are met, the first array marks those, and the second those that show nothing.
    """
    dataset = photo_views(folder, photos, config, views, attention)
    marks = torch.zeros(2, len(photos), dtype=torch.bool).share_memory_()  # with the workers
    failed, blank = marks.numpy()
    load = partial(_marked_views, dataset, marks, (len(views), *view_shape(config)))
    return ViewDataset(load, dataset.pixels), failed, blank


def _marked_views(dataset: ViewDataset, marks: torch.Tensor, shape: tuple[int, ...], index: int) -> np.ndarray:
    pixels, marks[0, index], marks[1, index] = views_or_black(partial(dataset.load, index), shape)
    return pixels
