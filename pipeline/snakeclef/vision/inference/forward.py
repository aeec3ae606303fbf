"""A network's outputs for every view of some photos."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from snakeclef.console import progress
from snakeclef.errors import Stopped
from snakeclef.vision.data.datasets import ViewDataset
from snakeclef.vision.loader import loading
from snakeclef.vision.machine import Machine

# Pixels in one forward pass. A CPU is quickest while its activations fit in the cache.
PASS_PIXELS = {"cuda": 64 * 384**2, "mps": 32 * 224**2, "cpu": 12 * 224**2}
LARGEST_CHUNK = 512
CHUNKS = 32

Chunk = Sequence[int]  # rows of a table of photos
Forward = Callable[[Tensor], Tensor]  # such as `Network.predict`, in eval mode


def chunks(photos: int) -> list[range]:
    """The units of work that ranks share and a rerun skips. They do not depend on the ranks, so neither do results."""
    size = min(LARGEST_CHUNK, max(8, math.ceil(photos / CHUNKS)))
    return [range(start, min(start + size, photos)) for start in range(0, photos, size)]


def infer(
    forward: Forward, dataset: ViewDataset, work: Sequence[Chunk], machine: Machine, label: str
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """This rank's share of `work`: each chunk, with float32 [photos, views, ...]. Ends when all ranks have."""
    mine = work[machine.world.rank :: machine.world.size]
    size = max(1, PASS_PIXELS[machine.device.type] // dataset.pixels)
    by_chunk = [[list(chunk[start : start + size]) for start in range(0, len(chunk), size)] for chunk in mine]
    stopped = False
    with (
        machine.tuned(),
        loading(dataset, [batch for batches in by_chunk for batch in batches], machine) as next_batch,
        progress(label, sum(map(len, work))) as bar,
    ):
        for chunk, batches in zip(mine, by_chunk, strict=True):
            outputs = []
            with torch.no_grad(), machine.autocast(keep_casts=True):
                for _ in batches:
                    if stopped := machine.stop.is_due():
                        break
                    with torch.autocast(machine.device.type, enabled=False):  # with no workers, it loads here
                        pixels = machine.move(next_batch())
                    outputs.append(forward_in_parts(forward, pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2]))
                    bar.update(min(len(pixels) * machine.world.size, bar.total - bar.n))
            if stopped:
                break
            yield chunk, torch.cat(outputs).float().cpu().numpy()
    if machine.world.max(stopped)[0]:
        raise Stopped


def forward_in_parts(forward: Forward, inputs: Tensor) -> Tensor:
    try:
        return forward(inputs)
    except torch.OutOfMemoryError:
        if len(inputs) == 1:
            raise
    return torch.cat([forward_in_parts(forward, half) for half in inputs.chunk(2)])
