"""An exported network in ONNX Runtime, on the CPU. `vision/inference/exported.py` has the same calls for torch."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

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

PHOTOS_A_THREAD = 16  # in one chunk


@dataclass(frozen=True)
class OnnxRuntime:
    """A graph takes one view at a time, so no photo shares an int8 scale with another. Photos run side by side."""

    config: MemberConfig
    session: onnxruntime.InferenceSession
    is_on_gpu = False

    @classmethod
    def load(cls, config: MemberConfig, graph: Path) -> Self:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        # A thread that spins takes the core from one that has a photo of its own.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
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

        def predict_photo(row: int) -> tuple[np.ndarray, bool, bool]:
            if stop.is_due():
                raise Stopped
            theirs = None if attention is None else attention[row]
            load = partial(read_views, folder / paths[row], self.config, views, theirs)
            pixels, failed, blank = views_or_black(load, shape)
            return self.predict(pixels), failed, blank

        size = PHOTOS_A_THREAD * _threads()
        with ThreadPoolExecutor(_threads()) as pool, progress(label, len(paths)) as bar:
            for start in range(0, len(paths), size):
                rows = list(range(start, min(start + size, len(paths))))
                outputs, failed, blank = map(np.stack, zip(*pool.map(predict_photo, rows), strict=True))
                yield rows, outputs, failed, blank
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
