"""PIM's loss: λb·Lb + λs·Ls + λn·Ln + λc·Lc. Each term is a sum over the maps, for each photo."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from snakeclef.vision.pim.selector import Selection, take
from snakeclef.vision.training.losses import Loss, elal


def block_loss(selection: Selection, targets: Tensor, loss: Loss) -> Tensor:
    """Lb: cross-entropy of the map's mean logits."""
    return loss(selection.logits.mean(1), targets)


def selected_loss(selection: Selection, targets: Tensor, loss: Loss) -> Tensor:
    """Ls: the mean cross-entropy of the kept points."""
    return loss(take(selection.logits, selection.kept), targets[:, None]).mean(1)


def flattening_loss(selection: Selection) -> Tensor:
    """Ln: the mean squared error between the dropped points' tanh(logits) and -1. Zero when none is dropped."""
    errors = (selection.logits.tanh() + 1).square().mean(-1)
    dropped = errors.shape[1] - selection.kept.shape[1]
    return errors.scatter(1, selection.kept, 0).sum(1) / max(1, dropped)


class PimLoss(nn.Module):
    def __init__(self, block: float = 1, selected: float = 0, flattening: float = 5, combiner: float = 1) -> None:
        super().__init__()
        self.block, self.selected, self.flattening, self.combiner = block, selected, flattening, combiner

    def forward(
        self, selections: Sequence[Selection], combined: Tensor | None, targets: Tensor, loss: Loss = elal
    ) -> Tensor:
        """[photos]. combined: the combiner's logits. targets: soft, [photos, classes]."""
        # Lb and Lc are taken even at weight zero, so that every parameter has the gradient that DDP waits for.
        terms = [self.block * block_loss(selection, targets, loss) for selection in selections]
        if self.selected:
            terms += [self.selected * selected_loss(selection, targets, loss) for selection in selections]
        if self.flattening:
            terms += [self.flattening * flattening_loss(selection) for selection in selections]
        if combined is not None:
            terms.append(self.combiner * loss(combined, targets))
        return torch.stack(terms).sum(0)
