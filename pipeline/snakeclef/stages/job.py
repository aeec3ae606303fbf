"""One member on one fold, and where its weights and logits live."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.errors import InputError
from snakeclef.members import Model
from snakeclef.tables.dataset import table_digest
from snakeclef.workspace import Workspace

if TYPE_CHECKING:
    from snakeclef.vision.task import Task

SAMPLES, SAMPLE_BYTES = 256, 2**16


@dataclass(frozen=True)
class Job:
    member: str
    model: Model
    fold: int | None  # None trains on everything
    classes: pd.Index
    labelled: pd.DataFrame
    test: pd.DataFrame
    data: Path
    workspace: Workspace
    start: "Job | None" = None  # whose weights this one starts from

    @property
    def origin(self) -> "Job":
        return self.start.origin if self.start else self

    @property
    def name(self) -> str:
        return f"{self.member} ({'all data' if self.fold is None else f'fold {self.fold}'})"

    @cached_property
    def train(self) -> pd.DataFrame:
        return self.labelled[self.labelled["fold"] != self.fold]

    @cached_property
    def held_out(self) -> pd.DataFrame:
        return self.labelled[self.labelled["fold"] == self.fold]

    @cached_property
    def to_predict(self) -> pd.DataFrame:
        return pd.concat([self.held_out, self.test]).drop_duplicates("file_path")

    @cached_property
    def start_digest(self) -> str:
        """A local checkpoint is known by evenly spaced samples, as a whole one takes seconds to hash."""
        if not self.model.weights:
            return self.start.weights.key if self.start else ""
        if not self.model.weights.is_file():
            raise InputError(f"members.{self.member}.weights names {self.model.weights}, which is not a file.")
        size = self.model.weights.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.model.weights.open("rb") as file:
            for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(start)
                digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()

    @cached_property
    def weights(self) -> Artifact:
        """The key is in the folder's name, so that other settings or photos never overwrite these weights."""
        rows = table_digest(self.train[["digest", "class_id"]])
        key = fingerprint(self.model.training_settings(), self.start_digest, self.classes.tolist(), rows)
        folder = (
            self.workspace.models / f"{self.member}-{'all' if self.fold is None else f'fold{self.fold}'}-{key[:10]}"
        )
        return weights_artifact(folder, key)

    @property
    def folder(self) -> Path:
        return self.weights.manifest_path.parent

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.pt"

    @property
    def too_large(self) -> Path:
        """An empty file for each batching that ran out of memory, named for it and for the hardware."""
        return self.folder / "out-of-memory"

    @cached_property
    def _photos_and_views(self) -> str:
        photos = table_digest(self.to_predict[["file_path", "digest"]])
        return fingerprint(photos, self.model.view_names, self.model.crop_fraction, self.model.merge_tokens)

    @property
    def scores(self) -> Artifact:
        key = fingerprint(self.weights.digest(), self._photos_and_views)
        folder = self.folder / f"scores-{key[:10]}"
        # Another choice of PIM's heads is pooled from the same views.
        name = "logits" if self.model.pim.predict == "all" else f"logits-{self.model.pim.predict}"
        files = folder / f"{name}.parquet", folder / "guesses.parquet"
        return Artifact(folder / f"{name}.manifest.json", key, files, costly=True)

    def is_trained(self) -> bool:
        return self.weights.is_usable() and not self.checkpoint.exists()

    @cached_property
    def task(self) -> "Task":
        from snakeclef.vision.task import Task

        return Task(
            self.member,
            self.name,
            self.model,
            self.classes,
            self.data,
            self.workspace.cache,
            self.start_digest,
            self.start.weights.files[0] if self.start else None,
            self.train,
            self.held_out,
        )


def weights_artifact(folder: Path, key: str = "") -> Artifact:
    return Artifact(folder / "weights.manifest.json", key, (folder / "weights.safetensors",), costly=True)
