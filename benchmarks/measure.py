"""What the benchmarks share: timing a command as a user runs it, and a row of results."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

PIPELINE = Path(__file__).parents[1] / "pipeline"
RECIPES = Path(__file__).with_name("recipes")


class Usage(NamedTuple):
    seconds: float
    peak_gib: float


@dataclass(frozen=True)
class Row:
    what: str
    value: float
    unit: str  # "x" for the baseline's time over ours
    at_least: float | None = None
    at_most: float | None = None
    details: dict = field(default_factory=dict)

    @property
    def holds(self) -> bool | None:
        if self.at_least is None and self.at_most is None:
            return None
        return bool(self.value >= self.at_least if self.at_most is None else self.value <= self.at_most)

    def __str__(self) -> str:
        target = f"at least {self.at_least}" if self.at_most is None else f"at most {self.at_most}"
        verdict = "" if self.holds is None else f" ({target}: {'holds' if self.holds else 'MISSED'})"
        details = "".join(f"\n    {name}: {_rounded(value)}" for name, value in self.details.items())
        return f"{self.what}: {self.value:.2f} {self.unit}{verdict}{details}"


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def run_command(*command: object) -> Usage:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(PIPELINE), "PATH": path}
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(map(str, command))}")
    return Usage(time.perf_counter() - began, usage.ru_maxrss / 2**20)


def run_script(script: str, *flags: object) -> Usage:
    return run_command(sys.executable, PIPELINE / script, *flags)


def run_snakeclef(*arguments: object) -> Usage:
    return run_command(sys.executable, "-m", "snakeclef", *arguments)


def apart(function: Callable[..., object], *arguments: object):
    """In another process, which takes its memory with it. A child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def link(folder: Path, photos: list[Path]) -> None:
    folder.mkdir(parents=True)
    for number, photo in enumerate(photos):
        (folder / f"{number}{photo.suffix}").symlink_to(photo.resolve())
