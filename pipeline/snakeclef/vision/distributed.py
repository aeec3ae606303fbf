"""The ranks of a run. One process is a world of one, so there is one code path."""

import atexit
import gc
import logging
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.distributed as dist

from snakeclef.artifacts import PACKAGE
from snakeclef.console import under_torchrun
from snakeclef.environment import variables
from snakeclef.errors import InputError, Reported, Stopped
from snakeclef.runtime.host import cores
from snakeclef.vision import rendezvous
from snakeclef.vision.devices import check_gpus, choose_device, native_precision

# After a signal, a rank finishes its step and writes a checkpoint, which may be gigabytes on a slow disk.
SAVING_SECONDS = 300
NEWEST_FIRST = ("bf16", "fp16", "fp32")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    # What the least of the ranks has, so that all choose alike.
    precision: str = "fp32"
    gpu_bytes: int = 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, "MAX")

    def barrier(self) -> None:
        self.sum([0])

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """The first rank does the work, and the others then find it done."""
        if self.rank:
            self.barrier()
        yield
        if not self.rank:
            self.barrier()
        self.barrier()

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        """A CPU tensor travels by gloo, so the hosts agree without waiting for their GPUs."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), rendezvous.hosts())
        return tensor.tolist()


@cache
def join_world() -> World:
    device = choose_device(int(os.environ["LOCAL_RANK"]) if under_torchrun() else None)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    precision = native_precision(device)
    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    if not under_torchrun():
        return World(device, precision=precision, gpu_bytes=gpu_bytes)
    threading.Thread(target=_die_with_launcher, args=(os.getppid(),), daemon=True).start()
    rendezvous.connect(device)
    atexit.register(_leave_world)
    world = World(device, dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    oldest, smallest = world.max(NEWEST_FIRST.index(precision), -gpu_bytes)
    return replace(world, precision=NEWEST_FIRST[int(oldest)], gpu_bytes=int(-smallest))


def _die_with_launcher(launcher: int) -> None:
    """torchrun's ranks outlive a `kill -9` of it, and would go on writing beside the rerun."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)


def _leave_world() -> None:
    rendezvous.hosts.cache_clear()
    gc.collect()  # a DDP wrapper in a cycle would keep the group's threads alive
    dist.destroy_process_group()
    time.sleep(0.2)  # A gloo thread that frees its last tensor after Python has ended aborts the process.


def launch(processes: int, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run `snakeclef ARGUMENTS` under torchrun, on this machine."""
    if platform.system() == "Windows":
        raise InputError("On Windows there is one process. Unset hardware.processes, or use WSL for several GPUs.")
    check_gpus()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, cores() // processes)))
    theirs = {**environment, "PYTHONPATH": path, "OMP_NUM_THREADS": threads}
    rank_command = ["env", *map("=".join, theirs.items()), sys.executable, "-u", "-m", "snakeclef", *arguments]
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "--no-python"]
    try:
        with _contained_torchrun(), variables(TORCH_ELASTIC_SHUTDOWN_TIMEOUT=str(SAVING_SECONDS)):
            run.run(run.parse_args([*flags, *rank_command]))
    except SignalException:
        raise Stopped from None
    except ChildFailedError as error:
        rank, failure = min(error.failures.items(), key=lambda failed: _remoteness(failed[1].exitcode))
        raise Stopped() if failure.exitcode == Stopped.rank_exit_code else Reported(rank, failure.exitcode) from None


@contextmanager
def _contained_torchrun() -> Iterator[None]:
    """torchrun takes the process for its own, so the variables and signal handlers that it sets are put back."""
    with ExitStack() as undo:
        for name in {"OMP_NUM_THREADS", "TORCHELASTIC_SIGNALS_TO_HANDLE"} - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                undo.callback(signal.signal, number, signal.getsignal(number))
        # The ranks say what went wrong, and torchrun would bury that under its own tracebacks.
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
                undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
                logging.getLogger(name).setLevel(logging.CRITICAL)
        yield


def _remoteness(exit_code: int) -> int:
    """From the cause of a failure. The other ranks end in the same instant, for want of their peer or by torchrun."""
    if exit_code == InputError.exit_code:
        return 0
    return {Stopped.rank_exit_code: 2, -signal.SIGTERM: 4}.get(exit_code, 1 if exit_code < 0 else 3)
