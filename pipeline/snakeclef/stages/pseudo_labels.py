"""Between two rounds of training: a teacher's predictions become its students' soft targets."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from snakeclef.artifacts import fingerprint
from snakeclef.config.recipe import PriorsConfig
from snakeclef.runtime.teacher import CLASSES_KEPT, Teacher
from snakeclef.scoring.balancing import balanced
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.label_shift import Candidates
from snakeclef.scoring.observations import PARTS, TEST, Observations
from snakeclef.scoring.priors import Prior, count_observations
from snakeclef.scoring.sources import open_stored
from snakeclef.tables.dataset import table_digest
from snakeclef.tables.scores import write_table

# Fixed, and not tuned on validation photos: a fold's students must learn nothing from its labels.
SHARPENING = 2


@dataclass(frozen=True)
class TeacherPriors:
    """The priors behind the pseudo-labels. Each teacher's are counted without its fold."""

    train: pd.DataFrame
    unlabelled: pd.DataFrame
    fields: list[str]
    ranges: pd.DataFrame
    settings: PriorsConfig

    def key(self, fold: int | None) -> str:
        if self.unlabelled.empty:  # Labelled photos get no prior but the class sizes.
            return table_digest(replace(self, fields=[])._counts(fold))
        tables = self._counts(fold), self.unlabelled[list(dict.fromkeys(["observation_id", *self.fields]))]
        return fingerprint(list(map(table_digest, tables)), self.settings.kind, self.settings.iso_mapping)

    def fit(self, fold: int | None, classes: pd.Index) -> Prior:
        return Prior.fit(self._counts(fold), classes, self.fields, self.settings)

    def _counts(self, fold: int | None) -> pd.DataFrame:
        return count_observations(self.train[self.train["fold"] != fold], self.fields, self.ranges)


def write_targets(teacher: Teacher, priors: TeacherPriors) -> None:
    classes, parts = teacher.models[0].classes, []
    with teacher.output.making():
        prior = priors.fit(teacher.fold, classes)
        if len(teacher.labelled):  # Each photo on its own, as the student will see it.
            photos = teacher.labelled.assign(observation_id=np.arange(len(teacher.labelled)))
            probabilities, _ = _predict(teacher, photos, replace(prior, fields={}), sharpening=1, mix_power=1)
            parts.append(_likeliest(Candidates.of(probabilities, np.arange(len(photos)))))
        if len(teacher.unlabelled):  # With the priors, and an observation's other photos.
            probabilities, of_photo = _predict(teacher, teacher.unlabelled, prior, SHARPENING, mix_power=0)
            numbers, shares = _likeliest(balanced(probabilities, prior.log_sizes))
            # A doubtful photo counts for less.
            parts.append((numbers[of_photo], (shares * shares[:, :1])[of_photo]))
        numbers, shares = map(np.concatenate, zip(*parts, strict=True))
        paths = teacher.photos["file_path"].repeat(numbers.shape[1]).reset_index(drop=True)
        table = pd.DataFrame({"file_path": paths, "class_id": classes[numbers.ravel()], "share": shares.ravel()})
        write_table(teacher.output.files[0], table)


def _predict(
    teacher: Teacher, photos: pd.DataFrame, prior: Prior, sharpening: float, mix_power: float
) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities under a class mix of size^mix_power, [observations, classes], and each photo's row in them."""
    jobs = teacher.models
    members, sizes = {job.member: job.config for job in jobs}, {job.member: job.class_sizes for job in jobs}
    untuned = PostProcessing.untuned(members, list(prior.fields), PriorsConfig(), sizes)
    power = sharpening * (untuned.frequency_power - 1) + mix_power
    settings = replace(untuned, inverse_temperature=sharpening, frequency_power=power)
    sources = [open_stored(job.member, job.scores.files[0], job.classes) for job in jobs]
    observations = Observations(photos.assign(fold=TEST, label=-1).reset_index(drop=True), sources, {TEST: prior})
    return combine(observations, [settings] * (PARTS + 1), Rule("accuracy")).probabilities, observations.of_photo


def _likeliest(candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Class numbers, and shares that add up to 1: [rows, classes kept], the likeliest first."""
    order = np.argsort(-candidates.probabilities, axis=1, kind="stable")[:, :CLASSES_KEPT]
    shares = np.take_along_axis(candidates.probabilities, order, 1)
    return np.take_along_axis(candidates.classes, order, 1), (shares / shares.sum(1, keepdims=True)).astype(np.float32)
