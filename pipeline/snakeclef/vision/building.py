"""From a member's settings to its network."""

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from snakeclef.errors import InputError
from snakeclef.settings import Model
from snakeclef.vision.backbones import create_backbone
from snakeclef.vision.blocks import suit_attention_to_the_cpu
from snakeclef.vision.network import FittedHead, Network, Predictor, Top
from snakeclef.vision.pim.network import PimNetwork


def create_network(model: Model, classes: int, device: torch.device, load: bool = True) -> Network:
    torch.manual_seed(model.seed)
    if model.head == "pim":
        network: Network = PimNetwork(create_backbone(model, 0, load), model, classes)
    else:
        network = Network(create_backbone(model, classes, load))
    if device.type == "cpu":
        suit_attention_to_the_cpu(network)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def trained_part(network: Network, model: Model) -> Network:
    return Top(network, model.tuned_blocks) if model.tuned_blocks else network


def take_over(network: Network, weights: dict[str, Tensor]) -> None:
    """Load another member's weights, which may be for another size."""
    backbone, ours = network.backbone, network.state_dict()
    if (key := "backbone.pos_embed") in weights and weights[key].ndim == 3:
        grid = backbone.patch_embed.grid_size
        prefix = ours[key].shape[1] - grid[0] * grid[1]
        weights[key] = resample_abs_pos_embed(weights[key], grid, num_prefix_tokens=prefix)
    if misfits := [
        key
        for key in {*ours, *weights}
        if key not in ours or key not in weights or ours[key].shape != weights[key].shape
    ]:
        raise InputError(f"start_from: {min(misfits)} does not carry over. Give both members one size and one head.")
    network.load_state_dict(weights)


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
