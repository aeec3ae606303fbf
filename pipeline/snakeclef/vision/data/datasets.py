"""Batches of uint8 pixels from worker processes."""

import mmap
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from snakeclef.config.member import MemberConfig
from snakeclef.runtime.job import FoldJob
from snakeclef.stopping import SIGNALS
from snakeclef.vision.data.photos import Photos, ShrunkPhotos
from snakeclef.vision.data.views import cut_views, resized_side, shows_nothing
from snakeclef.vision.machine import Machine


@dataclass(frozen=True)
class TrainingDataset(Dataset[Any]):
    load: Callable[[int, int], np.ndarray]  # by epoch and photo
    labels: np.ndarray

    def __getitem__(self, sample: tuple[int, int, float]) -> tuple[np.ndarray, int, np.float32]:
        epoch, index, weight = sample
        return self.load(epoch, index), int(self.labels[index]), np.float32(weight)


@dataclass(frozen=True)
class ViewDataset(Dataset[Any]):
    load: Callable[[int], np.ndarray]  # [views, ...] of a photo
    pixels: int  # in all the views of a photo

    def __getitem__(self, index: int) -> np.ndarray:
        return self.load(index)


def augmented_photos(job: FoldJob, fill: tuple[int, ...], shrunk: ShrunkPhotos | None = None) -> TrainingDataset:
    from snakeclef.vision.data.augment import PhotoAugmentation  # Prediction is spared this slow import.

    photos, config = Photos.of(job.data, job.train, shrunk), job.config
    sizes = [config.size_in(epoch) for epoch in range(config.training.epochs)]
    augment = {size: PhotoAugmentation(config.replace(size=size), fill) for size in set(sizes)}
    return TrainingDataset(lambda epoch, index: augment[sizes[epoch]](photos, epoch, index), job.labels(job.train))


def photo_views(folder: Path, photos: pd.DataFrame, config: MemberConfig, views: Sequence[str]) -> ViewDataset:
    # From twice the side, a reduced decode and a full one resize to all but the same pixels.
    files, least_side, pixels = Photos.of(folder, photos), 2 * resized_side(config), len(views) * config.model.size**2
    return ViewDataset(lambda index: cut_views(files.open(index, least_side), config, views), pixels)


def unchecked_views(
    folder: Path, photos: pd.DataFrame, config: MemberConfig, views: Sequence[str]
) -> tuple[ViewDataset, np.ndarray, np.ndarray]:
    """For photos that nothing has checked. One that cannot be read is black.

    As the photos are met, the first array marks those, and the second those that show nothing.
    """
    dataset = photo_views(folder, photos, config, views)
    failed, blank = np.frombuffer(mmap.mmap(-1, 2 * len(photos)), bool).reshape(2, -1)  # shared with the workers

    def load(index: int) -> np.ndarray:
        try:
            pixels = dataset.load(index)
        except Exception:  # Decoders raise many kinds of error on damaged files.
            failed[index] = True
            return np.zeros((len(views), config.model.size, config.model.size, 3), np.uint8)
        blank[index] = shows_nothing(pixels[0])
        return pixels

    return ViewDataset(load, dataset.pixels), failed, blank


@contextmanager
def loading(dataset: Dataset[Any], batch_indices: Iterable[list[Any]], machine: Machine) -> Iterator[Callable[[], Any]]:
    """Yield a function that returns the next batch. One set of workers serves all the batches."""
    loader = DataLoader(
        dataset, batch_sampler=batch_indices, num_workers=machine.workers, worker_init_fn=_start_worker,
        multiprocessing_context="fork" if machine.workers else None,  # the dataset holds closures and memory maps
        pin_memory=machine.device.type == "cuda", generator=torch.Generator(),
    )  # fmt: skip
    batches = iter(loader)
    try:
        yield batches.__next__
    finally:
        if machine.workers:
            # The workers ignore the SIGTERM at exit, and a DataLoader has no public way to end them early.
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _start_worker(_worker: int) -> None:
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # The workers are the parallelism.
    # A terminal or scheduler signals every process, and the parent needs its workers to finish the step.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
