"""From a member's settings to its network."""

import torch
from torch import Tensor

from snakeclef.settings import Model
from snakeclef.vision.backbones import create_backbone
from snakeclef.vision.network import FittedHead, Network, Predictor, Top
from snakeclef.vision.pim.network import PimNetwork


def create_network(model: Model, classes: int, device: torch.device, load: bool = True) -> Network:
    torch.manual_seed(model.seed)
    if model.head == "pim":
        network: Network = PimNetwork(create_backbone(model, 0, load), model, classes)
    else:
        network = Network(create_backbone(model, classes, load))
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def trained_part(network: Network, model: Model) -> Network:
    return Top(network, model.tuned_blocks) if model.tuned_blocks else network


def restore(model: Model, weights: dict[str, Tensor], classes: int, device: torch.device) -> Predictor:
    """What was trained, from its stored weights. It needs no download."""
    predictor: Network | FittedHead
    if model.fits_head_only:
        predictor = FittedHead(weights["weight"].shape[1], classes, device=device)
    else:
        predictor = trained_part(create_network(model, classes, device, load=False), model)
    predictor.load_state_dict(weights)
    return predictor


def restore_whole(model: Model, weights: dict[str, Tensor], classes: int, device: torch.device) -> Network:
    """From pixels to logits. A frozen member stores only what it trained, so its backbone is loaded again."""
    network = create_network(model, classes, device, load=model.frozen)
    if model.fits_head_only:
        classifier = network.backbone.get_classifier()
        classifier.load_state_dict({"weight": weights["weight"].view_as(classifier.weight), "bias": weights["bias"]})
    else:
        network.load_state_dict(weights, strict=not model.frozen)
    return network
