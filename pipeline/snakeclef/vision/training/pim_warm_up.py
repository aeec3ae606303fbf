"""`head_first` for the plug-in module: train it alone, on the frozen backbone's maps of un-augmented photos."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from timm.optim import create_optimizer_v2
from torch import Tensor

from snakeclef.config.member import TrainingConfig
from snakeclef.console import progress
from snakeclef.errors import RunError
from snakeclef.runtime.job import FoldJob
from snakeclef.vision.data.datasets import ViewDataset
from snakeclef.vision.loader import loading
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_network
from snakeclef.vision.pim.network import PimNetwork
from snakeclef.vision.training.dry_run import DryRun
from snakeclef.vision.training.feature_cache import view_inputs
from snakeclef.vision.training.losses import create_loss, soft_targets
from snakeclef.vision.training.optimiser import UNFUSED_DEVICES, learning_rate, set_learning_rate
from snakeclef.vision.training.results import StepResult

EPOCHS, MOST_PHOTOS, BATCH = 4, 2**14, 32
RATE, RATE_WIDTH = 3e-3, 256  # A wider module gets a lower rate, in proportion.
STATISTICS_PHOTOS = 256
CACHE_BYTES = 2**31  # More maps than this are computed again in each epoch.

Maps = list[Tensor]  # each [photos, height, width, channels]
MapSource = Callable[[Sequence[Tensor]], Iterator[Maps]]  # for each batch of rows of `job.train`


def warm_up_photos(training_photos: int) -> int:
    return min(EPOCHS * training_photos, MOST_PHOTOS)


def warm_up(job: FoldJob, dry_run: DryRun, machine: Machine) -> StepResult:
    """Every rank does the same work, so that none waits for minutes and all can stop together."""
    network, photos = create_network(job.config, len(job.classes), machine.device), len(job.train)
    assert isinstance(network, PimNetwork)
    network.backbone.eval().requires_grad_(False)
    micro_batch = min(BATCH, dry_run.batchings[0].micro_batch)
    order = torch.cat([torch.randperm(photos) for _ in range(EPOCHS)])[: warm_up_photos(photos)]

    views = view_inputs(job, job.train, (job.config.training_view,), machine)
    source: MapSource = partial(_computed_maps, network, views, machine)
    (one_photo,) = source([order[:1]])
    if len(order) > photos and photos * sum(feature_map.nbytes for feature_map in one_photo) <= CACHE_BYTES:
        source = _cached(source, one_photo, photos, micro_batch)
    _fit_standardisers(network, source(order[:STATISTICS_PHOTOS].split(micro_batch)))
    _train(network, job, _even_parts(order, BATCH), micro_batch, source, machine)

    module = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("backbone.")}
    if not all(tensor.isfinite().all() for tensor in module.values()):
        raise RunError(f"{job.member} gives features that overflow. Try --set hardware.precision=fp32.")
    return StepResult(module)


def _computed_maps(
    network: PimNetwork, views: ViewDataset, machine: Machine, batches: Sequence[Tensor]
) -> Iterator[Maps]:
    with loading(views, [rows.tolist() for rows in batches], machine) as next_batch:
        for _ in batches:
            machine.stop_if_due()
            images = network.normalise(next_batch()[:, 0].to(machine.device))
            with machine.autocast():
                maps = network.maps(images)
            yield [feature_map.to(_module_dtype(machine)) for feature_map in maps]


def _module_dtype(machine: Machine) -> torch.dtype:
    """Not fp16, which would need a loss scale."""
    return torch.bfloat16 if machine.precision == "bf16" else torch.float32


def _cached(source: MapSource, one_photo: Maps, photos: int, micro_batch: int) -> MapSource:
    """The maps wait in the host's memory."""
    cache = [torch.empty(photos, *like.shape[1:], dtype=like.dtype) for like in one_photo]
    every = torch.arange(photos).split(micro_batch)
    for rows, maps in zip(every, source(every), strict=True):
        for stored, feature_map in zip(cache, maps, strict=True):
            stored[rows] = feature_map.cpu()
    return lambda batches: ([stored[rows].to(one_photo[0].device) for stored in cache] for rows in batches)


def _fit_standardisers(network: PimNetwork, batches: Iterable[Maps]) -> None:
    """A channel's variance is that within the photos plus that between them."""
    by_batch = [[torch.var_mean(theirs.float(), (1, 2), correction=0) for theirs in maps] for maps in batches]
    for standardiser, moments in zip(network.standardisers.children(), zip(*by_batch, strict=True), strict=True):
        variances, means = (torch.cat(moment) for moment in zip(*moments, strict=True))
        standardiser.fit(means.mean(0), variances.mean(0) + means.var(0, correction=0))  # type: ignore[operator]


def _even_parts(rows: Tensor, most: int) -> tuple[Tensor, ...]:
    """None has a single photo, which BatchNorm refuses on a map of one point."""
    return rows.tensor_split(min(-(-len(rows) // most), len(rows) // 2))


def _train(
    network: PimNetwork, job: FoldJob, steps: Sequence[Tensor], micro_batch: int, source: MapSource, machine: Machine
) -> None:
    config, device = job.config, machine.device
    schedule = TrainingConfig(base_lr=RATE * min(1, RATE_WIDTH / config.model.pim.width) * 256 / BATCH)
    fused = device.type not in UNFUSED_DEVICES
    optimiser = create_optimizer_v2(network, "adamw", lr=0, weight_decay=schedule.weight_decay, fused=fused)
    criterion = create_loss(config.criterion, torch.tensor(job.class_sizes, device=device))
    labels = torch.tensor(job.targets)
    micro_batches = [_even_parts(rows, micro_batch) for rows in steps]
    maps = source([rows for parts in micro_batches for rows in parts])
    with progress(f"{job.name} head", sum(map(len, steps))) as bar:
        for number, (step, parts) in enumerate(zip(steps, micro_batches, strict=True)):
            machine.stop_if_due()
            for rows, theirs in zip(parts, maps, strict=False):
                targets = soft_targets(labels[rows].to(device), len(job.classes), config.criterion.label_smoothing)
                with nullcontext() if _module_dtype(machine) == torch.float32 else machine.autocast():
                    loss = network.loss(*network.parts(theirs), targets, criterion).sum() / len(step)
                loss.backward()
            set_learning_rate(optimiser, learning_rate(schedule, BATCH, (number + 0.5) / len(steps)))
            optimiser.step()
            optimiser.zero_grad()
            bar.update(len(step))
