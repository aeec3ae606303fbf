"""Test-time augmentation: the logits of each view and head."""

from collections.abc import Iterator

import numpy as np

from snakeclef.runtime.job import FoldJob
from snakeclef.views.pooling import finite_half
from snakeclef.vision.inference.forward import Chunk, infer
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import restore
from snakeclef.vision.models.weights import load_weights
from snakeclef.vision.training.feature_cache import FeatureCache, view_inputs


def view_logits(job: FoldJob, work: list[range], machine: Machine) -> Iterator[tuple[Chunk, np.ndarray]]:
    """This rank's chunks of `job.to_predict`, each with float16 [photos, views, heads, classes]."""
    if not work:
        return
    views, classes = job.config.tta.view_names, len(job.classes)
    for view in views if job.config.steps.frozen else ():
        FeatureCache.of(job, view).fill(job.to_predict, machine)
    dataset = view_inputs(job, job.to_predict, views, machine)
    network = restore(job.config, load_weights(job.weights.files[0], job.classes.tolist()), classes, machine.device)
    for chunk, logits in infer(network, dataset, work, machine, job.name):
        yield chunk, finite_half(logits, job.name).reshape(len(chunk), len(views), -1, classes)
