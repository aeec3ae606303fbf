"""What this machine has, found without torch, whose import would take longer than a whole rerun."""

import os
import platform
import re
import shutil
import subprocess
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    gigabytes: float  # 0 where the driver does not say
    driver: str


@cache
def visible_gpus() -> tuple[Gpu, ...]:
    """NVIDIA's."""
    if not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=index,name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, encoding="utf-8", errors="replace").stdout.splitlines()
    gpus = {
        index: Gpu(name, int(mebibytes) * 2**20 / 1e9 if mebibytes.isdigit() else 0, driver)
        for index, name, mebibytes, driver in (line.split(", ") for line in lines if line.count(", ") == 3)
    }
    if (chosen := _chosen_gpus()) is None:
        return tuple(gpus.values())
    # One that is named by its UUID is taken to be like the first.
    return tuple(gpus.get(name, next(iter(gpus.values()))) for name in chosen[: len(gpus)])


def gpus_to_use() -> int:
    """Windows has no NCCL, so it uses one."""
    return len(visible_gpus()[: 1 if platform.system() == "Windows" else None])


def has_apple_gpu() -> bool:
    """An empty CUDA_VISIBLE_DEVICES hides this one too, so that one switch chooses the CPU everywhere."""
    return platform.system() == "Darwin" and platform.machine() == "arm64" and _chosen_gpus() != []


def _chosen_gpus() -> list[str] | None:
    """CUDA reads the list up to its first invalid entry."""
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(takewhile(re.compile(r"\d+$|GPU-|MIG-").match, map(str.strip, names.split(","))))


@cache
def has_bf16_cpu(instructions: str = "avx512_bf16") -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and instructions.encode() in description.read_bytes()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
