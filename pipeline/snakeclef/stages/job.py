"""One member on one fold, and where its weights and logits live."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from snakeclef.artifacts import Artifact, cached_digest, fingerprint
from snakeclef.errors import InputError
from snakeclef.members import Model
from snakeclef.stages import migration
from snakeclef.tables.dataset import table_digest
from snakeclef.tables.folds import is_scored
from snakeclef.workspace import Workspace

if TYPE_CHECKING:
    from snakeclef.vision.task import Task

LOCAL_FOLDER = "local-dir:"  # timm's prefix for a backbone on disk
BACKBONE_ENDINGS = (".json", ".safetensors", ".bin", ".pth", ".tar")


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
    def scored(self) -> pd.DataFrame:
        return self.labelled[(self.labelled["fold"] == self.fold) & is_scored(self.labelled)]

    @cached_property
    def to_predict(self) -> pd.DataFrame:
        return pd.concat([self.held_out, self.test]).drop_duplicates("file_path")

    @cached_property
    def start_files(self) -> list[Path]:
        """The user's own files that the backbone is loaded from."""
        files = []
        if self.model.backbone.startswith(LOCAL_FOLDER):
            folder = Path(self.model.backbone.removeprefix(LOCAL_FOLDER))
            files += sorted(path for path in folder.glob("*") if path.suffix in BACKBONE_ENDINGS)
        if self.model.weights:
            if not self.model.weights.is_file():
                raise InputError(f"members.{self.member}.weights names {self.model.weights}, which is not a file.")
            files.append(self.model.weights)
        return files

    @cached_property
    def start_digest(self) -> str:
        if self.start:
            return self.start.weights.key
        memos = self.workspace.cache / "digests"
        return "".join(cached_digest(path, memos / fingerprint(path.resolve())) for path in self.start_files)

    @cached_property
    def weights(self) -> Artifact:
        """The key is in the folder's name, so that other settings or photos never overwrite these weights."""
        rows = table_digest(self.train[["digest", "class_id"]])
        name = f"{self.member}-{'all' if self.fold is None else f'fold{self.fold}'}"

        def artifact(start_digest: str) -> Artifact:
            key = fingerprint(self.model.training_settings(), start_digest, self.classes.tolist(), rows)
            return weights_artifact(self.workspace.models / f"{name}-{key[:10]}", key)

        weights = artifact(self.start_digest)
        if self.start_files and not self.start and not weights.manifest_path.parent.exists():
            released = artifact(migration.sampled_digest(self.model.weights))
            if migration.started_from(released.manifest_path.parent, self.start_digest):
                return released
        return weights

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

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    def metrics(self) -> list[dict[str, float]]:
        """The learning curve, as far as its file is whole."""
        lines = []
        with suppress(FileNotFoundError, ValueError):
            for line in self.metrics_file.read_bytes().splitlines():
                lines.append(json.loads(line))
        return lines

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
            self.scored,
        )


def weights_artifact(folder: Path, key: str = "") -> Artifact:
    return Artifact(folder / "weights.manifest.json", key, (folder / "weights.safetensors",), costly=True)
