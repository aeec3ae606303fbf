"""Combiners turn the kept points, [photos, nodes, width], into logits, [photos, classes]."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from snakeclef.vision.models.backbones import HEAD_STD
from snakeclef.vision.pim.fpn import mix_points

DROPOUT = 0.1


class GraphLayer(nn.Module):
    """Pool the nodes to super-nodes, then convolve over a learned graph plus a gated tanh(q_i - k_j)."""

    def __init__(self, nodes: int, super_nodes: int, width: int) -> None:
        super().__init__()
        self.pool = nn.Linear(nodes, super_nodes, bias=False)
        # Each super-node starts as the mean of a run of nodes. Weights of random sign would cancel what they share.
        runs = torch.arange(nodes) * super_nodes // nodes == torch.arange(super_nodes)[:, None]
        self.pool.weight.data = runs / runs.sum(1, keepdim=True).clamp(min=1)
        self.query, self.key = nn.Linear(width, 1), nn.Linear(width, 1, bias=False)
        self.adjacency = nn.Parameter((torch.eye(super_nodes) + 1) / 100)
        self.gate = nn.Parameter(torch.full((1,), 1e-3))  # not zero, so that q and k learn from the first step
        self.convolution = nn.Linear(width, width)
        # Not BatchNorm, whose result would depend on the micro-batch.
        self.norm = nn.LayerNorm(width)

    def forward(self, nodes: Tensor) -> Tensor:
        """[photos, nodes, width] -> [photos, super-nodes, width]."""
        nodes = mix_points(self.pool.weight, nodes)
        adjacency = self.adjacency + self.gate * torch.tanh(self.query(nodes) - self.key(nodes).mT)
        mixed: Tensor = self.norm((adjacency.mT @ self.convolution(nodes)).float())
        return mixed


class GraphCombiner(nn.Module):
    """A graph layer for each of `ratios`, which give its super-nodes as a share of `nodes`."""

    def __init__(self, nodes: int, width: int, classes: int, ratios: Sequence[float] = (1 / 32,)) -> None:
        super().__init__()
        sizes = [nodes, *(max(1, int(nodes * ratio)) for ratio in ratios)]
        self.layers = nn.Sequential(*(GraphLayer(before, after, width) for before, after in pairwise(sizes)))
        self.pool = nn.Parameter(torch.full((sizes[-1],), 1 / sizes[-1]))
        self.classifier = _classifier(width, classes)

    def forward(self, nodes: Tensor) -> Tensor:
        logits: Tensor = self.classifier((self.pool[:, None] * self.layers(nodes)).sum(1))
        return logits


class SumCombiner(nn.Module):
    """The plain sum, scaled by the number of nodes."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.classifier = _classifier(width, classes)

    def forward(self, nodes: Tensor) -> Tensor:
        logits: Tensor = self.classifier(nodes.mean(1))
        return logits


class MlpCombiner(nn.Module):
    """One layer over all the nodes side by side: nodes x width x classes weights."""

    def __init__(self, nodes: int, width: int, classes: int) -> None:
        super().__init__()
        self.classifier = _classifier(nodes * width, classes)

    def forward(self, nodes: Tensor) -> Tensor:
        # Unscaled, a step on each of so many inputs would move the logits `nodes` times as far as any other head's.
        logits: Tensor = self.classifier(nodes.flatten(1) / nodes.shape[1])
        return logits


def _classifier(width: int, classes: int) -> nn.Module:
    linear = nn.Linear(width, classes)
    nn.init.normal_(linear.weight, std=HEAD_STD)
    return nn.Sequential(nn.Dropout(DROPOUT), linear)
