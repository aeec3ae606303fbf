"""The losses: ELAL (the effective logit adjustment loss), cross-entropy and seesaw."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from snakeclef.config.member import LossConfig

# logits, soft targets: [..., classes] -> [...]
Loss = Callable[[Tensor, Tensor], Tensor]
SEESAW_P, SEESAW_Q = 0.8, 2.0


def create_loss(config: LossConfig, class_sizes: Tensor) -> Loss:
    if config.loss == "seesaw":
        return partial(seesaw, log_sizes=class_sizes.float().clamp(min=1).log())
    return partial(elal, shift=elal_shift(class_sizes, config.beta, config.tau if config.loss == "elal" else 0))


def elal_shift(class_sizes: Tensor, beta: float, tau: float) -> Tensor:
    """a_y = τ · log(E_y / Σ E), with E_y = (1 - β^n_y) / (1 - β). class_sizes: [classes].

    A class with no training photo counts as having one, which keeps its shift finite.
    """
    effective = (1 - beta ** class_sizes.cpu().double().clamp(min=1)) / (1 - beta)  # MPS has no float64
    return (tau * (effective / effective.sum()).log()).float().to(class_sizes.device)


def elal(logits: Tensor, targets: Tensor, shift: Tensor | float = 0) -> Tensor:
    """Cross-entropy of the shifted logits. logits, soft targets: [..., classes] -> [...]. A zero shift is plain."""
    return -(targets * F.log_softmax(logits.float() + shift, dim=-1)).sum(-1)


def seesaw(logits: Tensor, targets: Tensor, log_sizes: Tensor) -> Tensor:
    """For true class i, class j's term in the softmax is scaled by min(1, n_j / n_i)^p · max(1, p_j / p_i)^q.

    A mixed target has two true classes. What label smoothing spreads over the rest is plain cross-entropy.
    """
    logits, targets = torch.broadcast_tensors(logits.float(), targets)
    shares, true = targets.topk(2)
    mitigation = SEESAW_P * (log_sizes - log_sizes[true][..., None]).clamp(max=0)
    compensation = SEESAW_Q * (logits[..., None, :] - logits.gather(-1, true)[..., None]).detach().clamp(min=0)
    losses = -F.log_softmax(logits[..., None, :] + mitigation + compensation, -1).gather(-1, true[..., None])[..., 0]
    spread = targets.amin(-1, keepdim=True) * (targets.shape[-1] > 2)
    return ((shares - spread) * losses).sum(-1) + elal(logits, spread)


def soft_targets(labels: Tensor, classes: int, smoothing: float) -> Tensor:
    """labels: [photos], or a student's [photos, 2, k] class numbers and shares -> [photos, classes]."""
    targets = torch.full((len(labels), classes), smoothing / classes, device=labels.device)
    if labels.ndim == 1:
        return targets.scatter_(1, labels[:, None], 1 - smoothing + smoothing / classes)
    numbers, shares = labels.unbind(1)
    return targets.mul_(shares.sum(1, keepdim=True)).scatter_add_(1, numbers.long(), (1 - smoothing) * shares)
