"""Batches of uint8 pixels from worker processes."""

import mmap
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from snakeclef.members import Model
from snakeclef.stopping import SIGNALS
from snakeclef.vision.machine import Machine
from snakeclef.vision.photos import Pack, Photos
from snakeclef.vision.task import Task
from snakeclef.vision.views import cut_views, resized_side, shows_nothing


@dataclass(frozen=True)
class TrainingItems(Dataset[Any]):
    load: Callable[[int, int], np.ndarray]  # by epoch and photo
    labels: np.ndarray

    def __getitem__(self, ticket: tuple[int, int, float]) -> tuple[np.ndarray, int, np.float32]:
        epoch, index, weight = ticket
        return self.load(epoch, index), int(self.labels[index]), np.float32(weight)


@dataclass(frozen=True)
class ViewItems(Dataset[Any]):
    load: Callable[[int], np.ndarray]  # [views, ...] of a photo
    pixels: int  # in all the views of a photo

    def __getitem__(self, index: int) -> np.ndarray:
        return self.load(index)


@dataclass(frozen=True)
class PhotoFeed:
    """A network's inputs, made from the photos."""

    task: Task
    pack: Pack | None = None

    def training(self, fill: tuple[int, ...]) -> TrainingItems:
        from snakeclef.vision.augment import PhotoAugmentation  # half a second that prediction is spared

        task = self.task
        photos, model = Photos.of(task.data, task.train, self.pack), task.model
        sizes = [model.size_in(epoch) for epoch in range(model.epochs)]
        augment = {size: PhotoAugmentation(model.model_copy(update={"size": size}), fill) for size in set(sizes)}
        labels = task.labels(task.train).numpy()
        return TrainingItems(
            lambda epoch, index: augment[sizes[epoch]](photos.for_training(index), epoch, index), labels
        )

    def views(self, photos: pd.DataFrame, views: Sequence[str]) -> ViewItems:
        return _views(Photos.of(self.task.data, photos), self.task.model, views)


def _views(files: Photos, model: Model, views: Sequence[str]) -> ViewItems:
    # From twice the side, a reduced decode and a full one resize to all but the same pixels.
    least_side = 2 * resized_side(model)
    return ViewItems(lambda index: cut_views(files.open(index, least_side), model, views), len(views) * model.size**2)


def forgiving_views(
    folder: Path, photos: pd.DataFrame, model: Model, views: Sequence[str]
) -> tuple[ViewItems, np.ndarray, np.ndarray]:
    """For photos that nothing has checked. One that cannot be read is black.

    As the photos are met, the first array marks those, and the second those that show nothing.
    """
    items = _views(Photos.of(folder, photos), model, views)
    failed, blank = np.frombuffer(mmap.mmap(-1, 2 * len(photos)), bool).reshape(2, -1)  # shared with the workers

    def load(index: int) -> np.ndarray:
        try:
            pixels = items.load(index)
        except Exception:  # Decoders raise many kinds of error on damaged files.
            failed[index] = True
            return np.zeros((len(views), model.size, model.size, 3), np.uint8)
        blank[index] = shows_nothing(pixels[0])
        return pixels

    return ViewItems(load, items.pixels), failed, blank


@contextmanager
def loading(items: Dataset[Any], tickets: Iterable[list[Any]], machine: Machine) -> Iterator[Callable[[], Any]]:
    """Yield a function that returns the next batch. One set of workers serves all the tickets."""
    loader = DataLoader(
        items, batch_sampler=tickets, num_workers=machine.workers, worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork" if machine.workers else None,  # the items hold closures and memory maps
        pin_memory=machine.device.type == "cuda", generator=torch.Generator(),
    )  # fmt: skip
    batches = iter(loader)
    try:
        yield batches.__next__
    finally:
        if machine.workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]  # now, since they ignore the SIGTERM at exit


def _leave_signals_to_the_parent(_worker: int) -> None:
    """A terminal or scheduler signals every process, and the parent needs its workers to finish the step."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
