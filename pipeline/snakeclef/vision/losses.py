"""ELAL, the effective logit adjustment loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def elal_shift(class_sizes: Tensor, beta: float, tau: float) -> Tensor:
    """a_y = τ · log(E_y / Σ E), with E_y = (1 - β^n_y) / (1 - β). class_sizes: [classes].

    A class with no training photo counts as having one, which keeps its shift finite.
    """
    effective = (1 - beta ** class_sizes.double().clamp(min=1)) / (1 - beta)
    return (tau * (effective / effective.sum()).log()).float()


def elal(logits: Tensor, targets: Tensor, shift: Tensor) -> Tensor:
    """Cross-entropy of the shifted logits. logits, soft targets: [..., classes] -> [...]. A zero shift is plain."""
    return -(targets * F.log_softmax(logits.float() + shift, dim=-1)).sum(-1)


def soft_targets(labels: Tensor, classes: int, smoothing: float) -> Tensor:
    """labels: [photos] -> [photos, classes]."""
    targets = torch.full((len(labels), classes), smoothing / classes, device=labels.device)
    return targets.scatter_(1, labels[:, None], 1 - smoothing + smoothing / classes)
