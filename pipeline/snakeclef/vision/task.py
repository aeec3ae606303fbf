"""One model to train, as the stages hand it over."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from snakeclef.members import Model


@dataclass(frozen=True)
class Task:
    member: str
    name: str  # the member and its fold
    model: Model
    classes: pd.Index
    data: Path
    cache: Path
    start_digest: str  # of the local checkpoint, if any
    start: Path | None  # the weights of the member that this one starts from
    train: pd.DataFrame  # rows of the photo table
    held_out: pd.DataFrame

    @property
    def probe(self) -> "Task | None":
        return replace(self, model=self.model.probe) if self.model.probe else None

    def labels(self, photos: pd.DataFrame) -> Tensor:
        return torch.tensor(self.classes.get_indexer(pd.Index(photos["class_id"])))

    @cached_property
    def class_sizes(self) -> Tensor:
        return self.labels(self.train).bincount(minlength=len(self.classes))
