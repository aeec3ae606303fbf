"""What a training step gives, and how it is stored."""

import shutil
from dataclasses import dataclass, field
from typing import Any

from snakeclef.config.member import TrainingStep
from snakeclef.console import duration, say
from snakeclef.runtime.job import METRICS, FoldJob
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.backbones import licence
from snakeclef.vision.models.weights import Weights, save_weights


@dataclass(frozen=True)
class StepResult:
    weights: Weights
    facts: dict[str, Any] = field(default_factory=dict)  # for the manifest
    earlier_seconds: float = 0  # of a run that this one resumed


def store(result: StepResult | None, job: FoldJob, step: TrainingStep, seconds: float, machine: Machine) -> None:
    """The first rank writes, and the others wait for it."""
    if result and not machine.world.rank:
        output, checkpoint, names = job.outputs[step], job.checkpoint, job.labelled.groupby("class_id")["name"].first()
        with output.making() as manifest:
            save_weights(output.files[0], result.weights, job.classes.tolist())
            if step == "retrain classifier" and (job.work_folder / METRICS).exists():
                shutil.copy(job.work_folder / METRICS, output.folder)
            manifest |= {
                "seconds": seconds + result.earlier_seconds,
                "hardware": machine.describe(),
                "settings": job.config.model_dump(mode="json"),
                "photos": len(job.train),
                "licence": licence(job.origin.config),
                "class_names": {class_id: names.get(class_id) or class_id for class_id in job.classes},
            } | result.facts
            manifest |= machine.feature_time.take()
        if step == "fine-tune":
            checkpoint.unlink(missing_ok=True)
            shutil.rmtree(job.out_of_memory_marks, ignore_errors=True)
        say(_describe(job, step, manifest))
    machine.world.barrier()


def _describe(job: FoldJob, step: TrainingStep, manifest: dict[str, Any]) -> str:
    what = "Retrained the classifier of" if step == "retrain classifier" else "Trained"
    if step == "fit head" and not job.config.is_linear_probe:
        what = "Fitted the first head of"
    last, labels = manifest.get("last", {}), {"loss": "loss", "held_out_accuracy": "validation accuracy"}
    scores = "".join(f", {label} {last[key]:.3f}" for key, label in labels.items() if key in last)
    return f"{what} {job.name} in {duration(manifest['seconds'])}{scores}"
