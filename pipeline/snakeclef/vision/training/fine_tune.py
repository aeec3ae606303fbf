"""Fine-tuning: the training loop, with its checkpoints. `Trainer.step` is the gradient step."""

import json
import math
import shutil
import time

import torch
from torch import Tensor

from snakeclef.artifacts import fingerprint
from snakeclef.console import progress as progress_bar
from snakeclef.console import say
from snakeclef.errors import OutOfGpuMemory, RunError, Stopped
from snakeclef.runtime.job import METRICS, FoldJob
from snakeclef.vision.data.batching import Batching, steps
from snakeclef.vision.data.photos import ShrunkPhotos
from snakeclef.vision.loader import loading
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_network, load_from_member, set_head, trained_part
from snakeclef.vision.models.network import Network
from snakeclef.vision.models.weights import load_weights
from snakeclef.vision.training.checkpoint import CheckpointWriter, Progress, load_checkpoint
from snakeclef.vision.training.dry_run import DryRun
from snakeclef.vision.training.events import event_log
from snakeclef.vision.training.feature_cache import training_inputs
from snakeclef.vision.training.learning_curve import mean_loss, validation_scores
from snakeclef.vision.training.optimiser import layer_decay, learning_rate
from snakeclef.vision.training.results import StepResult
from snakeclef.vision.training.trainer import Trainer
from snakeclef.workspace import write_text

# The host reads the loss, and so waits for the device, once in this many steps.
REPORT_STEPS = 50


def fine_tune(job: FoldJob, dry_run: DryRun, machine: Machine, disk_needed: float) -> StepResult:
    """With the largest micro-batch that has not run out of memory."""
    shrunk = _shrunk_photos(job, machine, disk_needed)
    compiled = machine.compiles(dry_run.training * len(job.train) * job.config.training.epochs)
    marks = {way: job.out_of_memory_marks / fingerprint(machine.world.gpu_bytes, way) for way in dry_run.batchings}
    untried = [way for way, mark in marks.items() if not mark.exists()]
    machine.world.barrier()
    for batching in untried:
        try:
            return training_loop(job, batching, machine, shrunk, compiled)
        except torch.OutOfMemoryError:
            job.out_of_memory_marks.mkdir(parents=True, exist_ok=True)
            marks[batching].touch()
            if machine.world.size > 1:  # The other ranks are waiting inside the step, so all must start again.
                raise OutOfGpuMemory from None
        say(f"{job.name}: out of memory with a micro-batch of {batching.micro_batch}. Going on with a smaller one.")
        machine.free_memory()
    shutil.rmtree(job.out_of_memory_marks, ignore_errors=True)
    raise RunError(f"{job.name} does not fit in the GPU's memory. Free the GPU, or choose a smaller size or backbone.")


def training_loop(
    job: FoldJob, batching: Batching, machine: Machine, shrunk: ShrunkPhotos | None = None, compiled: bool = False
) -> StepResult:
    began, world, photos, epochs = time.monotonic(), machine.world, len(job.train), job.config.training.epochs
    trainer, progress = _start_or_resume(job, batching, machine, compiled)
    inputs = training_inputs(job, trainer.network.mean_colour, shrunk, machine)
    schedule = photos, epochs, job.config.start.seed, batching, world.rank, progress.position
    batch_indices = (batch for step in steps(*schedule) for batch in step.micro_batches)
    losses: list[Tensor] = []
    earlier = progress.seconds
    with (
        machine.tuned(),
        machine.threads_for(trainer.network),
        CheckpointWriter(job.checkpoint, machine.settings.checkpoint_minutes) as checkpoints,
        loading(inputs, batch_indices, machine) as next_batch,
        # After the workers start: its sheet opens the shrunk photos, which a spawned worker would be sent whole.
        event_log(job, inputs, progress.metrics, world.rank) as log,
        progress_bar(job.name, photos * epochs, progress.epoch * photos + progress.offset) as bar,
    ):
        for step in steps(*schedule):
            # The rate of the step's middle: at its start the first step would have none, and it may be the only one.
            middle = step.start.epoch + (step.start.offset + step.photos / 2) / photos
            rate = learning_rate(job.config.training, batching.total, middle / epochs)
            losses.append(trainer.step(step, next_batch, rate))
            progress.epoch, progress.offset = step.end
            progress.seconds = earlier + time.monotonic() - began
            epochs_done = progress.epoch + progress.offset / photos
            trainer.update_average(step.photos / photos / epochs, epochs_done / epochs)
            bar.update(step.photos)

            stopping, saving = world.max(machine.stop.is_due(), not world.rank and checkpoints.is_due())
            if len(losses) == REPORT_STEPS or not progress.offset:
                line = {"epoch": epochs_done, "lr": rate, "seconds": progress.seconds} | mean_loss(losses, job, machine)
                if not progress.offset:
                    line |= validation_scores(trainer.network, job, progress.epoch, machine)
                progress.metrics.append(line)
                log(line)
                losses.clear()
                bar.set_postfix({"epoch": f"{epochs_done:.1f}", "loss": f"{line.get('loss', math.nan):.3f}"}, False)
                if not world.rank:
                    write_text(job.work_folder / METRICS, "".join(json.dumps(line) + "\n" for line in progress.metrics))
            if (stopping or saving) and progress.epoch < epochs:
                if not world.rank:
                    checkpoints.save(progress, trainer.state(), wait=bool(stopping))
                world.barrier()
                if stopping:
                    raise Stopped
    facts = {"source": progress.source, "last": progress.metrics[-1], "total_batch": batching.total}
    return StepResult(trainer.network.state_dict(), facts, earlier)


def _start_or_resume(job: FoldJob, batching: Batching, machine: Machine, compiled: bool) -> tuple[Trainer, Progress]:
    progress, state = load_checkpoint(job.checkpoint) if job.checkpoint.exists() else (Progress(), {})
    network = trained_part(_starting_network(job, machine, state.get("network")), job.config)
    if batching.checkpointing:
        network.backbone.set_grad_checkpointing()
    # A checkpoint of 0.1.0 records no layer decay, and its default did not follow the depth.
    progress.layer_decay = progress.layer_decay or layer_decay(network, job.config.training, by_depth=not state)
    config = job.config.replace(layer_decay=progress.layer_decay)
    trainer = Trainer(network, config, torch.tensor(job.class_sizes), machine, compiled)
    if state:
        trainer.restore(state)
        place = f"in epoch {progress.epoch + 1}, after {progress.offset:,} of its photos"
        say(f"{job.name}: resuming {place if progress.epoch < config.training.epochs else 'after its last epoch'}")
    return trainer, progress


def _starting_network(job: FoldJob, machine: Machine, resumed: dict[str, Tensor] | None) -> Network:
    classes = job.classes.tolist()
    stored = resumed or (load_weights(job.start.weights.files[0], classes) if job.start else {})
    network = create_network(job.config, len(classes), machine.device, not stored, stored)
    if job.start and not resumed:
        load_from_member(network, stored)
    if "fit head" in job.outputs and not resumed:
        head = load_weights(job.outputs["fit head"].files[0], classes)
        if job.config.model.head == "pim":
            network.load_state_dict(network.state_dict() | head)
        else:
            set_head(network, head, job.config.model.size)
    return network


def _shrunk_photos(job: FoldJob, machine: Machine, disk_needed: float) -> ShrunkPhotos | None:
    shrunk = ShrunkPhotos.plan(job.workspace.cache, job.trainable, job.config)
    with machine.world.first_rank_first():
        if shrunk and not machine.world.rank and shrunk.has_room(disk_needed):
            shrunk.write(job.data, machine.stop)
    if shrunk and shrunk.bytes_to_write():
        say("The disk has no room for shrunk photos, so they are read in place.")
        return None
    return shrunk
