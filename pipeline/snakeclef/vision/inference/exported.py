"""An exported network in torch, on the best device. `deploy/onnx_runtime.py` has the same calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from PIL import Image

from snakeclef.config.member import MemberConfig
from snakeclef.config.recipe import HardwareConfig
from snakeclef.stopping import Stop
from snakeclef.vision.data.datasets import unchecked_views
from snakeclef.vision.data.torch_views import cut_views
from snakeclef.vision.distributed import join_world
from snakeclef.vision.inference.forward import chunks, infer
from snakeclef.vision.inference.shared_pass import SharedPass, load_pass
from snakeclef.vision.machine import Machine

FEWER_THAN_WORKERS_REPAY = 16  # photos


@dataclass(frozen=True)
class TorchRuntime:
    config: MemberConfig
    module: SharedPass

    @classmethod
    def load(
        cls, config: MemberConfig, classes: Sequence[str], folders: Sequence[Path], own_blocks: int, locates: bool
    ) -> Self:
        return cls(config, load_pass(config, classes, folders, own_blocks, locates, join_world().device))

    @property
    def is_on_gpu(self) -> bool:
        return join_world().device.type != "cpu"

    def run(
        self, folder: Path, photos: pd.DataFrame, views: Sequence[str], attention: np.ndarray | None,
        stop: Stop, label: str,
    ) -> Iterator[tuple[list[int], np.ndarray, np.ndarray, np.ndarray]]:  # fmt: skip
        """Some rows of `photos` at a time: their outputs [rows, views, ...], and which are unreadable or blank."""
        machine = Machine.of(HardwareConfig(workers=0 if len(photos) < FEWER_THAN_WORKERS_REPAY else None), stop)
        dataset, failed, blank = unchecked_views(folder, photos, self.config, views, attention)
        for chunk, outputs in infer(self.module.predict, dataset, chunks(len(photos)), machine, label):
            yield list(chunk), outputs, failed[list(chunk)], blank[list(chunk)]

    @torch.no_grad()
    def map_of(self, photo: Image.Image, view: str) -> np.ndarray | None:
        """[height, width]: where in that view the network looks."""
        pixels = torch.tensor(cut_views(photo, self.config, [view]), device=self.module.networks[0].mean.device)
        outputs = self.module(pixels)
        return outputs["map"][0, 0].cpu().numpy() if "map" in outputs else None
