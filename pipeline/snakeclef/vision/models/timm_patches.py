"""Every change to timm's blocks. Each leaves a block as it is unless it is just the one that it was written for."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from snakeclef.errors import InputError
from snakeclef.runtime.host import has_bf16_cpu

# The layers of timm's classes, and the arguments of their `forward`, as the changes here expect them.
LAYERS: dict[type[nn.Module], set[str]] = {
    Block: {"norm1", "attn", "ls1", "drop_path1", "norm2", "mlp", "ls2", "drop_path2"},
    Attention: {"qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"},
}
ARGUMENTS = ["self", "x", "attn_mask", "is_causal"]
MERGE_DEPTH = 2 / 3  # Merging tokens earlier saves more, and moves the logits more.


def _is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    layers, arguments = dict(module.named_children()), inspect.signature(kind.forward).parameters
    return type(module) is kind and set(layers) == LAYERS[kind] and list(arguments) == ARGUMENTS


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

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if not self.training or attn_mask is not None or is_causal:
            return super().forward(x, attn_mask, is_causal)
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
        rows = torch.as_tensor(kept if len(kept) else [0]).to(tokens.device, non_blocking=tokens.is_cuda)
        return self.add_branch(tokens, rows, scale, *layers)


def skip_dropped_work(backbone: nn.Module, compiled: Callable[..., Callable[..., Tensor]] | None) -> bool:
    """Return whether the backbone has such blocks. `compiled` compiles their branches, for any count of rows."""
    blocks = [module for module in backbone.modules() if type(module) is SkippingBlock or _is_stock(module, Block)]
    add_branch = compiled(_add_branch) if compiled else _add_branch
    for block in blocks:
        block.__class__ = SkippingBlock
        block.add_branch = add_branch  # type: ignore[assignment]
    return bool(blocks)


class ClassTokenBlock(Block):
    """A last block for prediction, where the head reads the class token alone."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        x = x[:, :1] + self.ls1(self.attn(self.norm1(x), attn_mask=attn_mask, is_causal=is_causal)[:, :1])
        return torch.add(x, self.ls2(self.mlp(self.norm2(x))))


def suit_attention_to_the_cpu(network: nn.Module) -> None:
    """With bf16 but no AMX, torch's fused attention takes three times as long as two matrix products."""
    if not has_bf16_cpu() or has_bf16_cpu("amx_bf16"):
        return
    for module in network.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]
        if isinstance(module, Attention) and _is_stock(module, Attention):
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
        similarity = leaving @ F.normalize(staying, dim=2).mT
        nearest = similarity.argmax(2, keepdim=True)
        # A product, since scatter_add on a GPU sums in a different order each time.
        with torch.autocast(tokens.device.type, enabled=False):
            joins = torch.zeros_like(similarity, dtype=tokens.dtype).scatter_(2, nearest, 1).mT
            sizes = 1 + joins.sum(2)  # [photos, staying]
            tokens = torch.cat([first, (staying + joins @ leaving) / sizes[..., None]], 1)
        # A merged token draws the attention of all the patches in it.
        bias = F.pad(sizes.log(), (self.prefix, 0))[:, None, None].to(similarity.dtype)
        for block in blocks[split:]:
            tokens = block(tokens, attn_mask=bias)
        if tokens.shape[1] == 1:  # only the class token is read
            return tokens
        # A mean over the patches must count it as often, too.
        return torch.cat([tokens, tokens[:, self.prefix :].take_along_dim(nearest, 1)], 1)


def speed_up_prediction(backbone: Any, merge_tokens: bool) -> None:
    """For a plain ViT with a linear head."""
    if type(backbone) is not VisionTransformer or not all(_is_stock(block, Block) for block in backbone.blocks):
        return
    if backbone.global_pool == "token":
        backbone.blocks[-1].__class__ = ClassTokenBlock
    if merge_tokens:
        backbone.blocks.__class__ = MergingBlocks
        backbone.blocks.prefix = backbone.num_prefix_tokens  # type: ignore[assignment]


def is_plain_vit(backbone: Any) -> bool:
    is_plain = type(backbone) is VisionTransformer and backbone.cls_token is not None
    # A hybrid's `patch_size` is not in the photo's pixels.
    is_plain = is_plain and type(backbone.patch_embed) is PatchEmbed
    return is_plain and all(hasattr(getattr(block, "attn", None), "qkv") for block in backbone.blocks)


def require_plain_vit(backbone: Any, setting: str) -> None:
    if not is_plain_vit(backbone):
        raise InputError(f"{setting} needs a plain ViT with a class token, such as DINOv2.")


def keeping_patches(backbone: Any, attention: Tensor, count: int) -> RemovableHandle:
    """Within this context the blocks get only the `count` most attended patches. attention: [photos, size, size]."""
    by_patch = F.avg_pool2d(attention[:, None].float(), backbone.patch_embed.patch_size).flatten(1)
    # A stable sort, since topk breaks ties differently on each device.
    kept, first = by_patch.argsort(dim=1, descending=True, stable=True)[:, :count, None], backbone.num_prefix_tokens

    def select(_layer: nn.Module, _inputs: object, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, :first], tokens[:, first:].take_along_dim(kept, 1)], 1)

    return backbone.patch_drop.register_forward_hook(select)  # type: ignore[no-any-return]


@contextmanager
def class_attention(backbone: Any) -> Iterator[Callable[[], Tensor]]:
    """After a pass inside this block, the function gives what the class token attends to in the last two blocks:
    [photos, 1, side, side], summing to 1."""
    weights, grid = [], backbone.patch_embed.grid_size

    def attend(layer: Any, _qkv: nn.Module, _inputs: object, qkv: Tensor) -> None:
        queries, keys, _ = qkv.reshape(*qkv.shape[:2], 3, layer.num_heads, -1).unbind(2)
        scores = (layer.q_norm(queries[:, :1]).float() * layer.k_norm(keys)).sum(3) * layer.scale
        weights.append(scores.softmax(1)[:, backbone.num_prefix_tokens :].sum(2))

    with ExitStack() as hooks:
        for block in backbone.blocks[-2:]:
            hooks.enter_context(block.attn.qkv.register_forward_hook(partial(attend, block.attn)))
        yield lambda: F.normalize(torch.stack(weights).sum(0), p=1).unflatten(1, (1, *grid))


def last_blocks(backbone: Any, count: int) -> Any:
    if type(backbone) is not VisionTransformer or count > len(backbone.blocks):
        raise InputError(f"tuned_blocks = {count} needs a plain ViT with that many blocks. Set it to 0.")
    return backbone.blocks[-count:]


def keep_last_blocks(backbone: Any, count: int) -> None:
    """Drop the embedding and the earlier blocks, whose output is cached."""
    backbone.blocks = last_blocks(backbone, count)
    for name in ("patch_embed", "pos_embed", "cls_token", "reg_token", "norm_pre"):
        setattr(backbone, name, None)
