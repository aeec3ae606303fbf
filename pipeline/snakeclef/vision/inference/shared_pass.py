"""What an export runs on a view, in torch or as an ONNX graph."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn

from snakeclef.config.member import MemberConfig
from snakeclef.vision.models.backbones import classifier_layers
from snakeclef.vision.models.building import CPU
from snakeclef.vision.models.network import Network
from snakeclef.vision.models.timm_patches import MergingBlocks, class_attention, is_plain_vit
from snakeclef.vision.models.weights import load_network
from snakeclef.vision.pim.network import PimNetwork


class SharedPass(nn.Module):
    """One network, or several on one frozen backbone, which differ only in their heads and their last `own_blocks`."""

    def __init__(self, networks: Sequence[Network], own_blocks: int = 0) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList(networks)
        self.own_blocks = own_blocks

    def predict(self, pixels: Tensor) -> Tensor:
        """[photos, networks, heads * classes + width]: the logits, and then the features."""
        first, *others = self.networks
        outputs = self._share(first, others, pixels) if others else [first.look(pixels)]
        return torch.stack([torch.cat([logits.flatten(1), features], 1) for logits, features in outputs], 1)

    def _share(self, first: Network, others: list[Network], pixels: Tensor) -> list[tuple[Tensor, Tensor]]:
        tokens: list[Tensor] = []
        with first.choosing_patches(pixels), ExitStack() as hooks:
            if self.own_blocks:
                fork = first.backbone.blocks[-self.own_blocks]
                hooks.enter_context(fork.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])))
            features = [first.backbone.forward_features(first.normalise(pixels[..., :3]))]
        for backbone in (network.backbone for network in others):
            features.append(backbone.norm(backbone.blocks[-self.own_blocks :](tokens[0])) if tokens else features[0])
        pairs = zip(self.networks, features, strict=True)
        return [(network.head(theirs), network.head(theirs, pre_logits=True)) for network, theirs in pairs]

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        """The `outputs` of `predict`. Where that pass shows it, also a `map` [photos, 1, height, width] of where the
        first network looks: a ViT's class attention, or the activation map (CAM) of the likeliest class."""
        network, backbone = self.networks[0], self.networks[0].backbone
        if isinstance(network, PimNetwork):
            outputs, points = self._predict_watching(network.selectors[-1], pixels)
            return {"outputs": outputs, "map": _class_map(points[1].logits, network.grids[-1])}
        if is_plain_vit(backbone) and not network.patches and not isinstance(backbone.blocks, MergingBlocks):
            with class_attention(backbone) as attention:
                return {"outputs": self.predict(pixels), "map": attention()}
        pools = [module for module in backbone.modules() if isinstance(module, SelectAdaptivePool2d)]
        if not pools:
            return {"outputs": self.predict(pixels)}
        outputs, (pooled, _) = self._predict_watching(pools[-1], pixels)
        pooled = pooled if getattr(backbone, "output_fmt", "") == "NHWC" else pooled.permute(0, 2, 3, 1)
        weight: Any = getattr(classifier_layers(backbone)[-1], "weight", None)
        if weight is None or weight.shape[1] != pooled.shape[3]:  # The head has a hidden layer.
            return {"outputs": outputs}
        return {"outputs": outputs, "map": _class_map(pooled.flatten(1, 2) @ weight.flatten(1).T, pooled.shape[1:3])}

    def _predict_watching(self, layer: nn.Module, pixels: Tensor) -> tuple[Tensor, tuple[Any, Any]]:
        """Also the layer's first input and its output."""
        calls: list[tuple[Any, Any]] = []
        with layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
            return self.predict(pixels), calls[0]


class LocatorPass(SharedPass):
    def predict(self, pixels: Tensor) -> Tensor:
        attention: Tensor = self.networks[0].locate(pixels)
        return attention

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"map": self.predict(pixels)}


def load_pass(
    config: MemberConfig, classes: Sequence[str], folders: Sequence[Path], own_blocks: int, locates: bool,
    device: torch.device = CPU,
) -> SharedPass:  # fmt: skip
    networks = [load_network(config, classes, folder, device) for folder in folders]
    return (LocatorPass if locates else SharedPass)(networks, own_blocks).eval()


def _class_map(logits: Tensor, grid: Sequence[int]) -> Tensor:
    """logits: [photos, points, classes]. Softmax ignores what all of a point's logits share, and so does the map."""
    likeliest = logits.mean(1, keepdim=True).argmax(2, keepdim=True).expand(-1, logits.shape[1], -1)
    return (logits.gather(2, likeliest)[..., 0] - logits.mean(2)).relu().view(-1, 1, *grid)
