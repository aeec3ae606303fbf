"""The steps that work on cached features: fitting a linear head before fine-tuning, after it, or in its place."""

import torch
from torch import Tensor

from snakeclef.runtime.job import FoldJob
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import CPU, plain_head, restore_whole, set_head
from snakeclef.vision.models.weights import load_weights
from snakeclef.vision.training.feature_cache import FeatureCache
from snakeclef.vision.training.losses import create_loss, soft_targets
from snakeclef.vision.training.results import StepResult

ITERATIONS = 100
ROWS_AT_ONCE = 16_384


def cache_features(job: FoldJob, machine: Machine) -> None:
    FeatureCache.of(job).fill(job.trainable if job.config.steps.frozen else job.train, machine)


def fit_head(job: FoldJob, machine: Machine) -> StepResult | None:
    """Only the first rank's result is stored, so only it fits."""
    if machine.world.rank:
        return None
    steps = job.config.steps
    penalty = steps.head_penalty if steps.frozen else steps.head_first_penalty
    return StepResult(logistic_regression(FeatureCache.of(job), penalty, machine.device))


def retrain_classifier(job: FoldJob, machine: Machine) -> StepResult:
    """cRT, near the fine-tuned head. A head that is more than one linear map stays as it is."""
    tuned, config = job.outputs["fine-tune"], job.config.replace(merge_tokens=False, patches=None)
    network = restore_whole(config, load_weights(tuned.files[0], job.classes.tolist()), len(job.classes), CPU)
    if head := plain_head(network, config.model.size):
        cache = FeatureCache(job, config, config.training_view, trained=tuned)
        cache.fill(job.train, machine)
        if not machine.world.rank:
            head = logistic_regression(cache, config.steps.head_penalty, machine.device, head)
            set_head(network, head, config.model.size)
    inherited = {key: tuned.manifest()[key] for key in ("source", "hardware")}
    return StepResult(network.state_dict(), inherited | {"made_from": tuned.folder.name})


def logistic_regression(
    cache: FeatureCache, l2: float, device: torch.device, start: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Under the member's loss, with a penalty on the weights' distance from `start`, or from 0.

    scikit-learn's has no such anchor and no ELAL, and does not use the GPU.
    """
    job, loss_config = cache.job, cache.config.criterion
    features = torch.from_numpy(cache.rows(job.train).stacked()).to(device)
    labels, sizes = (torch.tensor(values, device=device) for values in (job.targets, job.class_sizes))
    # Seesaw has no minimum to find. Half of ELAL's shift leaves about as much of the class frequencies in the logits.
    if loss_config.loss == "seesaw":
        loss_config = loss_config.model_copy(update={"loss": "elal", "tau": 0.5})
    criterion, classes = create_loss(loss_config, sizes), len(sizes)
    # A class with no photo stays as it starts. Fitted, it would sink without limit and veto the other folds' votes.
    left_out = -1e4 * (sizes == 0)
    centre, scale = features.mean(0), features.std(0, correction=0).clamp(min=1e-6) * features.shape[1] ** 0.5
    standard = features.sub_(centre).div_(scale)
    start = start or {"weight": features.new_zeros(classes, features.shape[1]), "bias": features.new_zeros(classes)}
    start = {name: tensor.to(device) for name, tensor in start.items()}
    anchor = start["weight"] * scale
    weight, bias = anchor.clone().requires_grad_(), (start["bias"] + start["weight"] @ centre).requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> float:
        optimiser.zero_grad()
        penalty = l2 / 2 * (weight - anchor).square().sum() / len(labels)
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
