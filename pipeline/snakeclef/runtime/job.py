"""One member on one fold: its photos, its training steps, and the key of each thing that it stores."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import Artifact, cached_digest, fingerprint
from snakeclef.config.keys import step_settings
from snakeclef.config.member import MemberConfig, TrainingStep
from snakeclef.errors import InputError
from snakeclef.runtime import migration
from snakeclef.runtime.teacher import Teacher
from snakeclef.tables.dataset import table_digest
from snakeclef.tables.folds import ALWAYS_TRAINS, is_scored
from snakeclef.workspace import Workspace

LOCAL_FOLDER = "local-dir:"  # timm's prefix for a backbone on disk
BACKBONE_ENDINGS = (".json", ".safetensors", ".bin", ".pth", ".tar")
METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class FoldJob:
    member: str
    config: MemberConfig
    fold: int | None  # None trains on everything
    classes: pd.Index
    labelled: pd.DataFrame
    test: pd.DataFrame
    data: Path
    workspace: Workspace
    start: "FoldJob | None" = None  # whose weights this one starts from
    teacher: Teacher | None = None  # whose predictions it trains on

    @property
    def origin(self) -> "FoldJob":
        return self.start.origin if self.start else self

    @property
    def name(self) -> str:
        fold = "all data" if self.fold is None else f"fold {self.fold}"
        return f"{self.member} ({fold}, {self.teacher.lesson})" if self.teacher else f"{self.member} ({fold})"

    @cached_property
    def trainable(self) -> pd.DataFrame:
        """The photos that any fold of the member trains on."""
        return (
            pd.concat([self.labelled, self.teacher.unlabelled.assign(fold=ALWAYS_TRAINS)])
            if self.teacher
            else self.labelled
        )

    @cached_property
    def train(self) -> pd.DataFrame:
        return self.trainable[self.trainable["fold"] != self.fold]

    @cached_property
    def validation(self) -> pd.DataFrame:
        return self.labelled[(self.labelled["fold"] == self.fold) & is_scored(self.labelled)]

    @cached_property
    def to_predict(self) -> pd.DataFrame:
        return pd.concat([self.labelled[self.labelled["fold"] == self.fold], self.test]).drop_duplicates("file_path")

    def labels(self, photos: pd.DataFrame) -> np.ndarray:
        return self.classes.get_indexer(pd.Index(photos["class_id"]))

    @cached_property
    def targets(self) -> np.ndarray:
        """For each photo of `train`: its class number, or a student's soft target."""
        labels = self.labels(self.labelled[self.labelled["fold"] != self.fold])
        return self.teacher.targets(labels, self.classes) if self.teacher else labels

    @cached_property
    def class_sizes(self) -> np.ndarray:
        if not self.teacher:
            return np.bincount(self.targets, minlength=len(self.classes))
        numbers, shares = self.targets[:, 0].ravel().astype(int), self.targets[:, 1].ravel()
        return np.bincount(numbers, shares, len(self.classes)).astype(np.float32)

    @cached_property
    def start_files(self) -> list[Path]:
        """The user's own files that the backbone is loaded from."""
        files = _local_files(self.config.model.backbone)
        if checkpoint := self.config.start.weights:
            if not checkpoint.is_file():
                raise InputError(f"members.{self.member}.weights names {checkpoint}, which is not a file.")
            files.append(checkpoint)
        return files

    @cached_property
    def start_digest(self) -> str:
        return self.start.weights.key if self.start else self._digest(self.start_files)

    @cached_property
    def locator_key(self) -> str:
        tta = self.config.tta
        return fingerprint(tta.locator, tta.locator_size, self._digest(_local_files(tta.locator)))

    def _digest(self, files: list[Path]) -> str:
        memos = self.workspace.cache / "digests"
        return "".join(cached_digest(path, memos / fingerprint(path.resolve())) for path in files)

    @cached_property
    def outputs(self) -> dict[TrainingStep, Artifact]:
        """What each training step stores. The key is in the folder's name, so other settings never overwrite it."""
        steps, outputs = self.config.training_steps, dict[TrainingStep, Artifact]()
        if self.config.is_linear_probe:
            return {"fit head": self._model("fit head", self.start_digest)}
        outputs["fine-tune"] = tuned = self._model("fine-tune", self.start_digest)
        if "fit head" in steps:
            outputs = {"fit head": weights_artifact(tuned.folder, tuned.key, "first-head"), **outputs}
        if "retrain classifier" in steps:
            outputs["retrain classifier"] = self._model("retrain classifier", tuned.key)
        return outputs

    def _model(self, step: TrainingStep, made_from: str) -> Artifact:
        def artifact(*parts: object) -> Artifact:
            key, fold = fingerprint(*parts, *self._training_data), "all" if self.fold is None else f"fold{self.fold}"
            return weights_artifact(self.workspace.models / f"{self.member}-{fold}-{key[:10]}", key)

        made_from += self.locator_key if self.config.trains_with_locator else ""
        ours = artifact(step, step_settings(self.config, step), made_from)
        if not ours.folder.exists():
            start = self.start_digest if self.start else migration.sampled_digest(self.config.start.weights)
            for settings in migration.released_settings(self.config, step):
                if migration.started_from((released := artifact(settings, start)).folder, self.start_digest):
                    return released
        return ours

    @cached_property
    def _training_data(self) -> tuple[list[str], str]:
        photos = table_digest(self.train[["digest", "class_id"]])
        return self.classes.tolist(), photos + (self.teacher.key if self.teacher else "")

    @property
    def weights(self) -> Artifact:
        """The finished model's."""
        return self.outputs[self.config.training_steps[-1]]

    def retrained_classifiers(self) -> list[Artifact]:
        """The stored models that were made from this job's fine-tuned weights, with any `head_penalty`."""
        models = map(weights_artifact, self.workspace.models.glob(f"{self.work_folder.name.rpartition('-')[0]}-*"))
        return [model for model in models if model.manifest().get("made_from") == self.work_folder.name]

    def pending_steps(self) -> list[TrainingStep]:
        """Those after the last one that is done. Caching features is quick where they are there."""
        pending: list[TrainingStep] = []
        for step in reversed(self.config.training_steps):
            is_done = step in self.outputs and self.outputs[step].is_usable()
            if step != "retrain classifier" and self.checkpoint.exists():  # Fine-tuning is under way.
                is_done = step == "fit head"
            if is_done:
                break
            pending.insert(0, step)
        return pending

    @property
    def work_folder(self) -> Path:
        """It holds the state of unfinished fine-tuning."""
        return self.outputs.get("fine-tune", self.weights).folder

    @property
    def checkpoint(self) -> Path:
        released = self.weights.folder / "checkpoint.pt"  # 0.1.0 had one folder for all the steps.
        is_superseded = weights_artifact(self.work_folder).files[0].exists()
        return released if released.exists() and not is_superseded else self.work_folder / released.name

    @property
    def out_of_memory_marks(self) -> Path:
        """An empty file for each batching that ran out of memory, named for it and for the hardware."""
        return self.work_folder / "out-of-memory"

    def metrics(self) -> list[dict[str, float]]:
        """The learning curve, as far as its file is whole."""
        lines, folder = [], self.work_folder if self.pending_steps() else self.weights.folder
        with suppress(FileNotFoundError, ValueError):
            for line in (folder / METRICS).read_bytes().splitlines():
                lines.append(json.loads(line))
        return lines

    @property
    def views_key(self) -> tuple[object, ...]:
        tta = self.config.tta
        located = (self.locator_key, tta.patches) if tta.needs_locator(tta.view_names) else ()
        return tta.view_names, tta.crop_fraction, tta.merge_tokens, *located

    @cached_property
    def _photos_and_views(self) -> str:
        return fingerprint(table_digest(self.to_predict[["file_path", "digest"]]), *self.views_key)

    @property
    def predicts_test(self) -> bool:
        return not self.config.final_fit or self.fold is None

    @property
    def scores(self) -> Artifact:
        key = fingerprint(self.weights.digest(), self._photos_and_views)
        folder, heads = self.weights.folder / f"scores-{key[:10]}", self.config.model.pim.predict
        # Another choice of PIM's heads is pooled from the same views.
        name = "logits" if heads == "all" else f"logits-{heads}"
        files = folder / f"{name}.parquet", folder / "guesses.parquet"
        return Artifact(folder / f"{name}.manifest.json", key, files, costly=True)

    def result_of(self, stage: str) -> Artifact:
        return self.weights if stage == "train" else self.scores

    def is_trained(self) -> bool:
        """The post-processing reads a student's targets too, for its class sizes."""
        return not self.pending_steps() and (not self.teacher or self.teacher.output.is_usable())

    def is_predicted(self) -> bool:
        return self.is_trained() and self.scores.is_usable()


def _local_files(backbone: str) -> list[Path]:
    files = Path(backbone.removeprefix(LOCAL_FOLDER)).glob("*") if backbone.startswith(LOCAL_FOLDER) else ()
    return sorted(path for path in files if path.suffix in BACKBONE_ENDINGS)


def weights_artifact(folder: Path, key: str = "", name: str = "weights") -> Artifact:
    return Artifact(folder / f"{name}.manifest.json", key, (folder / f"{name}.safetensors",), costly=True)
