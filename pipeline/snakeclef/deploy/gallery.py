"""What an export needs to tell a familiar photo from an unfamiliar one: one network's gallery, and its thresholds."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from snakeclef.runtime.job import FoldJob
from snakeclef.scoring.open_set import Gallery, choose_thresholds
from snakeclef.tables.folds import ALWAYS_TRAINS, is_scored
from snakeclef.vision.machine import Machine
from snakeclef.vision.training.feature_cache import FeatureCache
from snakeclef.workspace import atomic

GALLERY_PHOTOS, PHOTOS_A_CLASS = 20_000, (4, 100)


def write_gallery(
    jobs: list[FoldJob], weights: dict[str, float], machine: Machine, path: Path
) -> dict[str, Any] | None:
    """jobs: each member's first exported one. Return what model.json records; None with too few photos."""
    # Fine-tuning draws every photo towards some training class, so a frozen backbone tells unknown species better.
    extractors = [job for job in jobs if job.config.is_linear_probe] or [max(jobs, key=lambda job: weights[job.member])]
    train, candidates = jobs[0].labelled, []
    each = int(np.clip(GALLERY_PHOTOS // len(jobs[0].classes), *PHOTOS_A_CLASS))
    photos = train.drop_duplicates("digest").sample(frac=1, random_state=0).groupby("class_id").head(each)
    labels, is_validation = jobs[0].labels(photos), photos.index.isin(train.index[is_scored(train)])
    for job in extractors:
        fine_tuned, view = not job.config.is_linear_probe, job.config.tta.view_names[0]
        cache = FeatureCache(job, job.config, view, trained=job.weights if fine_tuned else None)
        cache.fill(photos, machine)
        features, folds = cache.rows(photos).stacked(), photos["fold"].where(is_validation, ALWAYS_TRAINS)
        if fine_tuned and job.fold is not None:  # Only its validation photos look as new ones will.
            folds = folds.where(folds == job.fold, ALWAYS_TRAINS)
        if thresholds := choose_thresholds(features, labels, folds.to_numpy(), fine_tuned):
            candidates.append((job.member, thresholds, features))
    if not candidates:
        return None
    name, thresholds, features = max(candidates, key=lambda candidate: candidate[1].separation)
    gallery = Gallery.fit(features, labels)
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, **asdict(replace(gallery, photos=gallery.photos.astype(np.float16))))
    return {"member": name, "photos": len(photos), "thresholds": asdict(thresholds)}
