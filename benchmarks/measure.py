"""Time a command as a user runs it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

PIPELINE = Path(__file__).parents[1] / "pipeline"


class Usage(NamedTuple):
    seconds: float
    peak_gib: float


def run_script(script: str, *flags: object) -> Usage:
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, PIPELINE / script, *map(str, flags)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{script} failed")
    return Usage(time.perf_counter() - began, usage.ru_maxrss / 2**20)


def apart(function: Callable[..., None], *arguments: object) -> None:
    """Make large inputs in another process, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()
