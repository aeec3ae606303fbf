"""TensorBoard's events: the learning curve, and a sheet of augmented photos."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from PIL import Image

from snakeclef.environment import variables
from snakeclef.runtime.job import FoldJob
from snakeclef.vision.data.datasets import TrainingDataset

Line = dict[str, float]
TAGS = {
    "loss": "train/loss",
    "lr": "train/learning_rate",
    "held_out_macro_f1": "validation/macro_f1",
    "held_out_accuracy": "validation/accuracy",
}
SHEET_PHOTOS, TILE_SIDE = 16, 160


@contextmanager
def event_log(job: FoldJob, inputs: TrainingDataset, so_far: list[Line], rank: int) -> Iterator[Callable[[Line], None]]:
    """Yield a function that logs a line of the curve. A step is a photo, so curves agree whatever the batch."""
    if rank:
        yield lambda _: None
        return
    # SummaryWriter's thread dies on a full disk, and training would then wait for ever on its queue.
    with variables(CRC32C_SW_MODE="auto"):  # The import would set this for good.
        from tensorboardX import RecordWriter, summary
        from tensorboardX.proto.event_pb2 import Event, SessionLog

    def write(**content: Any) -> None:
        file.write(Event(wall_time=time.time(), **content).SerializeToString())

    def log(*lines: Line) -> None:
        for line in lines:
            for key in TAGS.keys() & line.keys():
                write(step=round(line["epoch"] * len(job.train)), summary=summary.scalar(TAGS[key], line[key]))
        file.flush()

    job.work_folder.mkdir(parents=True, exist_ok=True)
    with closing(RecordWriter(str(job.work_folder / f"events.out.tfevents.{time.time_ns()}"))) as file:
        write(file_version="brain.Event:2")
        # TensorBoard forgets the earlier files, which may go past the checkpoint, and gets the checkpoint's curve.
        write(step=0, session_log=SessionLog(status=SessionLog.START))
        if not job.config.steps.frozen:
            write(step=0, summary=summary.image("train/augmented_photos", _sheet(job, inputs), dataformats="NHWC"))
        log(*so_far)
        yield log


def _sheet(job: FoldJob, inputs: TrainingDataset) -> np.ndarray:
    """uint8 [photos, side, side, 3], as the first epoch has them. Each draw is seeded, so training is not disturbed."""
    rows = np.unique(np.linspace(0, len(job.train) - 1, SHEET_PHOTOS).astype(int))
    tiles = [Image.fromarray(inputs.load(0, row)) for row in rows.tolist()]
    return np.stack([np.asarray(tile.resize((min(TILE_SIDE, tile.width),) * 2)) for tile in tiles])
