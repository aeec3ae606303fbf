"""The optimiser and its schedule."""

import math

import torch
from timm.models import group_parameters
from timm.optim import create_optimizer_v2, param_groups_layer_decay
from torch import nn
from torch.optim import Optimizer

from snakeclef.members import Model
from snakeclef.vision.network import Network

# The usual layer decay for ViT-B, whose first layer is this many steps below its head.
USUAL_LAYER_DECAY, USUAL_DEPTH = 0.75, 13


def layer_decay(network: Network, model: Model, by_depth: bool = True) -> float:
    """By default a deeper backbone decays more slowly, so that its first layer has the same rate as ViT-B's."""
    backbone = network.backbone
    if model.layer_decay:
        return model.layer_decay
    if any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules()):
        return 1
    if not (by_depth and hasattr(backbone, "group_matcher")):
        return USUAL_LAYER_DECAY
    depth = len(group_parameters(backbone, backbone.group_matcher(coarse=False))) - 1
    return float(USUAL_LAYER_DECAY ** (USUAL_DEPTH / max(depth, USUAL_DEPTH)))


def freeze_slow_layers(network: Network, model: Model) -> None:
    """timm freezes them as it forms its groups."""
    if model.freeze_below:
        decay = layer_decay(network, model)
        param_groups_layer_decay(network.backbone, layer_decay=decay, no_opt_scale=model.freeze_below)


def create_optimiser(network: Network, model: Model) -> Optimizer:
    freeze_slow_layers(network, model)
    decay = layer_decay(network, model)
    optimiser: Optimizer = create_optimizer_v2(
        network.backbone, model.optimiser, lr=0, weight_decay=model.weight_decay,
        layer_decay=decay if decay < 1 else None, fused=True,
    )  # fmt: skip
    # The plug-in module, which stands above the backbone's last layer.
    added = [parameter for name, parameter in network.named_parameters() if not name.startswith("backbone.")]
    for decays in (True, False):
        if theirs := [parameter for parameter in added if (parameter.ndim > 1) == decays]:
            decay = model.weight_decay * decays
            optimiser.add_param_group({"params": theirs, "weight_decay": decay, "lr_scale": model.pim.lr_scale})
    if model.optimiser == "sgd":
        # Fused SGD leaves its momentum uninitialised if the first step is skipped.
        for parameter in (parameter for group in optimiser.param_groups for parameter in group["params"]):
            optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimiser


def learning_rate(model: Model, total_batch: int, progress: float) -> float:
    """A linear warm-up, then a cosine. `progress` runs from 0 to 1."""
    peak = model.base_lr * total_batch / 256
    if progress < model.warmup:
        return peak * progress / model.warmup
    cosine = (1 + math.cos(math.pi * (progress - model.warmup) / (1 - model.warmup))) / 2
    return model.min_lr + (peak - model.min_lr) * cosine


def set_learning_rate(optimiser: Optimizer, rate: float) -> None:
    """timm keeps layer decay as `lr_scale`, which torch ignores."""
    for group in optimiser.param_groups:
        group["lr"] = rate * group.get("lr_scale", 1)
