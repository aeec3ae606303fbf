"""The training loop."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from snakeclef.console import progress as progress_bar
from snakeclef.console import say
from snakeclef.errors import CardIsFull, RunError, Stopped
from snakeclef.vision.batching import Batching, steps
from snakeclef.vision.building import create_network, plain_head, set_head, take_over, trained_part
from snakeclef.vision.checkpoint import Progress, features_beside, load_checkpoint, save_checkpoint
from snakeclef.vision.features import Features, TunedFeatures, discard_features
from snakeclef.vision.frozen import fit_head
from snakeclef.vision.inference import chunks, infer
from snakeclef.vision.learner import Learner
from snakeclef.vision.loading import PhotoFeed, loading
from snakeclef.vision.machine import Machine
from snakeclef.vision.network import Network
from snakeclef.vision.optimiser import layer_decay, learning_rate
from snakeclef.vision.task import Task
from snakeclef.vision.weights import load_weights
from snakeclef.workspace import write_text

# The host reads the loss, and so waits for the device, once in this many steps.
REPORT_STEPS = 50
# A look at held-out photos is for the learning curve alone, so it is kept to a small part of the run.
LOOKS, LOOK_SHARE, LOOK_PHOTOS = 4, 0.01, (200, 2000)


@contextmanager
def _card_may_fill() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise CardIsFull from None


@_card_may_fill()
def train(
    feed: PhotoFeed, batching: Batching, machine: Machine, checkpoint: Path, metrics: Path, compiled: bool = False
) -> tuple[Network, Progress]:
    task = feed.task
    model, world, photos = task.model, machine.world, len(task.train)
    began = time.monotonic()
    network = _starting_network(task, machine, is_resumed=checkpoint.exists())
    network = trained_part(network, model)
    if batching.checkpointing:
        network.backbone.set_grad_checkpointing()
    progress, state = load_checkpoint(checkpoint) if checkpoint.exists() else (Progress(), {})
    # A checkpoint of 0.1.0 records no layer decay, and its default did not follow the depth.
    progress.layer_decay = progress.layer_decay or layer_decay(network, model, by_depth=not state)
    model = model.model_copy(update={"layer_decay": progress.layer_decay})
    learner, features = Learner(network, model, task.class_sizes, machine, compiled), features_beside(checkpoint)
    if state:
        learner.restore(state)
        del state
        place = f"in epoch {progress.epoch + 1}, after {progress.offset:,} of its photos"
        say(f"{task.name}: resuming {place if progress.epoch < model.epochs else 'after its last epoch'}")

    schedule = photos, model.epochs, model.seed, batching, world.rank, progress.position
    tickets = (ticket for step in steps(*schedule) for ticket in step.tickets)
    losses: list[Tensor] = []
    saved = time.monotonic()
    began -= progress.seconds
    with (
        loading(feed.training(network.mean_colour), tickets, machine) as next_batch,
        progress_bar(task.name, photos * model.epochs, progress.epoch * photos + progress.offset) as bar,
    ):
        for step in steps(*schedule):
            # The rate of the step's middle: at its start the first step would have none, and it may be the only one.
            epochs_done = step.start.epoch + (step.start.offset + step.photos / 2) / photos
            rate = learning_rate(model, batching.total, epochs_done / model.epochs)
            losses.append(learner.step(step, next_batch, rate))
            progress.epoch, progress.offset = step.end
            done = (progress.epoch + progress.offset / photos) / model.epochs
            learner.update_average(step.photos / photos / model.epochs, done)
            progress.seconds = time.monotonic() - began
            bar.update(step.photos)

            is_last = progress.epoch == model.epochs
            save_is_due = time.monotonic() - saved > 60 * machine.settings.checkpoint_minutes
            stopping, saving = world.max(machine.stop.is_due(), save_is_due)
            if len(losses) == REPORT_STEPS or not progress.offset:
                line = {"epoch": progress.epoch + progress.offset / photos, "lr": rate, "seconds": progress.seconds}
                line |= _mean_loss(losses, task, machine)
                if not progress.offset and (is_last or progress.epoch % math.ceil(model.epochs / LOOKS) == 0):
                    line |= _look_at_held_out(network, feed, machine)
                progress.metrics.append(line)
                losses.clear()
                bar.set_postfix({"epoch": f"{line['epoch']:.1f}", "loss": f"{line.get('loss', math.nan):.3f}"}, False)
                if not world.rank:
                    write_text(metrics, "".join(json.dumps(line) + "\n" for line in progress.metrics))
            if model.refits_head if is_last else stopping or saving:
                if not world.rank:
                    discard_features(features)  # another run's, which --redo has left
                    save_checkpoint(checkpoint, progress, learner.state())
                world.barrier()
                saved = time.monotonic()
                if stopping:
                    raise Stopped
    if model.refits_head:
        world.take_the_first_ranks(learner.statistics)  # BatchNorm's, which each rank's last batch moved its own way
        del learner
        _refit_head(TunedFeatures(task, "centre", 0, network, features), machine)
        progress.seconds = time.monotonic() - began
    return network, progress


def _refit_head(features: TunedFeatures, machine: Machine) -> None:
    """Only the first rank's weights are stored, so only it fits."""
    size = features.task.model.size
    if head := plain_head(features.network, size):
        features.fill(features.task.train, machine)
        if not machine.world.rank:
            set_head(features.network, fit_head(features, machine.device, head), size)


def _starting_network(task: Task, machine: Machine, is_resumed: bool) -> Network:
    network = create_network(task.model, len(task.classes), machine.device, load=not (is_resumed or task.start))
    if task.start and not is_resumed:
        take_over(network, load_weights(task.start, task.classes.tolist()))
    if task.probe and not is_resumed:
        set_head(network, fit_head(Features.of(task.probe, "centre"), machine.device), task.model.size)
    return network


def _mean_loss(losses: list[Tensor], task: Task, machine: Machine) -> dict[str, float]:
    by_step = np.array(machine.world.sum(torch.stack(losses).tolist())) / machine.world.size
    sound = by_step[np.isfinite(by_step)]
    if not len(sound) and len(by_step) >= min(5, math.ceil(len(task.train) / task.model.batch)):
        cause = "fp16 overflows: try hardware.precision=fp32, or " if machine.precision == "fp16" else ""
        raise RunError(
            f"{task.name}: the loss was NaN for {len(by_step)} steps in a row. Most likely {cause}the learning rate "
            "is too high: lower base_lr, or set clip_gradient = 1."
        )
    return {"skipped_steps": len(by_step) - len(sound)} | ({"loss": float(sound.mean())} if len(sound) else {})


def _look_at_held_out(network: Network, feed: PhotoFeed, machine: Machine) -> dict[str, float]:
    task = feed.task
    if task.held_out.empty:
        return {}
    count = int(np.clip(LOOK_SHARE * len(task.train) * task.model.epochs, *LOOK_PHOTOS))
    sample = task.held_out.sample(min(count, len(task.held_out)), random_state=0)
    labels = task.labels(sample).numpy()
    items = feed.views(sample, ("centre",))
    outputs = infer(network, items, chunks(len(sample)), machine.never_stopping(), label="")
    by_head = ((chunk, logits.reshape(len(chunk), -1, len(task.classes))) for chunk, logits in outputs)
    hits = sum((softmax(logits, axis=2).sum(1).argmax(1) == labels[chunk]).sum() for chunk, logits in by_head)
    network.train()
    return {"held_out_accuracy": machine.world.sum([float(hits)])[0] / len(sample)}
