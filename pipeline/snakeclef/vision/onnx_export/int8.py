"""A backbone's linear layers in int8, for an ONNX graph.

DINOv2 has activations a hundred times the usual, in a few channels and a few tokens. So each channel's range is shared
with the weights (SmoothQuant), each token has a scale of its own, and the layers that would still lose most stay float.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.layers import Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from snakeclef.vision.inference.shared_pass import SharedPass
from snakeclef.vision.models.backbones import classifier_layers
from snakeclef.vision.models.timm_patches import ClassTokenBlock

# Without VNNI, x86 adds two products in 16 bits. 2 * 255 * 64 fits, so no sum saturates.
LARGEST_WEIGHT = 64
FLOAT_SHARE = 0.05  # of the linear layers' work and of their weights
# The level that stands for 0, and SmoothQuant's strength. After GELU few inputs are negative, and a channel that was
# quiet in the calibration may fire on a new photo.
CENTRED, AFTER_GELU = (128, 0.5), (48, 0.25)
ONE_SIDED = 0.4  # Such inputs are never more negative than this share of a usual channel's highest.
SAMPLED_TOKENS = 128  # of a view
DAMPING = 0.3  # far above GPTQ's, since the sample is small
TINY = 1e-6


class Int8Linear(nn.Module):
    """It runs only in the graph. In torch, `simulate` gives its results."""

    smoothing: Tensor
    weight_int8: Tensor
    weight_scale: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear, lowest: Tensor, highest: Tensor, sample: Tensor) -> None:
        """Of the layer's inputs. lowest, highest: [channels]. sample: [tokens, channels]."""
        super().__init__()
        weight, largest = layer.weight.detach(), torch.maximum(highest, -lowest)
        is_one_sided = -lowest.min() < ONE_SIDED * highest.median()
        self.zero_point, strength = AFTER_GELU if is_one_sided else CENTRED
        smoothing = (weight.abs().amax(0).clamp(min=TINY) / largest.clamp(min=TINY)) ** strength
        scale = (weight / smoothing).abs().amax(1).clamp(min=TINY) / LARGEST_WEIGHT
        mean = sample.mean(0)
        rounded = _round_by_gptq(weight / smoothing / scale[:, None], (sample - mean) * smoothing)
        # The bias takes up the mean error of rounding.
        bias = (weight - rounded * smoothing * scale[:, None]) @ mean
        self.register_buffer("smoothing", smoothing)
        self.register_buffer("weight_int8", rounded.T.to(torch.int8).contiguous())
        self.register_buffer("weight_scale", scale)
        self.register_buffer("bias", bias if layer.bias is None else bias + layer.bias.detach())

    def forward(self, inputs: Tensor) -> Tensor:
        return self._around(self._product, inputs)

    def simulate(self, inputs: Tensor) -> Tensor:
        weight = self.weight_int8 * self.weight_scale
        return self._around(lambda tokens, steps: (tokens / steps[:, None]).round() @ weight, inputs)

    def _around(self, product: Callable[[Tensor, Tensor], Tensor], inputs: Tensor) -> Tensor:
        tokens = inputs.reshape(-1, inputs.shape[-1]) * self.smoothing
        steps = torch.maximum(tokens.amax(1) / (255 - self.zero_point), tokens.amin(1) / -self.zero_point)
        steps = steps + TINY / 255
        return (product(tokens, steps) * steps[:, None] + self.bias).view(*inputs.shape[:-1], -1)

    def _product(self, tokens: Tensor, steps: Tensor) -> Tensor:
        """tokens: [tokens, channels]. The result is in units of `steps`, [tokens]."""
        operator, zero = torch.onnx.ops.symbolic, torch.tensor(self.zero_point, dtype=torch.uint8)
        operands = [tokens, steps, zero.repeat(len(tokens))]
        levels = operator("QuantizeLinear", operands, {"axis": 0}, dtype=torch.uint8, shape=tokens.shape)
        operands = [levels, self.weight_int8, torch.tensor(1.0), self.weight_scale, zero]
        shape = len(tokens), len(self.bias)
        return operator("com.microsoft::MatMulIntegerToFloat", operands, dtype=torch.float32, shape=shape, version=1)


def _round_by_gptq(weight: Tensor, sample: Tensor) -> Tensor:
    """Later channels make up for each one's error of rounding. weight: [outputs, channels]."""
    hessian = sample.T @ sample
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + TINY)
    lower = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian))).contiguous()
    rounded = weight.T.clone(memory_format=torch.contiguous_format)
    errors = torch.empty_like(rounded)
    for channel, shares in enumerate(lower):
        wanted = rounded[channel] - shares[:channel] @ errors[:channel]
        rounded[channel] = wanted.round().clamp(-LARGEST_WEIGHT, LARGEST_WEIGHT)
        errors[channel] = (wanted - rounded[channel]) / shares[channel]
    return rounded.T


class HalfLinear(nn.Module):
    """It computes in float32, from weights that are stored in half the room."""

    weight_half: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("weight_half", layer.weight.detach().T.half().contiguous())
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        product = inputs @ self.weight_half.float()
        return product if self.bias is None else product + self.bias

    @property
    def weight(self) -> Tensor:
        """Some backbones, such as EVA, multiply by it themselves."""
        return self.weight_half.float().T


def quantise(module: SharedPass, views: np.ndarray | None) -> int:
    """Replace layers, by what they do to these views. With none, all stay float. Return how many are int8."""
    heads = {layer for network in module.networks for layer in classifier_layers(network.backbone)}
    backbones = [layer for network in module.networks for layer in network.backbone.modules()]
    layers = [layer for layer in backbones if type(layer) is nn.Linear and layer not in heads]
    int8 = {} if views is None else _choose(module, layers, torch.tensor(views))
    for name, child in list(module.named_modules()):
        if isinstance(child, nn.Linear) and child in layers:
            module.set_submodule(name, int8.get(child) or HalfLinear(child))
    for block in backbones:
        if isinstance(block, ClassTokenBlock):  # It drops the other tokens only after the projection.
            block.get_submodule("attn.proj").register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
        if isinstance(block, Block) and type(block.mlp) is Mlp and getattr(block.attn, "gate", None) is None:
            _fold_scales(block)
    return len(int8)


def _fold_scales(block: Any) -> None:
    """Smoothing moves into the norm before a layer, and LayerScale into the layer. Each saves a product."""
    for norm, layer in ((block.norm1, getattr(block.attn, "qkv", None)), (block.norm2, block.mlp.fc1)):
        if isinstance(layer, Int8Linear) and isinstance(norm, nn.LayerNorm) and norm.elementwise_affine:
            for parameter in norm.parameters():
                parameter.data *= layer.smoothing
            layer.smoothing = torch.ones(())  # The exporter drops a product with 1.
    for layer, name in ((getattr(block.attn, "proj", None), "ls1"), (block.mlp.fc2, "ls2")):
        if isinstance(layer, Int8Linear) and (gamma := getattr(getattr(block, name), "gamma", None)) is not None:
            layer.weight_scale *= gamma
            layer.bias *= gamma
            setattr(block, name, nn.Identity())


def _choose(module: SharedPass, layers: list[nn.Linear], pixels: Tensor) -> dict[nn.Linear, Int8Linear]:
    inputs: dict[nn.Linear, list[tuple[Tensor, ...]]] = defaultdict(list)  # for each view: lowest, highest, sample
    work: dict[nn.Linear, int] = {}
    generator = torch.Generator().manual_seed(0)

    def record(layer: nn.Linear, given: tuple[Tensor], _output: Tensor) -> None:
        tokens = given[0].reshape(-1, layer.in_features)
        sample = tokens[torch.randperm(len(tokens), generator=generator)[:SAMPLED_TOKENS]].bfloat16()
        inputs[layer].append((*tokens.aminmax(dim=0), sample))
        work[layer] = len(tokens) * layer.weight.numel()

    with torch.no_grad(), _watching(layers, record):
        for view in pixels:
            module.predict(view[None])
    int8 = {}
    for layer, by_view in inputs.items():
        lowest, highest, sample = map(torch.vstack, zip(*by_view, strict=True))
        int8[layer] = Int8Linear(layer, lowest.amin(0), highest.amax(0), sample.float())

    harm = _harm(module, int8, pixels[: len(pixels) // 4 + 1]) if int8 else {}
    weights, all_work = sum(layer.weight.numel() for layer in work), sum(work.values())
    costs = {layer: (work[layer] / all_work + layer.weight.numel() / weights) / 2 for layer in work}
    spent = 0.0
    for layer in sorted(int8, key=lambda layer: -harm[layer] / costs[layer]):
        if spent + costs[layer] <= FLOAT_SHARE:
            spent += costs[layer]
            del int8[layer]
    return int8


def _harm(module: SharedPass, int8: dict[nn.Linear, Int8Linear], pixels: Tensor) -> dict[nn.Linear, float]:
    """To first order, the squared error that each layer alone would give a random projection of the outputs."""
    harm, generator = dict.fromkeys(int8, 0.0), torch.Generator().manual_seed(0)

    def add(layer: nn.Linear, error: Tensor, gradient: Tensor) -> None:
        harm[layer] += float((error * gradient).square().sum())

    def compare(layer: nn.Linear, given: tuple[Tensor], output: Tensor) -> Tensor:
        error = int8[layer].simulate(given[0].detach()) - output.detach()
        probe = torch.zeros_like(output, requires_grad=True)
        probe.register_hook(partial(add, layer, error))
        return output + probe

    module.requires_grad_(False)
    with _watching(list(int8), compare):
        for view in pixels:
            outputs = module.predict(view[None])
            outputs.backward(torch.randn(outputs.shape, generator=generator))
    return harm


def _watching(layers: list[nn.Linear], hook: Callable[..., Tensor | None]) -> ExitStack:
    hooks = ExitStack()
    for layer in layers:
        hooks.enter_context(layer.register_forward_hook(hook, prepend=True))  # before any that reshapes the output
    return hooks
