"""The train stage's work, apart so that torch is imported only when there is some."""

import shutil
import time
from collections.abc import Mapping
from typing import Any

from snakeclef.artifacts import fingerprint
from snakeclef.console import duration, say
from snakeclef.errors import CardIsFull, RunError, Stopped
from snakeclef.stages.cost import say_cost
from snakeclef.stages.job import Job
from snakeclef.stages.ranks import machine_for
from snakeclef.stages.run import Run
from snakeclef.vision import loop
from snakeclef.vision.backbones import licence
from snakeclef.vision.checkpoint import features_beside
from snakeclef.vision.features import Features, discard_features
from snakeclef.vision.frozen import CachedFeed, fit_head
from snakeclef.vision.loading import PhotoFeed
from snakeclef.vision.machine import Machine
from snakeclef.vision.photos import Pack
from snakeclef.vision.trial import Trial, free_memory, try_member
from snakeclef.vision.weights import Weights, save_weights


def train_jobs(run: Run, jobs: list[Job]) -> None:
    machine = machine_for(run)
    trials = {}
    for member, job in {job.member: job for job in jobs}.items():
        trials[member] = try_member(job.task, machine)
        free_memory(machine)
    for member, reason in run.left_out.items():
        say(f"Left out {member}: {reason}.")
    reserved = say_cost(run, jobs, trials, machine)
    with run.stop.listening():
        for job in jobs:
            if machine.world.max(run.stop.is_due())[0]:
                raise Stopped
            began = time.monotonic()
            if job.model.frozen:
                Features.of(job.task, "centre").fill(job.labelled, machine)
            elif job.task.probe and not job.checkpoint.exists():
                Features.of(job.task.probe, "centre").fill(job.train, machine)
            if not job.model.fits_head_only:
                _tune(run, job, trials[job.member], machine, reserved, time.monotonic() - began)
            elif not machine.world.rank:
                head = fit_head(Features.of(job.task, "centre"), machine.device)
                _finish(job, head, machine, {"seconds": time.monotonic() - began})
            machine.world.barrier()
            free_memory(machine)


def _tune(run: Run, job: Job, trial: Trial, machine: Machine, reserved: float, spent: float) -> None:
    world = machine.world
    pack = Pack.plan(run.workspace.cache, job.labelled, job.model)
    with world.first_rank_first():
        if pack and not world.rank and pack.has_room(reserved):
            pack.write(run.data, run.stop)
    if pack and pack.bytes_to_write():
        say("The disk has no room for shrunk photos, so they are read in place.")
        pack = None
    compiled = machine.compiles(trial.training * len(job.train) * job.model.epochs)
    feed = CachedFeed(job.task) if job.model.frozen else PhotoFeed(job.task, pack)
    marks = {way: job.too_large / fingerprint(world.card_bytes, way) for way in trial.batchings}
    untried = [way for way, mark in marks.items() if not mark.exists()]
    world.barrier()
    for batching in untried:
        try:
            network, progress = loop.train(feed, batching, machine, job.checkpoint, job.metrics_file, compiled)
            break
        except CardIsFull:
            job.too_large.mkdir(parents=True, exist_ok=True)
            marks[batching].touch()
            if world.size > 1:
                raise  # The other ranks are waiting inside the step, so all must start again.
        say(f"{job.name}: out of memory with {batching.card_batch} photos a card. Going on with fewer, same total.")
        free_memory(machine)
    else:
        shutil.rmtree(job.too_large, ignore_errors=True)
        raise RunError(
            f"{job.name} does not fit in the card's memory. Free the card, or choose a smaller size or backbone."
        )
    if not world.rank:
        facts = {"seconds": spent + progress.seconds, "source": progress.source, "last": progress.metrics[-1]}
        _finish(job, network.state_dict(), machine, facts | {"total_batch": batching.total})


def _finish(job: Job, weights: Weights, machine: Machine, facts: Mapping[str, Any]) -> None:
    with job.weights.making() as manifest:
        save_weights(job.weights.files[0], weights, job.classes.tolist())
        manifest |= {
            **facts,
            "hardware": machine.describe(),
            "settings": job.model.model_dump(mode="json"),
            "photos": len(job.train),
            "licence": licence(job.origin.model),
        }
        names = job.labelled.groupby("class_id")["name"].first()
        manifest["class_names"] = {class_id: names.get(class_id) or class_id for class_id in job.classes}
    discard_features(features_beside(job.checkpoint))
    job.checkpoint.unlink(missing_ok=True)
    shutil.rmtree(job.too_large, ignore_errors=True)
    last = "".join(
        f", {name.replace('_', ' ')} {value:.3f}"
        for name, value in facts.get("last", {}).items()
        if name in ("loss", "held_out_accuracy")
    )
    last += " before the head's refit" * job.model.refits_head
    say(f"Trained {job.name} in {duration(facts['seconds'])}{last}")
