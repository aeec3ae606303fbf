"""The points of the learning curve: the mean loss, and now and then the validation scores."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from snakeclef.errors import RunError
from snakeclef.runtime.job import FoldJob
from snakeclef.scoring.metrics import Tally
from snakeclef.stopping import Stop
from snakeclef.views.pooling import PooledLogits
from snakeclef.vision.inference.forward import chunks, infer
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.network import Network
from snakeclef.vision.training.feature_cache import view_inputs

# Validation here is for the curve alone, so it is kept to a small share of the run.
VALIDATIONS, VALIDATION_SHARE, VALIDATION_PHOTOS = 4, 0.01, (200, 2000)


def mean_loss(losses: list[Tensor], job: FoldJob, machine: Machine) -> dict[str, float]:
    by_step = np.array(machine.world.sum(torch.stack(losses).tolist())) / machine.world.size
    finite = by_step[np.isfinite(by_step)]
    if not len(finite) and len(by_step) >= min(5, math.ceil(len(job.train) / job.config.training.batch)):
        cause = "fp16 overflows: try hardware.precision=fp32, or " if machine.precision == "fp16" else ""
        raise RunError(
            f"{job.name}: the loss was NaN for {len(by_step)} steps in a row. Most likely {cause}the learning rate "
            "is too high: lower base_lr, or set clip_gradient = 1."
        )
    return {"skipped_steps": len(by_step) - len(finite)} | ({"loss": float(finite.mean())} if len(finite) else {})


def validation_scores(network: Network, job: FoldJob, epochs_done: int, machine: Machine) -> dict[str, float]:
    epochs = job.config.training.epochs
    if job.validation.empty or (epochs_done < epochs and epochs_done % math.ceil(epochs / VALIDATIONS)):
        return {}
    count = int(np.clip(VALIDATION_SHARE * len(job.train) * epochs, *VALIDATION_PHOTOS))
    sample = job.validation.sample(min(count, len(job.validation)), random_state=0)
    machine = replace(machine, stop=Stop())
    labels, dataset = job.labels(sample), view_inputs(job, sample, [job.config.training_view], machine)
    counts = np.zeros((len(Tally._fields), len(job.classes)))
    for chunk, logits in infer(network.eval().predict, dataset, chunks(len(sample)), machine, label=""):
        pooled = PooledLogits.of(job.config.model, logits.reshape(len(chunk), 1, -1, len(job.classes)))
        counts += np.array(Tally.of(labels[chunk], pooled.logits().argmax(1), classes=len(job.classes)))
    network.train()
    tally = Tally(*np.reshape(machine.world.sum(counts.ravel().tolist()), counts.shape))
    return {"held_out_accuracy": tally.accuracy(), "held_out_macro_f1": tally.macro_f1()}
