"""What an export needs to tell a familiar photo from an unfamiliar one: one network's gallery, and its thresholds."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import fingerprint, source_digest
from snakeclef.scoring.open_set import Gallery, choose_thresholds
from snakeclef.stages.job import Job
from snakeclef.stages.ranks import machine_for
from snakeclef.stages.run import Run
from snakeclef.tables.folds import ALWAYS_TRAINS
from snakeclef.vision.exporting import load_network
from snakeclef.vision.features import Features, TunedFeatures
from snakeclef.workspace import atomic

GALLERY_PHOTOS, PHOTOS_A_CLASS = 20_000, (4, 100)


def write_gallery(run: Run, networks: dict[str, tuple[Job, Path]], path: Path) -> dict[str, Any] | None:
    """`networks`: each member's first exported one. Return what model.json records; None with too few photos."""
    # Fine-tuning draws every photo towards some training class, so a frozen backbone is the better judge.
    judges = [name for name, (job, _) in networks.items() if job.model.fits_head_only]
    weights = run.ensemble.manifest()["decisions"]["weights"]
    photos, candidates = _sample(run), []
    labels = run.dataset.classes.get_indexer(pd.Index(photos["class_id"]))
    for name in judges or [max(networks, key=weights.__getitem__)]:
        job, folder = networks[name]
        features, fine_tuned = _features(run, job, folder, photos), not job.model.fits_head_only
        folds = photos["fold"].where(photos.index.isin(run.scored.index), ALWAYS_TRAINS)
        if fine_tuned and job.fold is not None:  # Only the photos that it held out look as new ones will.
            folds = folds.where(folds == job.fold, ALWAYS_TRAINS)
        if thresholds := choose_thresholds(features, labels, folds.to_numpy(), fine_tuned):
            candidates.append((name, thresholds, features))
    if not candidates:
        return None
    name, thresholds, features = max(candidates, key=lambda candidate: candidate[1].separation)
    gallery = Gallery.fit(features, labels)
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez(file, **asdict(replace(gallery, photos=gallery.photos.astype(np.float16))))
    return {"member": name, "photos": len(photos), "thresholds": asdict(thresholds)}


def _sample(run: Run) -> pd.DataFrame:
    each = int(np.clip(GALLERY_PHOTOS // len(run.dataset.classes), *PHOTOS_A_CLASS))
    shuffled = run.train.drop_duplicates("digest").sample(frac=1, random_state=0)
    return shuffled.groupby("class_id").head(each)


def _features(run: Run, job: Job, folder: Path, photos: pd.DataFrame) -> np.ndarray:
    """Of the member's first view, as the exported network in `folder` gives them: [photos, width]."""
    machine, view = machine_for(run), job.model.view_names[0]
    source = Features.of(job.task, view)
    if not job.model.fits_head_only:
        network = load_network(job.model, job.classes.tolist(), folder, machine.device)
        key = fingerprint(job.weights.digest(), view, job.model.model_dump(), source_digest(costly=True))
        source = TunedFeatures(job.task, view, 0, network, run.workspace.cache / f"features-{key}")
    source.fill(photos, machine)
    return source.rows(photos).stacked()
