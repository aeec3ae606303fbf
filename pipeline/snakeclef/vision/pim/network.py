"""A timm backbone with the plug-in module as its head."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snakeclef.config.member import MemberConfig, ModelConfig
from snakeclef.config.pim import PimConfig
from snakeclef.errors import InputError
from snakeclef.vision.models.network import Network
from snakeclef.vision.pim.combiner import GraphCombiner, MlpCombiner, SumCombiner
from snakeclef.vision.pim.fpn import FPN, Standardiser
from snakeclef.vision.pim.loss import PimLoss
from snakeclef.vision.pim.selector import Selection, Selector
from snakeclef.vision.pim.taps import MAPS, four_maps, pooled_to
from snakeclef.vision.training.losses import Loss

# The paper's cheap setting keeps 256, 128, 64 and 32 of Swin's 2304, 576, 144 and 144 points.
KEPT_SHARES = (1 / 9, 2 / 9, 4 / 9, 2 / 9)
MAX_MLP_WEIGHTS = 10**9
LEAST_SUPER_NODES = 8  # The default ratio would leave small maps a graph of one node.


class PimNetwork(Network):
    def __init__(self, backbone: Any, config: MemberConfig, classes: int, stored: Collection[str] = ()) -> None:
        """`stored` names the weights that will be loaded, if any. Those of 0.1.0 get the module that they fit."""
        super().__init__(backbone)
        is_current = not stored or "standardisers.0.mean" in stored
        pim, shapes = config.model.pim, _survey(backbone, config.model)
        self.max_grid = pim.max_grid
        self.grids = [(height, width) for height, width, _ in shapes]
        channels = [count for _, _, count in shapes]
        keep = kept_counts(pim, [math.prod(grid) for grid in self.grids])

        self.standardisers = nn.ModuleList(Standardiser(count) if is_current else nn.Identity() for count in channels)
        is_mlp = pim.projection == "mlp" or not is_current
        self.fpn = FPN(channels, self.grids, pim.width, pim.enlarge == "learned", is_mlp) if pim.fpn else None
        widths = [pim.width] * MAPS if pim.fpn else channels
        counts = keep if pim.selector else [None] * MAPS
        self.selectors = nn.ModuleList(
            Selector(width, classes, count, hidden_layer=is_current)
            for width, count in zip(widths, counts, strict=True)
        )
        self.combiner = _combiner(pim, sum(keep), classes, LEAST_SUPER_NODES if is_current else 0)
        # Without the FPN the kept points still differ in width.
        needs_widening = self.combiner and not pim.fpn
        self.widen = nn.ModuleList(nn.Linear(width, pim.width) if needs_widening else nn.Identity() for width in widths)
        self.loss = PimLoss(pim.block_loss, pim.selected_loss, pim.flattening_loss, pim.combiner_loss)

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each [photos, height, width, channels]."""
        return [pooled_to(feature_map, self.max_grid) for feature_map in four_maps(self.backbone, images)]

    def parts(self, maps: Sequence[Tensor]) -> tuple[list[Selection], Tensor | None]:
        """Each map's selection, and the combiner's logits."""
        points = [scale(theirs.flatten(1, 2)) for scale, theirs in zip(self.standardisers, maps, strict=True)]
        points = self.fpn(points) if self.fpn else points
        selections = [select(theirs) for select, theirs in zip(self.selectors, points, strict=True)]
        if self.combiner is None:
            return selections, None
        nodes = [widen(selection.features) for widen, selection in zip(self.widen, selections, strict=True)]
        return selections, self.combiner(torch.cat(nodes, 1)).float()

    def forward(self, images: Tensor) -> Tensor:
        return self.heads(*self.parts(self.maps(images)))

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.maps(images)
        return self.heads(*self.parts(maps)), maps[-1].float().mean((1, 2))

    def losses(self, images: Tensor, targets: Tensor, loss: Loss) -> Tensor:
        losses: Tensor = self.loss(*self.parts(self.maps(images)), targets, loss)
        return losses

    @staticmethod
    def heads(selections: Sequence[Selection], combined: Tensor | None) -> Tensor:
        """Logits [photos, heads, classes]: each map's mean, then the combiner's."""
        logits = [selection.logits.mean(1) for selection in selections]
        return torch.stack(logits if combined is None else [*logits, combined], 1)


def kept_counts(pim: PimConfig, points: Sequence[int]) -> list[int]:
    if not pim.selector:
        return list(points)
    if pim.keep is None:
        return [max(1, round(share * count)) for share, count in zip(KEPT_SHARES, points, strict=True)]
    if any(keep > count for keep, count in zip(pim.keep, points, strict=True)):
        raise InputError(
            f"pim.keep = {list(pim.keep)} does not fit: at this size the maps have {list(points)} points. "
            "Lower it, or leave it out to follow the maps."
        )
    return list(pim.keep)


def _combiner(pim: PimConfig, nodes: int, classes: int, least_super_nodes: int) -> nn.Module | None:
    if pim.combiner == "graph":
        # The half guards against rounding down.
        first = max(pim.pooling_ratio, min(1, (least_super_nodes + 0.5) / nodes))
        ratios = [first / 2**layer for layer in range(pim.graph_layers)]
        return GraphCombiner(nodes, pim.width, classes, ratios)
    if pim.combiner == "mlp":
        if (weights := nodes * pim.width * classes) > MAX_MLP_WEIGHTS:
            raise InputError(f"The MLP combiner would have {weights:,} weights. Lower pim.keep or pim.width.")
        return MlpCombiner(nodes, pim.width, classes)
    return SumCombiner(pim.width, classes) if pim.combiner == "sum" else None


def _survey(backbone: Any, model: ModelConfig) -> list[torch.Size]:
    """The maps' shapes, from one pass. What no map depends on is frozen, or DDP would wait for its gradient."""
    try:
        maps = four_maps(backbone.eval(), torch.zeros(1, 3, model.size, model.size))
        if len(maps) != MAPS:
            raise ValueError(f"it has {len(maps)}")
    except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"PIM cannot take four maps from {model.backbone} at size {model.size}: {error}") from None
    reached: set[Any] = set()
    waiting: list[Any] = [feature_map.grad_fn for feature_map in maps]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    used = {node.variable for node in reached if hasattr(node, "variable")}
    for parameter in backbone.train().parameters():
        parameter.requires_grad_(parameter in used)
    return [pooled_to(feature_map, model.pim.max_grid).shape[1:] for feature_map in maps]
