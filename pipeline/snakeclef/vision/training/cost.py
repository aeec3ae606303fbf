"""What training and prediction will take, said before they begin."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd

from snakeclef.console import disk, duration, say
from snakeclef.runtime.job import FoldJob
from snakeclef.vision.data.batching import Batching
from snakeclef.vision.data.photos import ShrunkPhotos
from snakeclef.vision.machine import Machine
from snakeclef.vision.training.checkpoint import load_checkpoint
from snakeclef.vision.training.dry_run import DryRun, Plan
from snakeclef.vision.training.feature_cache import FeatureCache
from snakeclef.vision.training.pim_warm_up import warm_up_photos

FEATURE_BYTES = 4 * 1024  # of a photo, for ViT-L


def say_cost(plan: Plan, dry_runs: dict[str, DryRun], machine: Machine) -> float:
    """Return the bytes that the run must be able to write. Shrunk photos are not among them: it can do without."""
    # A checkpoint holds the weights and two moments, and stays until the next one is whole.
    lines, total, needed = [], 0.0, 2.0 * 12 * max(dry_run.parameters for dry_run in dry_runs.values())
    caches: set[Path] = set()
    shrunk: dict[Path, float] = {}
    for member, dry_run in dry_runs.items():
        jobs = [job for job, _ in plan if job.member == member]
        steps = [(job, step) for job, theirs in plan if job.member == member for step in theirs]
        first, config = jobs[0], jobs[0].config
        photos = sum(len(job.to_predict) for job in jobs)
        passes = photos * len(config.tta.view_names)
        needed += (2 * passes * len(config.model.head_names) + 4 * photos) * len(first.classes)
        needed += 4 * dry_run.parameters * sum(step in ("fine-tune", "retrain classifier") for _, step in steps)
        if config.steps.frozen:
            passes = _uncached_views(jobs, caches)
            needed += passes * dry_run.cached_bytes
        elif any(step == "cache features" for _, step in steps):
            passes += round(len(first.trainable) * (config.size_in(0) / config.model.size) ** 2)
        elif config.model.head == "pim":  # at most: maps that fit in memory are computed once
            passes += sum(warm_up_photos(len(job.train)) for job, step in steps if step == "fit head")
        if dry_run.batchings and (to_shrink := ShrunkPhotos.plan(first.workspace.cache, first.trainable, config)):
            shrunk[to_shrink.folder] = to_shrink.bytes_to_write()
        refitted = sum(len(job.train) for job, step in steps if step == "retrain classifier")
        passes, needed = passes + refitted, needed + refitted * FEATURE_BYTES
        seconds = sum(_photos_to_train(job) for job, step in steps if step == "fine-tune") * dry_run.training
        seconds += passes * dry_run.inference
        if config.uses_locator and (located := FeatureCache.of_locator(first)).folder not in caches:
            seconds += located.lacks(pd.concat([first.trainable, jobs[-1].test])).sum() * dry_run.locating
            caches.add(located.folder)
        total += seconds
        how = _describe(dry_run.batchings[0], config.training.batch) if dry_run.batchings else "a linear head alone"
        what = f"{len(jobs)} x {config.model.backbone} at {config.model.size} px"
        lines.append(f"  {member}: {duration(seconds)} for {what}; {how}")
    free = shutil.disk_usage(plan[0][0].workspace.runs).free
    say(
        f"Cost, from a dry run on {machine.describe()}: about {duration(total)} to train and predict, and "
        f"{disk(needed + sum(shrunk.values()))} of disk ({disk(free)} free)\n" + "\n".join(lines)
    )
    if needed > free:
        say("That is more than the disk has. Make room, or name another folder with --out.")
    return needed


def _describe(way: Batching, asked: int) -> str:
    details = f"micro-batch {way.micro_batch}, {way.accumulation} accumulated"
    if way.checkpointing:
        details += ", activation checkpointing"
    if way.total != asked:
        details += f"; {way.ranks} ranks cannot divide {asked}, and the learning rate follows"
    return f"batch {way.total} ({details})"


def _uncached_views(jobs: list[FoldJob], counted: set[Path]) -> int:
    """`counted` gathers the caches that earlier members will have filled."""
    photos, views = pd.concat([jobs[-1].trainable, jobs[-1].test]), 0
    for view in {jobs[0].config.training_view, *jobs[0].config.tta.view_names}:
        cache = FeatureCache.of(jobs[0], view)
        views += 0 if cache.folder in counted else int(cache.lacks(photos).sum())
        counted |= {cache.folder, replace(cache, tuned_blocks=0).folder}
    return views


def _photos_to_train(job: FoldJob) -> int:
    epoch, offset = load_checkpoint(job.checkpoint)[0].position if job.checkpoint.exists() else (0, 0)
    return (job.config.training.epochs - epoch) * len(job.train) - offset
