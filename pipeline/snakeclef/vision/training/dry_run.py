"""A dry run of a member before training: do its weights load, which batch fits, and how long will it take?"""

import math
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor

from snakeclef.config.member import TrainingStep
from snakeclef.errors import InputError, RunError
from snakeclef.runtime.job import FoldJob
from snakeclef.views.cutting import view_shape
from snakeclef.vision.data.batching import BYTES_PER_PARAMETER, Batching, batchings
from snakeclef.vision.data.datasets import augmented_photos
from snakeclef.vision.inference.forward import forward_in_parts
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_locator, create_network, trained_part
from snakeclef.vision.models.network import Network
from snakeclef.vision.training.losses import create_loss
from snakeclef.vision.training.optimiser import freeze_slow_layers

CPU_PIXELS = 8 * 224**2
LOADER_PHOTOS = 8
TIMED_SECONDS = 0.25

Plan = list[tuple[FoldJob, list[TrainingStep]]]  # each job, with the steps that it has yet to take


@dataclass(frozen=True)
class DryRun:
    """Times are seconds a photo, over all the ranks."""

    inference: float  # of one view, through the whole backbone
    locating: float = 0
    cached_bytes: int = 0  # of one view, for a frozen member
    training: float = 0
    parameters: int = 0  # that are trained
    batchings: tuple[Batching, ...] = ()  # the first one ran, and the others are smaller


def of_each_member(plan: Plan, machine: Machine) -> dict[str, DryRun]:
    dry_runs = {}
    for member, job in {job.member: job for job, _ in plan}.items():
        steps = {step for other, theirs in plan if other.member == member for step in theirs}
        with machine.tuned():
            dry_runs[member] = dry_run(job, steps, machine)
        machine.free_memory()
    return dry_runs


def dry_run(job: FoldJob, steps: Collection[TrainingStep], machine: Machine) -> DryRun:
    config, world, size = job.config, machine.world, job.config.model.size
    is_pretrained = not job.start and set(steps) != {"retrain classifier"}
    with world.first_rank_first():  # one download
        network = create_network(config, len(job.classes), machine.device, load=is_pretrained)
        locating = _locating_seconds(job, machine) if config.uses_locator else 0
    locating = world.max(locating)[0] / world.size
    most = max(2, CPU_PIXELS // size**2) if machine.device.type == "cpu" else config.training.batch
    sample = torch.zeros(view_shape(config), dtype=torch.uint8, device=machine.device)
    forward = partial(network.eval().to_cache, tuned_blocks=config.steps.tuned_blocks)

    def predict(photos: int, side: int = size) -> Tensor:
        with torch.no_grad(), machine.autocast():
            return forward_in_parts(forward, sample[:side, :side].expand(photos, -1, -1, -1))

    sizes = [config.size_in(epoch) for epoch in range(config.training.epochs)]
    for side in sorted({size, *sizes}):
        try:
            output = predict(1, side)[0]
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError) as error:
            raise InputError(f"{job.name}: {config.model.backbone} does not run at size {side}: {error}") from None
    inference = world.max(_seconds_a_photo(predict, min(most, 16), machine))[0] / world.size
    cached_bytes = 2 * (output.numel() + output.shape[-1]) if config.steps.frozen else 0
    if "fine-tune" not in steps:
        return DryRun(inference, locating, cached_bytes, parameters=0 if config.steps.frozen else _parameters(network))

    loader = 0 if config.steps.frozen else _loader_seconds(job, network)
    network = trained_part(network, config).train()
    freeze_slow_layers(network, config.training)
    ways, step = _fitting_batchings(
        network, output[:-1] if config.steps.frozen else sample[..., :3], most, job, machine
    )
    step *= statistics.mean((side / size) ** 2 for side in sizes)
    # Workers load while the model steps.
    training = max(step, loader / machine.workers) if machine.workers else step + loader
    return DryRun(
        inference, locating, cached_bytes, world.max(training)[0] / world.size, _parameters(network), tuple(ways)
    )


def _fitting_batchings(
    network: Network, sample: Tensor, most: int, job: FoldJob, machine: Machine
) -> tuple[list[Batching], float]:
    """Arithmetic rules out what is too large, and a real step on every rank confirms the first that remains."""
    world, settings, sizes = machine.world, machine.settings, torch.tensor(job.class_sizes, device=machine.device)
    criterion = create_loss(job.config.criterion, sizes)

    def loss(photos: int) -> Tensor:
        with machine.autocast():
            inputs = network.normalise(sample.expand(photos, *sample.shape).contiguous())
            return network.losses(inputs, (sizes / sizes.sum()).expand(photos, -1), criterion).sum()

    if job.config.steps.frozen or not _can_checkpoint(network):
        settings = settings.model_copy(update={"checkpoint_activations": False})
    memory, batch = -world.max(-machine.memory)[0], job.config.training.batch
    ways = batchings(batch, world.size, memory, _parameters(network), activation_bytes(loss), settings)
    for place, way in enumerate(ways):
        if way.checkpointing:
            network.backbone.set_grad_checkpointing()
        try:
            # The optimiser's moments will need room too.
            state = BYTES_PER_PARAMETER // 2 + 4 * bool(job.config.training.averaging)
            _moments = sample.new_empty(_parameters(network) * state, dtype=torch.uint8)
            seconds = _seconds_a_photo(lambda photos: loss(photos).backward(), min(most, way.micro_batch), machine)
        except torch.OutOfMemoryError:
            seconds = math.inf
        _moments = sample
        machine.free_memory()
        if (seconds := world.max(seconds)[0]) < math.inf:
            return ways[place:], seconds
    raise RunError(f"{job.name}: two photos do not fit in this GPU's memory. Choose a smaller size or backbone.")


def activation_bytes(loss: Callable[[int], Tensor]) -> float:
    """What autograd would keep for each photo. Nothing is kept, so this is safe on the smallest GPU."""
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
    while len(times) < 2 or (sum(times[1:]) < TIMED_SECONDS and len(times) < 8):
        began = time.perf_counter()
        work(photos)
        machine.synchronise()
        times.append(time.perf_counter() - began)
    return min(times) / photos


def _locating_seconds(job: FoldJob, machine: Machine) -> float:
    locator, size = create_locator(job.config, machine.device), job.config.tta.locator_size
    pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8, device=machine.device)
    with torch.no_grad(), machine.autocast():
        return _seconds_a_photo(lambda photos: locator.locate(pixels.expand(photos, -1, -1, -1)), 16, machine)


def _loader_seconds(job: FoldJob, network: Network) -> float:
    items = augmented_photos(job, network.mean_colour)
    times = [timeit(partial(items.load, 0, index % len(job.train)), number=1) for index in range(LOADER_PHOTOS)]
    return statistics.median(times)


def _can_checkpoint(network: Network) -> bool:
    try:
        network.backbone.set_grad_checkpointing(True)
        network.backbone.set_grad_checkpointing(False)
    except (AssertionError, AttributeError):
        return False
    return True
