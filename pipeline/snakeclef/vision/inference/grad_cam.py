"""Where a network looks, and a picture of it: Grad-CAM for any head, and the points that PIM's selectors keep."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from snakeclef.config.member import ModelConfig
from snakeclef.errors import InputError
from snakeclef.imaging import overlay
from snakeclef.views.pooling import PooledLogits
from snakeclef.vision.models.network import Network
from snakeclef.vision.pim.network import PimNetwork

TILE, GAP, LINE = 288, 8, 26
DIMMED = 0.25


@dataclass(frozen=True)
class Explanation:
    label: int
    probability: float
    heat: np.ndarray  # [size, size], from 0 to 1
    kept: list[np.ndarray]  # for each selector, a mask over its map's [height, width]


def look(network: Network, pixels: np.ndarray, model: ModelConfig) -> Explanation:
    """pixels: uint8 [size, size, 3]."""
    images = network.eval().normalise(torch.tensor(pixels, device=network.mean.device)[None]).requires_grad_()
    kept = []
    if isinstance(network, PimNetwork):
        sources = network.maps(images)
        selections, combined = network.parts(sources)
        heads = network.heads(selections, combined)[0]
        for selection, (height, width) in zip(selections, network.grids, strict=True):
            kept.append(np.isin(np.arange(height * width), selection.kept.cpu()).reshape(height, width))
    else:
        heads, sources = _last_map(network, images)
    probabilities = torch.tensor(PooledLogits.of(model, heads.numpy(force=True)[None, None]).logits()[0]).softmax(0)
    label = int(probabilities.argmax())
    # Softmax ignores what all the logits share, and so should the picture.
    gradients = torch.autograd.grad((heads[:, label] - heads.mean(1)).sum(), sources)
    heat = sum(_grad_cam(*pair, network, len(pixels)) for pair in zip(sources, gradients, strict=True))
    return Explanation(label, float(probabilities[label]), _unit_range(np.asarray(heat)), kept)


def _grad_cam(activations: Tensor, gradients: Tensor, network: Network, size: int) -> np.ndarray:
    """Channels weighted by their mean gradient: [size, size], from 0 to 1."""
    heat = (_as_grid(activations.detach(), network) * _as_grid(gradients, network).mean((0, 1))).sum(2).relu()
    return _unit_range(F.interpolate(heat[None, None], size, mode="bilinear")[0, 0].cpu().numpy())


def _last_map(network: Network, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Logits, and the last map that they depend on. A ViT's head may read its class token alone, so that is the
    map which the last block's attention reads."""
    backbone, attended = network.backbone, []
    if hasattr(backbone, "num_prefix_tokens") and hasattr(backbone, "blocks"):
        with backbone.blocks[-1].norm1.register_forward_hook(lambda _, __, output: attended.append(output)):
            return network(images), attended
    features = backbone.forward_features(images)
    if not isinstance(features, Tensor) or features.ndim != 4:
        raise InputError("Grad-CAM needs a ConvNet, a Swin or a plain ViT; this backbone gives no map.")
    return network.head(features), [features]


def _as_grid(source: Tensor, network: Network) -> Tensor:
    """[1, ...] in the backbone's own layout -> [height, width, channels]."""
    backbone = network.backbone
    if source.ndim == 3:
        patches = source[0, backbone.num_prefix_tokens :]
        return patches.view(round(len(patches) ** 0.5), -1, patches.shape[1])
    is_channels_last = isinstance(network, PimNetwork) or getattr(backbone, "output_fmt", "") == "NHWC"
    return source[0] if is_channels_last else source[0].permute(1, 2, 0)


def _unit_range(heat: np.ndarray) -> np.ndarray:
    return np.asarray(heat / max(float(heat.max()), 1e-30))


def draw_sheet(pixels: np.ndarray, explanation: Explanation, title: str) -> Image.Image:
    photo = Image.fromarray(pixels).resize((TILE, TILE), Image.Resampling.BICUBIC)
    tiles = {"what the model sees": photo, "Grad-CAM": overlay(photo, explanation.heat)}
    for number, kept in enumerate(explanation.kept, 1):
        mask = Image.fromarray(kept).resize(photo.size, Image.Resampling.NEAREST)
        dimmed = photo.point(lambda value: int(DIMMED * value))
        tiles[f"map {number}: {kept.sum():,} of {kept.size:,} points"] = Image.composite(photo, dimmed, mask)

    sheet = Image.new("RGB", (GAP + len(tiles) * (TILE + GAP), TILE + 2 * LINE + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    pen.text((GAP, GAP), title, "black", font)
    for place, (caption, tile) in enumerate(tiles.items()):
        left = GAP + place * (TILE + GAP)
        sheet.paste(tile, (left, LINE + GAP))
        pen.text((left, LINE + GAP + TILE + 3), caption, "black", font)
    return sheet
