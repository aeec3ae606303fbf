"""The optimiser and its schedule."""

import math

import torch
from timm.optim import create_optimizer_v2, param_groups_layer_decay
from torch import Tensor, nn
from torch.optim import Optimizer

from snakeclef.settings import Model
from snakeclef.vision.backbones import classifier_layers
from snakeclef.vision.machine import Machine
from snakeclef.vision.muon import Muon
from snakeclef.vision.network import Network

TRANSFORMER_LAYER_DECAY = 0.75


def layer_decay(network: Network, model: Model) -> float:
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in network.backbone.modules())
    return model.layer_decay or (1 if has_batch_norm else TRANSFORMER_LAYER_DECAY)


def freeze_slow_layers(network: Network, model: Model) -> None:
    """timm freezes them as it forms its groups."""
    if model.freeze_below:
        decay = layer_decay(network, model)
        param_groups_layer_decay(network.backbone, layer_decay=decay, no_opt_scale=model.freeze_below)


def create_optimisers(network: Network, model: Model, machine: Machine) -> list[Optimizer]:
    """Each parameter that trains is in one of them."""
    freeze_slow_layers(network, model)
    decay = layer_decay(network, model)
    optimiser: Optimizer = create_optimizer_v2(
        network.backbone, "sgd" if model.optimiser == "sgd" else "adamw", lr=0, weight_decay=model.weight_decay,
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
    if model.optimiser != "muon":
        return [optimiser]
    matrices, groups = _hidden_matrices(network.backbone), []
    for group in optimiser.param_groups:
        groups.append({key: group.get(key, 1) for key in ("lr", "lr_scale", "weight_decay")})
        groups[-1]["params"] = [weight for weight in group["params"] if weight in matrices and weight.requires_grad]
        group["params"] = [weight for weight in group["params"] if weight not in matrices]
    return [optimiser, Muon(groups, machine)] if any(group["params"] for group in groups) else [optimiser]


def _hidden_matrices(backbone: nn.Module) -> set[Tensor]:
    """Not the classifier, nor the thin ones of a stem or a depthwise convolution."""
    layers = {module for module in backbone.modules() if isinstance(module, nn.Linear | nn.Conv2d)}
    return {layer.weight for layer in layers - set(classifier_layers(backbone)) if min(layer.weight.shape[:2]) > 3}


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
