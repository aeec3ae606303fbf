"""The predict stage's work, apart so that torch is imported only when there is some."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import source_digest
from snakeclef.console import duration, say
from snakeclef.scoring.heads import head_choices
from snakeclef.stages.job import Job
from snakeclef.stages.ranks import machine_for
from snakeclef.stages.run import Run
from snakeclef.tables.scores import Block, block_rows, read_scores, write_scores, write_table
from snakeclef.vision.building import restore
from snakeclef.vision.features import Features
from snakeclef.vision.frozen import CachedFeed
from snakeclef.vision.inference import Chunk, chunks, finite_half, infer
from snakeclef.vision.loading import PhotoFeed
from snakeclef.vision.machine import Machine
from snakeclef.vision.trial import free_memory
from snakeclef.vision.weights import load_weights


def predict_jobs(run: Run, jobs: list[Job]) -> None:
    machine = machine_for(run)
    with run.stop.listening():
        for job in jobs:
            _predict(job, machine)
            free_memory(machine)


def _predict(job: Job, machine: Machine) -> None:
    """Each chunk of photos is a file of its own, so ranks need not talk and a rerun skips what is there."""
    began, scores, photos, views = time.monotonic(), job.scores, job.to_predict, job.model.view_names
    finished = scores.manifest_path.with_name("views")
    draft = finished.with_name(f".views-{source_digest(costly=True)}")
    siblings = [replace(scores, manifest_path=path, files=()) for path in finished.parent.glob("*.manifest.json")]
    if not scores.redo_mark.exists() and finished.is_dir() and any(other.state() == "up to date" for other in siblings):
        draft = finished
    parts = {chunk[0]: draft / f"{chunk[0]:08d}.parquet" for chunk in chunks(len(photos))}
    work = [chunk for chunk in chunks(len(photos)) if not parts[chunk[0]].exists()]
    machine.world.barrier()

    for chunk, logits in _logits(job, work, machine):
        logits = finite_half(logits, job.name).reshape(-1, len(job.classes))
        levels = photos["file_path"].iloc[list(chunk)], views, job.model.head_names
        keys = pd.MultiIndex.from_product(levels, names=["file_path", "view", "head"]).to_frame(index=False)
        write_scores(parts[chunk[0]], job.classes, [(keys, logits)])
    machine.world.barrier()

    if not machine.world.rank:
        with scores.making() as manifest:
            manifest["seconds"] = time.monotonic() - began
            _pool(list(parts.values()), job)
            if draft != finished:
                for other in siblings:
                    other.manifest_path.unlink(missing_ok=True)
                shutil.rmtree(finished, ignore_errors=True)
                draft.mkdir(exist_ok=True)
                draft.rename(finished)
        say(f"Predicted {job.name}: {len(photos):,} photos x {len(views)} views in {duration(manifest['seconds'])}")
    machine.world.barrier()


def _logits(job: Job, work: list[range], machine: Machine) -> Iterator[tuple[Chunk, np.ndarray]]:
    if not work:
        return iter(())
    model, views = job.model, job.model.view_names
    for view in views if model.frozen else ():
        Features.of(job.task, view).fill(job.to_predict, machine)
    network = restore(model, load_weights(job.weights.files[0], job.classes.tolist()), len(job.classes), machine.device)
    items = (CachedFeed if model.frozen else PhotoFeed)(job.task).views(job.to_predict, views)
    return infer(network, items, work, machine, job.name)


def _pool(parts: list[Path], job: Job) -> None:
    """Write the model's logits, and the class that each head, and each way to pool the heads, would answer."""
    model, classes, keys = job.model, job.classes, job.to_predict[["file_path"]]
    guesses: list[pd.DataFrame] = []

    def blocks() -> Iterator[Block]:
        pooled, done = [np.empty((0, len(classes)), np.float32)], 0
        for number, part in enumerate(parts, 1):
            logits = np.concatenate([block for _, block in read_scores(part, classes)])
            heads = logits.reshape(-1, len(model.view_names), len(model.head_names), len(classes)).mean(1)
            choices = head_choices(heads, model.head_names)
            pooled.append(choices[model.answering_head])
            guesses.append(pd.DataFrame({name: classes[choice.argmax(1)] for name, choice in choices.items()}))
            # Gathered into blocks large enough to read quickly.
            if number < len(parts) and (rows := sum(map(len, pooled))) >= block_rows(classes):
                yield keys[done : done + rows], np.concatenate(pooled)
                pooled, done = [], done + rows
        yield keys[done:], np.concatenate(pooled)

    write_scores(job.scores.files[0], classes, blocks())
    write_table(job.scores.files[1], pd.concat([pd.DataFrame(), *guesses]).assign(file_path=keys["file_path"].tolist()))
