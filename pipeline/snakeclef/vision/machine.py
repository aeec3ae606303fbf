"""What the hardware can do: precision, memory, compilation and loader processes."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

import torch

from snakeclef.config.recipe import HardwareConfig
from snakeclef.errors import Stopped
from snakeclef.stopping import Stop
from snakeclef.vision.distributed import World, cores, join_world

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Compiling takes a minute or two and saves a fifth or so.
COMPILE_PAYS_SECONDS = 900


@dataclass(frozen=True)
class Machine:
    world: World
    settings: HardwareConfig
    stop: Stop

    @classmethod
    def of(cls, settings: HardwareConfig, stop: Stop) -> Self:
        return cls(join_world(), settings, stop)

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def precision(self) -> str:
        return self.world.precision if self.settings.precision == "auto" else self.settings.precision

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @property
    def memory(self) -> int:
        """The bytes that this rank may use."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_allocated(self.device)
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return int(0.7 * installed / self.world.local_size)

    @property
    def workers(self) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        mine = cores() // self.world.local_size
        # On a CPU the model needs the cores itself.
        return min(16, max(2, mine - 1)) if self.device.type == "cuda" else mine // 4

    def autocast(self, keep_casts: bool = False) -> torch.autocast:
        """`keep_casts` saves time where the block spans several passes, and otherwise only costs memory."""
        reduced = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if reduced else None, reduced, keep_casts)

    def compiles(self, seconds_of_work: float) -> bool:
        if self.settings.compile is not None:
            return self.settings.compile
        # Triton needs a GPU with half precision.
        is_possible = self.device.type == "cuda" and self.world.precision != "fp32" and find_spec("triton") is not None
        return is_possible and seconds_of_work >= COMPILE_PAYS_SECONDS

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """Settings that torch has only as globals, for as long as our networks run."""
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            # A branch is compiled again for each count of rows and each phase. Where we chose to compile, a missing
            # compiler must cost speed and not the run. torch 2.6 has no public name for either setting.
            with torch._dynamo.config.patch(cache_size_limit=64, suppress_errors=self.settings.compile is None):
                yield
        finally:
            torch.backends.cudnn.benchmark = before

    def stop_if_due(self) -> None:
        """On every rank at once."""
        if self.world.max(self.stop.is_due())[0]:
            raise Stopped

    def free_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()  # It does nothing without a GPU.

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"{self.world.size} x {torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"{self.world.size} x CPU, {torch.get_num_threads()} threads, {self.precision}"
