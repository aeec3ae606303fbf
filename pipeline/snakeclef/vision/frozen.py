"""What is trained on cached features: a head in seconds, or a frozen member's last blocks in the usual loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snakeclef.vision.features import Features
from snakeclef.vision.loading import PhotoFeed, TrainingItems, ViewItems
from snakeclef.vision.losses import create_loss, soft_targets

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


def fit_head(source: Features, device: torch.device, start: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Logistic regression under the member's loss, with a penalty on the weights' distance from `start`, or from 0."""
    task = source.task
    features = torch.from_numpy(source.rows(task.train).stacked()).to(device)
    labels, classes = task.labels(task.train).to(device), len(task.classes)
    # Seesaw has no minimum to find. Half of ELAL's shift leaves about as much of the class frequencies in the logits.
    model = task.model.model_copy(update={"loss": "elal", "tau": 0.5}) if task.model.loss == "seesaw" else task.model
    criterion = create_loss(model, task.class_sizes.to(device))
    # A class with no photo stays as it starts. Fitted, it would sink without limit and veto the other folds' votes.
    left_out = -1e4 * (task.class_sizes.to(device) == 0)
    centre, scale = features.mean(0), features.std(0, correction=0).clamp(min=1e-6) * features.shape[1] ** 0.5
    standard = features.sub_(centre).div_(scale)
    start = start or {"weight": features.new_zeros(classes, features.shape[1]), "bias": features.new_zeros(classes)}
    anchor = start["weight"] * scale
    weight, bias = anchor.clone().requires_grad_(), (start["bias"] + start["weight"] @ centre).requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> float:
        optimiser.zero_grad()
        penalty = model.head_penalty / 2 * (weight - anchor).square().sum() / len(labels)
        penalty.backward()
        total = penalty.item()
        for rows, their_labels in zip(standard.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            logits = rows @ weight.T + (bias + left_out)
            loss = criterion(logits, soft_targets(their_labels, classes, 0)).sum() / len(labels)
            loss.backward()
            total += loss.item()
        return float(total)

    optimiser.step(objective)
    with torch.no_grad():
        return {"weight": weight / scale, "bias": bias - (weight / scale) @ centre}
