"""An exported network in ONNX Runtime, on the CPU. `vision/inference/exported.py` has the same calls for torch."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image

from snakeclef import imaging
from snakeclef.config.member import MemberConfig
from snakeclef.console import progress
from snakeclef.errors import Stopped
from snakeclef.runtime.host import cores
from snakeclef.stopping import Stop
from snakeclef.views.cutting import cut_views, side_to_decode, view_shape, views_or_black

VIEWS_A_THREAD = 32  # in one chunk


@dataclass(frozen=True)
class OnnxRuntime:
    """A graph takes one view at a time. Views run side by side."""

    config: MemberConfig
    session: onnxruntime.InferenceSession
    is_on_gpu = False

    @classmethod
    def load(cls, config: MemberConfig, graph: Path) -> Self:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Threads that each have a view never wait for each other.
        return cls(config, onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]))

    def predict(self, views: np.ndarray, output: str = "") -> np.ndarray:
        """For each view, that output of the graph, or its first."""
        names = [output or self.session.get_outputs()[0].name]
        return np.concatenate([self.session.run(names, {"pixels": view[None]})[0] for view in views])

    def run(
        self, folder: Path, photos: pd.DataFrame, views: Sequence[str], attention: np.ndarray | None,
        stop: Stop, label: str,
    ) -> Iterator[tuple[list[int], np.ndarray, np.ndarray, np.ndarray]]:  # fmt: skip
        """Some rows of `photos` at a time: their outputs [rows, views, ...], and which are unreadable or blank."""
        paths, shape = photos["location"].tolist(), (len(views), *view_shape(self.config))

        def read(row: int) -> tuple[np.ndarray, bool, bool]:
            theirs = None if attention is None else attention[row]
            return views_or_black(partial(read_views, folder / paths[row], self.config, views, theirs), shape)

        def in_time(work: Callable[[Any], Any], item: object) -> Any:
            if stop.is_due():
                raise Stopped
            return work(item)

        size = math.ceil(VIEWS_A_THREAD * _threads() / len(views))
        with ThreadPoolExecutor(_threads()) as pool, progress(label, len(paths)) as bar:
            for start in range(0, len(paths), size):
                rows = list(range(start, min(start + size, len(paths))))
                pixels, failed, blank = zip(*pool.map(partial(in_time, read), rows), strict=True)
                outputs = list(pool.map(partial(in_time, self.predict), np.concatenate(pixels)[:, None]))
                by_photo = np.reshape(outputs, (len(rows), len(views), *outputs[0].shape[1:]))
                yield rows, by_photo, np.array(failed), np.array(blank)
                bar.update(len(rows))

    def map_of(self, photo: Image.Image, view: str) -> np.ndarray | None:
        """[height, width]: where in that view the network looks."""
        if self.session.get_outputs()[-1].name != "map":
            return None
        return np.asarray(self.predict(cut_views(photo, self.config, [view]), "map")[0, 0])


def read_views(path: Path, config: MemberConfig, views: Sequence[str], attention: np.ndarray | None) -> np.ndarray:
    return cut_views(imaging.decode(path.read_bytes(), side_to_decode(config, attention)), config, views, attention)


def _threads() -> int:
    """OMP_NUM_THREADS limits them, as it does torch's."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return (limit.isdecimal() and int(limit)) or cores()
