"""The models whose predictions a student trains on, and the soft targets that are stored from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.tables.dataset import table_digest
from snakeclef.tables.scores import read_small_table

if TYPE_CHECKING:
    from snakeclef.runtime.job import FoldJob

CLASSES_KEPT = 10  # of each photo's target
TEACHER_SHARE = 0.5  # of a labelled photo's target, in distillation


@dataclass(frozen=True)
class Teacher:
    """An ensemble that has seen no label of `fold`."""

    lesson: str  # such as "round 1"
    fold: int | None
    models: "list[FoldJob]"  # each with `photos` as its test
    labelled: pd.DataFrame  # the student's training photos in distillation, and otherwise none
    unlabelled: pd.DataFrame
    priors_key: str

    @cached_property
    def photos(self) -> pd.DataFrame:
        return pd.concat([self.labelled, self.unlabelled])

    @cached_property
    def key(self) -> str:
        """Of the inputs, so that the students' folders are known before any teacher is trained."""
        models = [
            (job.weights.key, job.views_key, job.config.model.predicting_head, job.config.weight) for job in self.models
        ]
        return fingerprint(models, len(self.labelled), table_digest(self.photos[["digest"]]), self.priors_key)

    @property
    def output(self) -> Artifact:
        fold = "all" if self.fold is None else f"fold{self.fold}"
        folder = self.models[0].workspace.models / f"pseudo-labels-{fold}-{self.key[:10]}"
        key = fingerprint(self.key, [job.scores.digest() for job in self.models])
        return Artifact(folder / "targets.manifest.json", key, (folder / "targets.parquet",), costly=True)

    def targets(self, labels: np.ndarray, classes: pd.Index) -> np.ndarray:
        """[photos, 2, classes kept + 1]: class numbers and their shares, for the labelled photos and then the others.

        The shares of an unlabelled photo add up to its weight in the loss.
        """
        stored, kept = read_small_table(self.output.files[0]), min(CLASSES_KEPT, len(classes))
        targets = np.zeros((len(labels) + len(self.unlabelled), 2, kept + 1), np.float32)
        taught = targets[len(targets) - len(self.photos) :]
        taught[:, 0, 1:] = classes.get_indexer(pd.Index(stored["class_id"])).reshape(-1, kept)
        taught[:, 1, 1:] = stored["share"].to_numpy().reshape(-1, kept)
        targets[: len(labels), 1] *= TEACHER_SHARE
        targets[: len(labels), 0, 0], targets[: len(labels), 1, 0] = labels, 1 - targets[: len(labels), 1].sum(1)
        return targets


def teachers_of(jobs: "list[FoldJob]") -> list[Teacher]:
    return list({job.teacher.key: job.teacher for job in jobs if job.teacher}.values())
