"""Stage 4: each model's logits for the test photos and for its validation photos."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.artifacts import source_digest
from snakeclef.config.recipe import HardwareConfig
from snakeclef.console import duration, say, some
from snakeclef.errors import InputError
from snakeclef.runtime.job import FoldJob
from snakeclef.stopping import Stop
from snakeclef.tables.scores import Block, block_rows, read_scores, write_scores, write_table


@dataclass(frozen=True)
class PredictStage:
    jobs: list[FoldJob]
    hardware: HardwareConfig
    stop: Stop

    @property
    def pending(self) -> list[FoldJob]:
        return [job for job in self.jobs if not job.scores.is_usable()]

    def check_inputs(self) -> None:
        if untrained := [job.name for job in self.jobs if job.pending_steps()]:
            raise InputError(f"Not trained on these settings and photos: {some(untrained)}. Run the train stage first.")


def predict(stage: PredictStage) -> None:
    # Imported here, so that a run with nothing to predict never waits for torch.
    from snakeclef.vision.inference.forward import chunks
    from snakeclef.vision.inference.tta import view_logits
    from snakeclef.vision.machine import Machine

    machine = Machine.of(stage.hardware, stage.stop)
    with stage.stop.listening():
        for job in stage.pending:
            began, photos, views = time.monotonic(), job.to_predict, job.config.tta.view_names
            # Each chunk of photos is a file of its own, so ranks need not talk and a rerun skips what is there.
            folder = _views_folder(job)
            parts = {chunk[0]: folder / f"{chunk[0]:08d}.parquet" for chunk in chunks(len(photos))}
            work = [chunk for chunk in chunks(len(photos)) if not parts[chunk[0]].exists()]
            machine.world.barrier()

            # TTA: every view of every photo goes through the model, and all their logits are stored.
            for chunk, logits in view_logits(job, work, machine):  # [photos, views, heads, classes]
                levels = photos["file_path"].iloc[list(chunk)], views, job.config.model.head_names
                keys = pd.MultiIndex.from_product(levels, names=["file_path", "view", "head"]).to_frame(index=False)
                write_scores(parts[chunk[0]], job.classes, [(keys, logits.reshape(-1, len(job.classes)))])
            machine.world.barrier()

            # The first rank pools the views, and then the heads, into one row of logits for each photo.
            if not machine.world.rank:
                with job.scores.making() as manifest:
                    manifest["seconds"] = seconds = time.monotonic() - began
                    manifest |= machine.feature_time.take()
                    _write_pooled(list(parts.values()), job)
                    _keep_views(folder, job)
                say(f"Predicted {job.name}: {len(photos):,} photos x {len(views)} views in {duration(seconds)}")
            machine.world.barrier()
            if not job.config.is_linear_probe:
                machine.free_memory()


def _views_folder(job: FoldJob) -> Path:
    """The finished one, if another choice of PIM's heads has filled it. Else a draft."""
    scores = job.scores
    others = [replace(scores, manifest_path=path, files=()) for path in scores.folder.glob("*.manifest.json")]
    is_current = not scores.redo_mark.exists() and any(other.state() == "up to date" for other in others)
    finished = scores.folder / "views"
    return finished if is_current and finished.is_dir() else finished.with_name(f".views-{source_digest(costly=True)}")


def _keep_views(folder: Path, job: FoldJob) -> None:
    if folder != (finished := folder.with_name("views")):
        for manifest in job.scores.folder.glob("*.manifest.json"):  # They were pooled from the views that go.
            manifest.unlink()
        shutil.rmtree(finished, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        folder.rename(finished)


def _write_pooled(parts: list[Path], job: FoldJob) -> None:
    """Write the model's logits, and the class that each head, and each way to pool the heads, predicts."""
    from snakeclef.views.pooling import PooledLogits

    model, classes, keys = job.config.model, job.classes, job.to_predict[["file_path"]]
    predictions = [pd.DataFrame()]

    def pooled(part: Path) -> np.ndarray:
        logits = np.concatenate([block for _, block in read_scores(part, classes)])
        shape = len(job.config.tta.view_names), len(model.head_names), len(classes)
        by_head = PooledLogits.of(model, logits.reshape(-1, *shape)).by_head()
        predictions.append(pd.DataFrame({name: classes[theirs.argmax(1)] for name, theirs in by_head.items()}))
        return by_head[model.predicting_head]

    def blocks() -> Iterator[Block]:
        """Of several parts each, since small blocks are slow to read."""
        count, done = 1 + block_rows(classes) * len(parts) // max(1, len(keys)), 0
        for start in range(0, max(1, len(parts)), count):
            logits = np.concatenate([np.empty((0, len(classes)), "f4"), *map(pooled, parts[start : start + count])])
            yield keys[done : (done := done + len(logits))], logits

    write_scores(job.scores.files[0], classes, blocks())
    write_table(job.scores.files[1], pd.concat(predictions).assign(file_path=keys["file_path"].tolist()))
