"""What training and prediction will take, said before they begin."""

import shutil
from dataclasses import replace
from pathlib import Path

from snakeclef.console import disk, duration, say
from snakeclef.stages.job import Job
from snakeclef.stages.run import Run
from snakeclef.vision.batching import Batching
from snakeclef.vision.checkpoint import load_checkpoint
from snakeclef.vision.features import Features
from snakeclef.vision.machine import Machine
from snakeclef.vision.photos import Pack
from snakeclef.vision.trial import Trial


def say_cost(run: Run, jobs: list[Job], trials: dict[str, Trial], machine: Machine) -> float:
    """Return the bytes that the run must be able to write. Shrunk photos are not among them: it can do without."""
    lines, seconds, needed, checkpoints = [], 0.0, 0.0, 0.0
    caches: set[Path] = set()
    shrunk: dict[Path, float] = {}
    for member, trial in trials.items():
        mine = [job for job in jobs if job.member == member]
        first, model = mine[0], mine[0].model
        photos = sum(len(job.to_predict) for job in mine)
        passes = photos * len(model.view_names)
        needed += (2 * passes * len(model.head_names) + 4 * photos) * len(first.classes) + 4 * trial.parameters * len(
            mine
        )
        # A checkpoint holds the weights and two moments, and stays until the next one is whole.
        checkpoints = max(checkpoints, 2 * 12 * trial.parameters)
        if model.frozen:
            passes = _uncached_views(run, first, caches)
            needed += passes * trial.cached_bytes
        elif pack := Pack.plan(run.workspace.cache, first.labelled, model):
            shrunk[pack.folder] = pack.bytes_to_write()
        if model.probe:
            passes += round(len(first.labelled) * (model.probe.size / model.size) ** 2)
        passes += sum(len(job.train) for job in mine) * model.refits_head
        theirs = sum(map(_photos_to_train, mine)) * trial.training + passes * trial.inference
        seconds += theirs
        how = _describe(trial.batchings[0], model.batch) if trial.batchings else "a fitted head"
        lines.append(f"  {member}: {duration(theirs)} for {len(mine)} x {model.backbone} at {model.size} px; {how}")
    needed += checkpoints
    free = shutil.disk_usage(run.workspace.runs).free
    say(
        f"Cost, from a short trial on {machine.describe()}: about {duration(seconds)} to train and predict, and "
        f"{disk(needed + sum(shrunk.values()))} of disk ({disk(free)} free)\n" + "\n".join(lines)
    )
    if needed > free:
        say("That is more than the disk has. Make room, or name another folder with --out.")
    return needed


def _describe(way: Batching, asked: int) -> str:
    return (
        f"batch {way.total} ({way.card_batch} a card, {way.accumulation} accumulated"
        + ", activations recomputed" * way.checkpointing
        + f"; {way.ranks} ranks cannot divide {asked}, and the learning rate follows" * (way.total != asked)
        + ")"
    )


def _uncached_views(run: Run, job: Job, counted: set[Path]) -> int:
    """`counted` gathers the caches that earlier members will have filled."""
    photos, views = run.dataset.photos[run.dataset.photos["usable"]], 0
    for view in {"centre", *job.model.view_names}:
        features = Features.of(job.task, view)
        views += 0 if features.folder in counted else int(features.lacks(photos).sum())
        counted |= {features.folder, replace(features, tuned_blocks=0).folder}
    return views


def _photos_to_train(job: Job) -> int:
    epoch, offset = load_checkpoint(job.checkpoint)[0].position if job.checkpoint.exists() else (0, 0)
    return (job.model.epochs - epoch) * len(job.train) - offset
