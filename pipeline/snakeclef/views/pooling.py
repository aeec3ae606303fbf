"""From the logits of each view and head to one row for each photo."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from snakeclef.config.member import ModelConfig
from snakeclef.errors import RunError
from snakeclef.scoring.formula import softmax

EVERY_ROW = slice(None)


def finite_half(logits: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(logits := logits.astype(np.float16)).all():
        advice = "Give a run --set hardware.precision=fp32, or keep identify on the CPU with CUDA_VISIBLE_DEVICES=-1."
        raise RunError(f"{name} gives logits that are not finite. {advice}")
    return logits


@dataclass(frozen=True)
class PooledLogits:
    """Views are averaged as logits, and may be added a few at a time. Heads are averaged as probabilities."""

    model: ModelConfig
    sums: np.ndarray  # [photos, heads, classes]
    views: np.ndarray  # [photos]: how many are in the sum

    @classmethod
    def empty(cls, model: ModelConfig, photos: int, classes: int) -> Self:
        return cls(model, np.zeros((photos, len(model.head_names), classes), np.float32), np.zeros(photos, int))

    @classmethod
    def of(cls, model: ModelConfig, logits: np.ndarray) -> Self:
        pooled = cls.empty(model, len(logits), logits.shape[-1])
        pooled.add(EVERY_ROW, logits)
        return pooled

    def add(self, rows: np.ndarray | slice, logits: np.ndarray) -> None:
        """logits: [rows, views, heads, classes]."""
        self.sums[rows] += logits.sum(1, dtype=np.float32)
        self.views[rows] += logits.shape[1]

    def logits(self, rows: np.ndarray | slice = EVERY_ROW) -> np.ndarray:
        """The member's own: [rows, classes]."""
        return self.by_head(rows)[self.model.predicting_head]

    def by_head(self, rows: np.ndarray | slice = EVERY_ROW) -> dict[str, np.ndarray]:
        """[rows, classes] for each head, for the mean of the k most confident heads, and for the mean of all."""
        logits, names = self.sums[rows] / self.views[rows, None, None].astype(np.float32), self.model.head_names
        choices = {name: logits[:, head] for head, name in enumerate(names)}
        if len(names) == 1:
            return choices
        # The floor keeps the logarithm finite.
        probabilities = softmax(logits.reshape(-1, logits.shape[2])).reshape(logits.shape).clip(min=1e-26)
        most_confident_first = np.argsort(-probabilities.max(2), axis=1, kind="stable")
        sums = np.take_along_axis(probabilities, most_confident_first[..., None], 1).cumsum(1)
        choices |= {f"top-{k}": np.log(sums[:, k - 1] / k) for k in range(1, len(names) + 1)}
        return choices | {"all": choices[f"top-{len(names)}"]}
