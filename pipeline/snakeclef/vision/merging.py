"""Token merging (ToMe) for prediction, in one step: late in a ViT, half of the patches join another."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

DEPTH = 2 / 3  # Merging earlier saves more, and moves the logits more.


class MergingBlocks(nn.Sequential):
    prefix: int  # class and register tokens, which are left alone

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad:  # Grad-CAM needs each patch in its place
            return super().forward(input)  # type: ignore[no-untyped-call, no-any-return]
        tokens, blocks, split = input, list(self), int(DEPTH * len(self))
        for block in blocks[:split]:
            tokens = block(tokens)
        first, staying, leaving = tokens[:, : self.prefix], tokens[:, self.prefix :: 2], tokens[:, self.prefix + 1 :: 2]
        likeness = leaving @ F.normalize(staying, dim=2).mT
        nearest = likeness.argmax(2, keepdim=True)
        # A product, since scatter_add on a GPU sums in a different order each time.
        with torch.autocast(tokens.device.type, enabled=False):
            joins = torch.zeros_like(likeness, dtype=tokens.dtype).scatter_(2, nearest, 1).mT
            sizes = 1 + joins.sum(2)  # [photos, staying]
            tokens = torch.cat([first, (staying + joins @ leaving) / sizes[..., None]], 1)
        # A merged token draws the attention of all the patches in it.
        bias = F.pad(sizes.log(), (self.prefix, 0))[:, None, None].to(likeness.dtype)
        for block in blocks[split:]:
            tokens = block(tokens, attn_mask=bias)
        if tokens.shape[1] == 1:  # only the class token is read
            return tokens
        # A mean over the patches must count it as often, too.
        return torch.cat([tokens, tokens[:, self.prefix :].take_along_dim(nearest, 1)], 1)


def merge_tokens(backbone: Any) -> None:
    if type(backbone) is VisionTransformer and all(isinstance(block, Block) for block in backbone.blocks):
        backbone.blocks.__class__ = MergingBlocks
        backbone.blocks.prefix = backbone.num_prefix_tokens  # type: ignore[assignment]
