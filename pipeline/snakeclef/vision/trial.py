"""A short trial of a member before the run: do its weights load, which batch fits, and how long will it take?"""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor

from snakeclef.errors import InputError, RunError
from snakeclef.vision.batching import BYTES_PER_PARAMETER, Batching, batchings
from snakeclef.vision.building import create_network, trained_part
from snakeclef.vision.inference import forward_in_parts
from snakeclef.vision.loading import PhotoFeed
from snakeclef.vision.losses import create_loss
from snakeclef.vision.machine import Machine
from snakeclef.vision.network import Network, Predictor, Trunk
from snakeclef.vision.optimiser import freeze_slow_layers
from snakeclef.vision.task import Task

CPU_TRIAL_PIXELS = 8 * 224**2
LOADER_TRIAL_PHOTOS = 8


@dataclass(frozen=True)
class Trial:
    """Times are seconds a photo, over all the ranks."""

    inference: float  # of one view, through the whole backbone
    cached_bytes: int = 0  # of one view, for a frozen member
    training: float = 0
    parameters: int = 0  # that are trained
    batchings: tuple[Batching, ...] = ()  # the first one ran, and the others are smaller


def try_member(task: Task, machine: Machine) -> Trial:
    model, world = task.model, machine.world
    with world.first_rank_first():  # one download
        network = create_network(model, len(task.classes), machine.device, load=not task.start)
    most = max(2, CPU_TRIAL_PIXELS // model.size**2) if machine.device.type == "cpu" else model.batch
    sample = torch.zeros(model.size, model.size, 3, dtype=torch.uint8, device=machine.device)
    whole: Predictor = Trunk(network, model.tuned_blocks) if model.frozen else network
    whole.eval()

    def predict(photos: int, size: int = model.size) -> Tensor:
        with torch.no_grad(), machine.autocast():
            return forward_in_parts(whole, sample[:size, :size].expand(photos, -1, -1, -1))

    sizes = [model.size_in(epoch) for epoch in range(model.epochs)]
    for size in sorted({model.size, *sizes}):
        try:
            output = predict(1, size)[0]
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"{task.name}: {model.backbone} does not run at size {size}: {error}") from None
    inference = world.max(_seconds_a_photo(predict, min(most, 16), machine))[0] / world.size
    cached_bytes = 2 * (output.numel() + output.shape[-1]) * model.frozen
    if model.fits_head_only:
        return Trial(inference, cached_bytes)

    loader = 0 if model.frozen else _loader_seconds(task, network)
    network = trained_part(network, model).train()
    freeze_slow_layers(network, model)
    ways, step = _fitting_batchings(network, output[:-1] if model.frozen else sample, most, task, machine)
    step *= statistics.mean((size / model.size) ** 2 for size in sizes)
    # Workers load while the model steps.
    training = max(step, loader / machine.workers) if machine.workers else step + loader
    return Trial(inference, cached_bytes, world.max(training)[0] / world.size, _parameters(network), tuple(ways))


def free_memory(machine: Machine) -> None:
    gc.collect()
    if machine.device.type == "cuda":
        torch.cuda.empty_cache()


def _fitting_batchings(
    network: Network, sample: Tensor, most: int, task: Task, machine: Machine
) -> tuple[list[Batching], float]:
    """Arithmetic rules out what is too large, and a real step on every rank confirms the first that remains."""
    world, settings, sizes = machine.world, machine.settings, task.class_sizes.to(machine.device)
    criterion = create_loss(task.model, sizes)

    def loss(photos: int) -> Tensor:
        with machine.autocast():
            inputs = network.normalise(sample.expand(photos, *sample.shape).contiguous())
            return network.losses(inputs, (sizes / sizes.sum()).expand(photos, -1), criterion).sum()

    if task.model.frozen or not _can_checkpoint(network):
        settings = settings.model_copy(update={"checkpoint_activations": False})
    memory = -world.max(-machine.memory)[0]
    ways = batchings(task.model.batch, world.size, memory, _parameters(network), activation_bytes(loss), settings)
    for place, way in enumerate(ways):
        if way.checkpointing:
            network.backbone.set_grad_checkpointing()
        try:
            # The optimiser's moments will need room too.
            state = BYTES_PER_PARAMETER // 2 + 4 * bool(task.model.averaging)
            _moments = sample.new_empty(_parameters(network) * state, dtype=torch.uint8)
            seconds = _seconds_a_photo(lambda photos: loss(photos).backward(), min(most, way.card_batch), machine)
        except torch.OutOfMemoryError:
            seconds = math.inf
        _moments = sample
        free_memory(machine)
        if (seconds := world.max(seconds)[0]) < math.inf:
            return ways[place:], seconds
    raise RunError(f"{task.name}: two photos do not fit in this card's memory. Choose a smaller size or backbone.")


def activation_bytes(loss: Callable[[int], Tensor]) -> float:
    """What autograd would keep for each photo. Nothing is kept, so this is safe on the smallest card."""
    kept = {2: 0, 3: 0}
    for photos in kept:

        def count(tensor: Tensor, photos: int = photos) -> Any:
            kept[photos] += tensor.nbytes

        with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
            loss(photos)
    return max(1, kept[3] - kept[2])  # the weights, which both keep, cancel


def _parameters(network: Network) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _seconds_a_photo(work: Callable[[int], object], photos: int, machine: Machine) -> float:
    """The best of a few passes, since the first one chooses kernels."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < 1 and len(times) < 8):
        began = time.perf_counter()
        work(photos)
        machine.synchronise()
        times.append(time.perf_counter() - began)
    return min(times) / photos


def _loader_seconds(task: Task, network: Network) -> float:
    items = PhotoFeed(task).training(network.mean_colour)
    times = [timeit(partial(items.load, 0, index % len(task.train)), number=1) for index in range(LOADER_TRIAL_PHOTOS)]
    return statistics.median(times)


def _can_checkpoint(network: Network) -> bool:
    try:
        network.backbone.set_grad_checkpointing(True)
        network.backbone.set_grad_checkpointing(False)
    except (AssertionError, AttributeError):
        return False
    return True
