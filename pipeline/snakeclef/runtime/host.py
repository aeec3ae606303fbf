"""What this machine has, found without torch, whose import would take longer than a whole rerun."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path


@cache
def visible_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if chosen is None else min(gpus, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


@cache
def has_bf16_cpu(instructions: str = "avx512_bf16") -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and instructions in description.read_text()
