"""How the total batch is divided over ranks and accumulated steps, and which photos each gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snakeclef.config.recipe import HardwareConfig

# Below this a GPU is idle enough that recomputing activations for a larger batch is no slower.
LEAST_EFFICIENT_BATCH = 4
# A cautious figure for the share of the activations that checkpointing still holds at its peak.
CHECKPOINTED_SHARE = 0.2
# Weights, gradients and AdamW's two moments, in float32.
BYTES_PER_PARAMETER = 16
HEADROOM = 0.85


@dataclass(frozen=True)
class Batching:
    ranks: int
    rank_batch: int
    accumulation: int
    checkpointing: bool = False

    @property
    def total(self) -> int:
        return self.ranks * self.rank_batch

    @property
    def micro_batch(self) -> int:
        return math.ceil(self.rank_batch / self.accumulation)


def batchings(
    total: int, ranks: int, memory: float, parameters: int, bytes_per_photo: float, settings: HardwareConfig
) -> list[Batching]:
    """The ways to take a step, quickest first, from the first that should fit in `memory`.

    A micro-batch has at least two photos, for Mixup. Where the ranks cannot divide `total`, the nearest total is used.
    """
    rank_batch = max(2, round(total / ranks))
    fewest_steps = {math.ceil(rank_batch / steps): steps for steps in range(rank_batch - 1, 0, -1)}
    sizes = sorted((size for size in fewest_steps if size <= (settings.card_batch or size)), reverse=True)
    # A size that does not divide the rank's batch is padded, which is work thrown away.
    sizes = [size for size in sizes if size * fewest_steps[size] <= 1.02 * rank_batch or size == 2]
    ways = [Batching(ranks, rank_batch, fewest_steps[size], recompute) for recompute in (False, True) for size in sizes]
    if settings.checkpoint_activations is not None:
        ways = [way for way in ways if way.checkpointing == settings.checkpoint_activations]
    else:
        ways = [way for way in ways if way.checkpointing or way.micro_batch >= min(LEAST_EFFICIENT_BATCH, sizes[0])]
    room = HEADROOM * (memory - BYTES_PER_PARAMETER * parameters) / bytes_per_photo
    fitting = [way for way in ways if way.micro_batch * (CHECKPOINTED_SHARE if way.checkpointing else 1) <= room]
    return fitting or ways[-1:]


class Position(NamedTuple):
    """Counted in photos, so that a run can resume on other hardware."""

    epoch: int = 0
    offset: int = 0


class Step(NamedTuple):
    start: Position
    end: Position
    photos: int
    # This rank's micro-batches, each a list of (epoch, photo, the photo's weight in the loss).
    micro_batches: list[list[tuple[int, int, float]]]


def steps(photos: int, epochs: int, seed: int, batching: Batching, rank: int, start: Position) -> Iterator[Step]:
    """Every photo once an epoch, in an order that does not depend on the hardware.

    A short step is filled up with photos of weight zero, so shapes never change and no rank is left empty.
    """
    shape = batching.accumulation, batching.ranks, batching.micro_batch
    for epoch in range(start.epoch, epochs):
        order = np.random.default_rng((seed, epoch)).permutation(photos)
        for offset in range(start.offset if epoch == start.epoch else 0, photos, batching.total):
            count = min(batching.total, photos - offset)
            places = np.arange(math.prod(shape)).reshape(shape)[: math.ceil(count / math.prod(shape[1:])), rank]
            # DDP takes the mean of the ranks' gradients.
            weights = (places < count) * batching.ranks / count
            indices = order[(offset + places) % photos]
            micro_batches = [
                [(epoch, index, weight) for index, weight in zip(*batch, strict=True)]
                for batch in zip(indices.tolist(), weights.tolist(), strict=True)
            ]
            end = Position(epoch, offset + count) if offset + count < photos else Position(epoch + 1)
            yield Step(Position(epoch, offset), end, count, micro_batches)
