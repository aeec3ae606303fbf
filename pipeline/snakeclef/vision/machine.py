"""What the hardware can do: precision, memory, compilation and loader processes."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Self

import psutil
import torch

from snakeclef.config.recipe import HardwareConfig
from snakeclef.errors import Stopped
from snakeclef.runtime.host import cores
from snakeclef.stopping import Stop
from snakeclef.vision.distributed import World, join_world
from snakeclef.vision.feature_time import FeatureTime

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Compiling takes a minute or two and saves a fifth or so.
COMPILE_PAYS_SECONDS = 900
# A smaller network trains on one thread. Beside a busy program, several would mostly wait for each other.
THREADS_PAY_PARAMETERS = 10**6


@dataclass(frozen=True)
class Machine:
    world: World
    settings: HardwareConfig
    stop: Stop
    feature_time: FeatureTime = field(default_factory=FeatureTime)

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
        if self.device.type == "mps":
            return int(0.7 * torch.mps.recommended_max_memory())  # It is shared with the loaders and other programs.
        return int(0.7 * psutil.virtual_memory().total / self.world.local_size)

    @property
    def workers(self) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        mine = cores() // self.world.local_size
        # On a CPU the model needs the cores itself.
        return min(16, max(2, mine - 1)) if self.device.type == "cuda" else mine // 4

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only CUDA keeps the source alive until a copy in the background is done."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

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
            # A branch is compiled again for each count of rows and each phase. torch 2.6 has no public name for this.
            with torch._dynamo.config.patch(cache_size_limit=64):
                yield
        finally:
            torch.backends.cudnn.benchmark = before

    @contextmanager
    def threads_for(self, network: torch.nn.Module) -> Iterator[None]:
        before = torch.get_num_threads()
        if sum(weight.numel() for weight in network.parameters()) < THREADS_PAY_PARAMETERS:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def stop_if_due(self) -> None:
        """On every rank at once."""
        if self.world.max(self.stop.is_due())[0]:
            raise Stopped

    def free_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()  # It does nothing without a GPU.
        if self.device.type == "mps":
            torch.mps.empty_cache()

    def synchronise(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize()

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"{self.world.size} x {torch.cuda.get_device_name(self.device)}, {self.precision}"
        if self.device.type == "mps":
            return f"Apple's GPU, {self.precision}"
        return f"{self.world.size} x CPU, {torch.get_num_threads()} threads, {self.precision}"
