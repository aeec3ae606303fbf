"""What a frozen member trains on its cached features: a head in seconds, or the last blocks in the usual loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snakeclef.vision.features import Features
from snakeclef.vision.loading import PhotoFeed, TrainingItems, ViewItems
from snakeclef.vision.losses import create_loss, soft_targets
from snakeclef.vision.task import Task

ITERATIONS = 100
ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class CachedFeed(PhotoFeed):
    def training(self, fill: tuple[int, ...] = ()) -> TrainingItems:
        rows = Features.of(self.task, "centre").rows(self.task.train)
        return TrainingItems(lambda epoch, index: rows[index], self.task.labels(self.task.train).numpy())

    def views(self, photos: pd.DataFrame, views: Sequence[str]) -> ViewItems:
        by_view = [Features.of(self.task, view).rows(photos) for view in views]
        return ViewItems(
            lambda index: np.stack([rows[index] for rows in by_view]), len(views) * self.task.model.size**2
        )


def fit_head(task: Task, device: torch.device) -> dict[str, Tensor]:
    """Penalised logistic regression under the member's loss."""
    cached = Features.of(task, "centre").rows(task.train)
    features = torch.from_numpy(np.stack([cached[index] for index in range(len(task.train))])).to(device)
    labels, classes = task.labels(task.train).to(device), len(task.classes)
    criterion = create_loss(task.model, task.class_sizes.to(device))
    centre, scale = features.mean(0), features.std(0, correction=0).clamp(min=1e-6) * features.shape[1] ** 0.5
    standard = features.sub_(centre).div_(scale)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> float:
        optimiser.zero_grad()
        penalty = task.model.head_penalty / 2 * weight.square().sum() / len(labels)
        penalty.backward()
        total = penalty.item()
        for rows, their_labels in zip(standard.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            loss = criterion(rows @ weight.T + bias, soft_targets(their_labels, classes, 0)).sum() / len(labels)
            loss.backward()
            total += loss.item()
        return total

    optimiser.step(objective)
    with torch.no_grad():
        return {"weight": weight / scale, "bias": bias - (weight / scale) @ centre}
