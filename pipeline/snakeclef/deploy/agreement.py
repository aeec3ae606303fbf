"""Validation predictions by a set of graphs, to see how often two sets agree."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.deploy.predictor import ExportedNetwork
from snakeclef.runtime.job import FoldJob
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.observations import PARTS, Observations, Source
from snakeclef.scoring.tuning import draw_sample
from snakeclef.stages.ensemble import EnsembleStage
from snakeclef.stopping import Stop
from snakeclef.tables.scores import read_small_table
from snakeclef.views.pooling import PooledLogits
from snakeclef.vision.models.weights import load_weights

LEAST_OBSERVATIONS, MOST_OBSERVATIONS = 100, 500


def validation_sample(stage: EnsembleStage) -> Observations | None:
    """Observations on which every member is validated, if there are enough."""
    sample = draw_sample(stage.observations(read_small_table(stage.counts.files[0])))
    if not sample or len(sample.table) < LEAST_OBSERVATIONS or len(sample.sources) < len(stage.members):
        return None
    chosen = np.random.default_rng(0).permutation(len(sample.table))[:MOST_OBSERVATIONS]
    return replace(sample, photos=sample.photos[np.isin(sample.of_photo, chosen)].reset_index(drop=True))


def predictions(
    stage: EnsembleStage, sample: Observations, description: dict[str, Any], networks: list[ExportedNetwork]
) -> np.ndarray:
    """[2, observations]: the ensemble's, from the photos alone and with its priors."""
    decisions = [PostProcessing.from_json(description["calibrations"][-1]["decisions"])] * (PARTS + 1)
    sources = [source for entry in networks for source in _sources(entry, stage.jobs, sample.photos)]
    alone, *_, with_priors = combine(replace(sample, sources=sources), decisions, Rule("accuracy")).steps.values()
    return np.stack([alone, with_priors])


def _sources(entry: ExportedNetwork, jobs: list[FoldJob], photos: pd.DataFrame) -> Iterator[Source]:
    """Out of fold, since a model is surer of its training photos, and would agree more. From the first view alone."""
    pairs = zip(entry.members, entry.folders, strict=True)
    models = [_models(folder, [job for job in jobs if job.member == member]) for member, folder in pairs]
    folds = {job.fold for theirs in models for job in theirs}
    if (photos := photos if None in folds else photos[photos["fold"].isin(folds)]).empty:
        return
    data, model, classes = jobs[0].data, entry.config.model, len(entry.classes)
    attention = entry.locator.locate(data, photos, Stop()) if entry.locator else None
    parts = entry.runtime.run(data, photos, entry.config.tta.view_names[:1], attention, Stop(), f"trying {entry.name}")
    outputs = np.concatenate([part for _, part, _, _ in parts])
    del entry.runtime
    for number, theirs in enumerate(models):
        for job in theirs:
            rows = np.flatnonzero((photos["fold"] == job.fold) | (job.fold is None))
            logits, features = np.split(outputs[rows, :, number], [len(model.head_names) * classes], axis=2)
            if job.config.is_linear_probe:  # The graph has the mean of the folds' heads.
                head = load_weights(job.weights.files[0], entry.classes)
                logits = features @ head["weight"].numpy().T + head["bias"].numpy()
            pooled = PooledLogits.of(model, logits.reshape(len(rows), 1, len(model.head_names), classes))
            yield Source.in_memory(job.member, photos["file_path"].iloc[rows], pooled.logits())


def _models(folder: Path, jobs: list[FoldJob]) -> list[FoldJob]:
    """Of a member's jobs, those that the network in this folder stands for."""
    if jobs[0].config.is_linear_probe:
        return [job for job in jobs if job.fold is not None]
    if jobs[0].config.final_fit:  # It has trained on every photo.
        return [job for job in jobs if job.fold is None]
    return [job for job in jobs if len(jobs) == 1 or folder.name == f"fold{job.fold}"]
