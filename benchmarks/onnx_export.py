"""ONNX exports of `laptop`, side by side with 0.1.0's export: a cold start, a folder, the size and the accuracy."""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from measure import PIPELINE, Row
from snakeclef.workspace import size_on_disk

ROUNDS = {"one photo": 5, "folder": 2}


def identify(code: Path, *arguments: object) -> tuple[float, float]:
    """Wall and CPU seconds of a new process."""
    command = [sys.executable, "-m", "snakeclef", "identify", *map(str, arguments)]
    began, before = time.perf_counter(), os.times()
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(code)}, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began, sum(os.times()[2:4]) - sum(before[2:4])


def speed(options: argparse.Namespace, scratch: Path) -> list[Row]:
    sides = {options.old: options.release / "pipeline"} | dict.fromkeys(options.new, PIPELINE)
    for code in set(sides.values()):
        compileall.compile_dir(code, quiet=1)  # as installing does
    photos, times = sorted(options.photos.iterdir()), {(model, task): [] for model in sides for task in ROUNDS}
    for task, rounds in ROUNDS.items():
        for _ in range(rounds):  # in turns
            for model, code in sides.items():
                given = [photos[0]] if task == "one photo" else [options.photos, "--out", scratch / f"{model.name}.csv"]
                times[model, task].append(identify(code, model, *given)[options.cpu_time])
    seconds = {key: statistics.median(theirs) for key, theirs in times.items()}
    for model in sides:
        further = seconds[model, "folder"] - seconds[model, "one photo"]
        seconds[model, "each further photo"] = further / (len(photos) - 1)

    rows = []
    for model in options.new:
        for task, target in {"one photo": 4, "folder": 2.5, "each further photo": None}.items():
            old, new = seconds[options.old, task], seconds[model, task]
            rows.append(Row(f"{model.name}, {task}", old / new, "x", target, details={"seconds": [old, new]}))
        old, new = (size_on_disk(folder) / 1e6 for folder in (options.old, model))
        rows.append(Row(f"{model.name}, smaller by", old / new, "x", 3, details={"MB": [old, new]}))
    return rows


def accuracy(options: argparse.Namespace, scratch: Path) -> list[Row]:
    identify(PIPELINE, options.model, options.table, "--photos", options.photos, "--out", scratch / "ours.csv")
    files = options.answers, options.submission, scratch / "ours.csv"
    answers, theirs, ours = (pd.read_csv(path, dtype=str, index_col=0).iloc[:, 0] for path in files)
    old, new = (100 * float((side[answers.index] == answers).mean()) for side in (theirs, ours))
    details = {"accuracy": [old, new], "photos": len(answers), "same": float((ours[theirs.index] == theirs).mean())}
    return [Row(f"{options.model.name}, accuracy lost", old - new, "points", at_most=0.5, details=details)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("speed")
    part.add_argument("--release", type=Path, required=True, help="a checkout of 0.1.0")
    part.add_argument("--old", type=Path, required=True, help="its export of laptop")
    part.add_argument("--new", type=Path, nargs="+", required=True, help="ONNX exports of laptop")
    part.add_argument("--photos", type=Path, required=True, help="a folder")
    part.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    part.set_defaults(rows=speed)
    part = parts.add_parser("accuracy")
    part.add_argument("model", type=Path, help="an ONNX export")
    part.add_argument("table", type=Path, help="the test table")
    part.add_argument("--photos", type=Path, required=True, help="holds its photos")
    part.add_argument("--submission", type=Path, required=True, help="the run's own, made in torch")
    part.add_argument("--answers", type=Path, required=True)
    part.set_defaults(rows=accuracy)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(*options.rows(options, Path(scratch)), sep="\n")


if __name__ == "__main__":
    main()
