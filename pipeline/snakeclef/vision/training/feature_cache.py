"""The cache of a backbone's outputs. It sees each photo once, for every fold, epoch and head."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.artifacts import FORMAT, Artifact, fingerprint, source_digest
from snakeclef.config.member import MemberConfig
from snakeclef.errors import RunError
from snakeclef.runtime.job import FoldJob
from snakeclef.vision.data.datasets import TrainingDataset, ViewDataset, augmented_photos, photo_views
from snakeclef.vision.data.photos import ShrunkPhotos
from snakeclef.vision.inference.forward import Chunk, Forward, chunks, infer
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_locator, create_network, restore_whole
from snakeclef.vision.models.timm_patches import speed_up_prediction
from snakeclef.vision.models.weights import load_weights
from snakeclef.workspace import atomic


@dataclass(frozen=True)
class Rows:
    """Cached arrays in the order of a table of photos. They stay on disk until asked for."""

    parts: list[Path]
    places: np.ndarray  # [photos, 2]: the part, and the row in it

    def __getitem__(self, index: int) -> np.ndarray:
        part, row = self.places[index]
        return np.array(_mapped(self.parts[part])["value"][row])

    def in_epoch(self, _epoch: int, index: int) -> np.ndarray:
        return self[index]

    def stacked(self) -> np.ndarray:
        count = len(self.places)
        return np.fromiter(map(self.__getitem__, range(count)), np.dtype((np.float32, self[0].shape)), count)


@dataclass(frozen=True)
class FeatureCache:
    job: FoldJob
    config: MemberConfig
    view: str
    tuned_blocks: int = 0  # 0: the features under the head. More: the tokens that enter those last blocks.
    trained: Artifact | None = None  # the backbone's weights, if they are not the pretrained ones
    locates: bool = False  # It holds the locator's attention, in place of features.

    @classmethod
    def of(cls, job: FoldJob, view: str = "") -> Self:
        """What a frozen member reads, or what LP-FT fits its head on."""
        config, view = job.config, view or job.config.training_view
        if config.steps.frozen:
            return cls(job, config, view, config.steps.tuned_blocks)
        return cls(job, config.replace(size=config.size_in(0), crop_fraction=1.0, patches=None), view)

    @classmethod
    def of_locator(cls, job: FoldJob) -> Self:
        return cls(job, job.config.locator, "whole", locates=True)

    @property
    def folder(self) -> Path:
        config, tta = self.config, self.config.tta
        settings = config.model.backbone, config.model.size, config.model.pool, tta.crop_fraction, tta.squash
        weights = (self.trained.digest(), tta.merge_tokens) if self.trained else self.job.start_digest
        located = (self.job.locator_key, tta.patches) if tta.needs_locator([self.view]) else None
        inputs = self.job.locator_key if self.locates else (settings, weights, self.view, self.tuned_blocks, located)
        key = fingerprint(FORMAT, inputs, source_digest(costly=True))
        return self.job.workspace.cache / f"features-{key}"

    def lacks(self, photos: pd.DataFrame) -> np.ndarray:
        return self._index()[1].index.get_indexer(pd.Index(photos["digest"])) < 0

    def rows(self, photos: pd.DataFrame) -> Rows:
        parts, places = self._index()
        return Rows(parts, places.loc[photos["digest"]].to_numpy())

    def fill(self, photos: pd.DataFrame, machine: Machine) -> None:
        """Compute what is lacking, on all ranks."""
        photos = photos.drop_duplicates("digest")
        lacking = self.lacks(photos)
        machine.world.barrier()
        if lacking.any():
            self._compute(photos, lacking, machine)
        machine.feature_time.add_use(self.folder, photos)
        if self.config.tta.needs_locator([self.view]):
            machine.feature_time.add_use(self.of_locator(self.job).folder, photos)

    def _compute(self, photos: pd.DataFrame, lacking: np.ndarray, machine: Machine) -> None:
        # Chunks are cut from all the photos, so that a resumed run forms the same batches and the same bits.
        work: list[Chunk] = [rows for chunk in chunks(len(photos)) if (rows := [row for row in chunk if lacking[row]])]
        attention = locate(self.job, photos, machine) if self.config.tta.needs_locator([self.view]) else None
        dataset, began = photo_views(self.job.data, photos, self.config, (self.view,), attention), time.monotonic()
        label = "finding subjects" if self.locates else f"{self.job.member} features"
        for chunk, outputs in infer(self._forward(machine), dataset, work, machine, label):
            if not np.abs(outputs).max() < np.finfo(np.float16).max:
                raise RunError(f"{self.job.member} gives features that overflow. Try --set hardware.precision=fp32.")
            digests = photos["digest"].iloc[list(chunk)].tolist()
            # The features come with the tokens for little more, and serve a member that only fits a head.
            replace(self, tuned_blocks=0)._write(digests, outputs[:, 0, -1].astype(np.float32))
            if self.tuned_blocks:
                self._write(digests, outputs[:, 0, :-1].astype(np.float16))
        if not machine.world.rank:
            folders = list(dict.fromkeys([self.folder, replace(self, tuned_blocks=0).folder]))
            machine.feature_time.add_pass(folders, int(lacking.sum()), time.monotonic() - began)

    def _forward(self, machine: Machine) -> Forward:
        classes, device = self.job.classes.tolist(), machine.device
        if self.locates:
            return create_locator(self.job.config, device).locate
        if self.trained:
            network = restore_whole(self.config, load_weights(self.trained.files[0], classes), len(classes), device)
        else:
            network = create_network(self.config, len(classes), device).eval()
            if self.config.model.head == "linear":
                speed_up_prediction(network.backbone, merge_tokens=False)
        return partial(network.to_cache, tuned_blocks=self.tuned_blocks)

    def _write(self, digests: list[str], values: np.ndarray) -> None:
        part = np.empty(len(digests), [("digest", "U16"), ("value", values.dtype, values.shape[1:])])
        part["digest"], part["value"] = digests, values
        # Another member may have written and mapped it, and Windows cannot replace a mapped file.
        if not ((path := self.folder / f"{fingerprint(digests)}.npy").exists() and _is_whole(path)):
            with atomic(path) as draft, draft.open("wb") as file:
                np.save(file, part)

    def _index(self) -> tuple[list[Path], pd.DataFrame]:
        parts = sorted(filter(_is_whole, self.folder.glob("*.npy")))
        places = {
            digest: (part, row)
            for part, path in enumerate(parts)
            for row, digest in enumerate(_mapped(path)["digest"].tolist())
        }
        return parts, pd.DataFrame(list(places.values()), pd.Index(list(places), dtype=str))


def locate(job: FoldJob, photos: pd.DataFrame, machine: Machine) -> np.ndarray:
    """The locator's attention: [photos, side, side]. All ranks must ask."""
    cache = FeatureCache.of_locator(job)
    cache.fill(photos, machine)
    return cache.rows(photos).stacked()


def training_inputs(
    job: FoldJob, fill: tuple[int, ...], shrunk: ShrunkPhotos | None, machine: Machine
) -> TrainingDataset:
    """Cached tokens for a frozen member, and photos for any other. So is `view_inputs`."""
    if not job.config.steps.frozen:
        attention = locate(job, job.train, machine) if job.config.augmentation.zoom else None
        return augmented_photos(job, fill, shrunk, attention)
    return TrainingDataset(FeatureCache.of(job).rows(job.train).in_epoch, job.targets)


def view_inputs(job: FoldJob, photos: pd.DataFrame, views: Sequence[str], machine: Machine) -> ViewDataset:
    if not job.config.steps.frozen:
        attention = locate(job, photos, machine) if job.config.tta.needs_locator(views) else None
        return photo_views(job.data, photos, job.config, views, attention)
    by_view = [FeatureCache.of(job, view).rows(photos) for view in views]
    return ViewDataset(partial(_cached_views, by_view), len(views) * job.config.model.size**2)


def _cached_views(by_view: list[Rows], index: int) -> np.ndarray:
    return np.stack([rows[index] for rows in by_view])


def _is_whole(path: Path) -> bool:
    """A part that was cut off counts as lacking, and is computed again."""
    try:
        _mapped(path)
    except (ValueError, EOFError):
        return False
    return True


@lru_cache(128)  # each map holds a file open
def _mapped(path: Path) -> np.ndarray:
    part: np.ndarray = np.load(path, mmap_mode="r")
    return part
