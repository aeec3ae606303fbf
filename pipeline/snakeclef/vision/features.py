"""The cache of a frozen backbone's outputs. It sees each photo once, for every fold, epoch and head."""

import shutil
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.artifacts import FORMAT, fingerprint, source_digest
from snakeclef.errors import RunError
from snakeclef.vision.building import create_network
from snakeclef.vision.inference import Chunk, chunks, infer
from snakeclef.vision.loading import PhotoFeed
from snakeclef.vision.machine import Machine
from snakeclef.vision.network import Network, Trunk
from snakeclef.vision.task import Task
from snakeclef.workspace import atomic


@dataclass(frozen=True)
class Rows:
    """Cached arrays in the order of a table of photos. They stay on disk until asked for."""

    parts: list[Path]
    places: np.ndarray  # [photos, 2]: the part, and the row in it

    def __getitem__(self, index: int) -> np.ndarray:
        part, row = self.places[index]
        return np.array(_mapped(self.parts[part])["value"][row])

    def stacked(self) -> np.ndarray:
        count = len(self.places)
        return np.fromiter(map(self.__getitem__, range(count)), np.dtype((np.float32, self[0].shape)), count)


@dataclass(frozen=True)
class Features:
    task: Task
    view: str
    tuned_blocks: int  # 0: the features under the head. More: the tokens that enter those last blocks.

    @classmethod
    def of(cls, task: Task, view: str) -> Self:
        return cls(task, view, task.model.tuned_blocks)

    @property
    def folder(self) -> Path:
        settings = self.task.model.model_dump(include={"backbone", "size", "pool", "crop_fraction", "squash"})
        key = fingerprint(FORMAT, settings, self.task.start_digest, self.view, self.tuned_blocks, source_digest(True))
        return self.task.cache / f"features-{key}"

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
        if not lacking.any():
            return
        # Chunks are cut from all the photos, so that a resumed run forms the same batches and the same bits.
        work: list[Chunk] = [rows for chunk in chunks(len(photos)) if (rows := [row for row in chunk if lacking[row]])]
        trunk = Trunk(self._network(machine), self.tuned_blocks)
        items = PhotoFeed(self.task).views(photos, (self.view,))
        for chunk, outputs in infer(trunk, items, work, machine, f"{self.task.member} features"):
            if not np.abs(outputs).max() < np.finfo(np.float16).max:
                raise RunError(f"{self.task.member} gives features that overflow. Try --set hardware.precision=fp32.")
            digests = photos["digest"].iloc[list(chunk)].tolist()
            # The features come with the tokens for little more, and serve a member that only fits a head.
            replace(self, tuned_blocks=0)._write(digests, outputs[:, 0, -1].astype(np.float32))
            if self.tuned_blocks:
                self._write(digests, outputs[:, 0, :-1].astype(np.float16))

    def _network(self, machine: Machine) -> Network:
        return create_network(self.task.model, len(self.task.classes), machine.device)

    def _write(self, digests: list[str], values: np.ndarray) -> None:
        part = np.empty(len(digests), [("digest", "U16"), ("value", values.dtype, values.shape[1:])])
        part["digest"], part["value"] = digests, values
        with atomic(self.folder / f"{fingerprint(digests)}.npy") as draft, draft.open("wb") as file:
            np.save(file, part)

    def _index(self) -> tuple[list[Path], pd.DataFrame]:
        parts = sorted(filter(_is_whole, self.folder.glob("*.npy")))
        places = {
            digest: (part, row)
            for part, path in enumerate(parts)
            for row, digest in enumerate(_mapped(path)["digest"].tolist())
        }
        return parts, pd.DataFrame(list(places.values()), pd.Index(list(places), dtype=str))


@dataclass(frozen=True)
class TunedFeatures(Features):
    """Those of a network that has just been trained. They are kept only so that a stopped pass can go on."""

    network: Network
    kept_in: Path

    @property
    def folder(self) -> Path:
        return self.kept_in

    def _network(self, machine: Machine) -> Network:
        return self.network


def discard_features(folder: Path) -> None:
    _mapped.cache_clear()
    shutil.rmtree(folder, ignore_errors=True)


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
