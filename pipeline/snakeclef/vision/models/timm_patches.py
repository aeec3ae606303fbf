"""Changes to timm's blocks that keep their maths and their weights' names, and save time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

MERGE_DEPTH = 2 / 3  # Merging tokens earlier saves more, and moves the logits more.


def _add_branch(tokens: Tensor, rows: Tensor | None, scale: Tensor, *layers: nn.Module) -> Tensor:
    """tokens: [photos, tokens, width]. The branch is added, times `scale`, to `rows` of them; None for all."""
    branch = tokens if rows is None else tokens.index_select(0, rows)
    for layer in layers:
        branch = layer(branch)
    if rows is None:
        return tokens.addcmul(branch, scale)
    return tokens.index_add(0, rows, branch.to(tokens.dtype) * scale)


class SkippingBlock(Block):
    """It leaves out the work that stochastic depth would throw away."""

    add_branch: Callable[..., Tensor]

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not self.training:
            return super().forward(x, *arguments, **options)
        x = self._add(x, self.drop_path1, self.norm1, self.attn, self.ls1)
        return self._add(x, self.drop_path2, self.norm2, self.mlp, self.ls2)

    def _add(self, tokens: Tensor, drop_path: nn.Module, *layers: nn.Module) -> Tensor:
        keep = 1 - getattr(drop_path, "drop_prob", 0)
        # Drawn on the host, which must know the count, and by torch, whose generator checkpointing rewinds.
        kept = np.flatnonzero(torch.empty(len(tokens)).bernoulli_(keep).numpy()) if keep < 1 else range(len(tokens))
        # With none kept, one photo goes through with no weight, since DDP waits for every gradient.
        scale = tokens.new_full((), 1 / keep if len(kept) else 0)
        if len(kept) == len(tokens):
            return self.add_branch(tokens, None, scale, *layers)
        rows = torch.as_tensor(kept if len(kept) else [0]).to(tokens.device, non_blocking=True)
        return self.add_branch(tokens, rows, scale, *layers)


def skip_dropped_work(backbone: nn.Module, compiled: bool) -> bool:
    """Return whether the backbone has such blocks. If `compiled`, their branches are, for any count of rows."""
    blocks = [module for module in backbone.modules() if type(module) in (Block, SkippingBlock)]
    if compiled:  # two branches; all, some or one of the rows; frozen or not; each phase
        torch._dynamo.config.cache_size_limit = 64
    add_branch = torch.compile(_add_branch) if compiled else _add_branch
    for block in blocks:
        block.__class__ = SkippingBlock
        block.add_branch = add_branch  # type: ignore[assignment]
    return bool(blocks)


class ClassTokenBlock(Block):
    """A last block for prediction, where the head reads the class token alone."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
        x = x[:, :1] + self.ls1(self.attn(self.norm1(x), attn_mask=attn_mask)[:, :1])
        return torch.add(x, self.ls2(self.mlp(self.norm2(x))))


def skip_unread_tokens(backbone: Any) -> None:
    if type(backbone) is VisionTransformer and backbone.global_pool == "token" and type(backbone.blocks[-1]) is Block:
        backbone.blocks[-1].__class__ = ClassTokenBlock


def suit_attention_to_the_cpu(network: nn.Module) -> None:
    """With bf16 but no AMX, torch's fused attention takes three times as long as two matrix products."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]
        if type(module) is Attention:
            module.qkv.register_forward_hook(partial(_lay_out_by_head, module.num_heads))


def _lay_out_by_head(heads: int, _layer: nn.Module, _inputs: object, qkv: Tensor) -> Tensor:
    """One copy, after which timm's own reshape and permute give contiguous queries, keys and values."""
    return qkv.view(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4).contiguous().permute(1, 3, 0, 2, 4)


class MergingBlocks(nn.Sequential):
    """Token merging (ToMe) for prediction, in one step: late in a ViT, half of the patches join another."""

    prefix: int  # class and register tokens, which are left alone

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad:  # Grad-CAM needs each patch in its place
            return super().forward(input)  # type: ignore[no-untyped-call, no-any-return]
        tokens, blocks, split = input, list(self), int(MERGE_DEPTH * len(self))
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
