"""A backbone with its head, and the top of one that a frozen member trains."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from snakeclef.errors import InputError
from snakeclef.vision.models.timm_patches import (
    class_attention,
    keep_last_blocks,
    keeping_patches,
    last_blocks,
    require_plain_vit,
)
from snakeclef.vision.training.losses import Loss

# The share of the patch tokens that tuned blocks see in training. It stands in for augmentation, and halves the work.
KEPT_TOKENS = 0.5


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, patches: int | None = None) -> None:
        super().__init__()
        self.backbone, self.patches = backbone, patches
        if patches:
            require_plain_vit(backbone, "patches")
        for name in ("mean", "std"):
            values = backbone.pretrained_cfg.get(name, (0.5, 0.5, 0.5))
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    @property
    def mean_colour(self) -> tuple[int, ...]:
        return tuple(self.mean.flatten().round().int().tolist())

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [photos, height, width, 3] -> float [photos, 3, height, width], channels last."""
        # Over whole rows, since broadcasting along three channels is not vectorised.
        mean, std = (values.flatten().repeat(pixels.shape[2]) for values in (self.mean, self.std))
        images = pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)
        return images.contiguous() if images.is_mps else images

    def forward(self, images: Tensor) -> Tensor:
        """Logits: [photos, classes], or [photos, heads, classes] where there are several heads."""
        return self.head(self.backbone.forward_features(images))

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From one pass. The features, [photos, width], are those that the classifier reads."""
        features = self.backbone.forward_features(images)
        return self.head(features), self.head(features, pre_logits=True)

    def look(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """`logits_and_features` of views, whose fourth channel, if any, chooses the patches."""
        with self.choosing_patches(pixels):
            return self.logits_and_features(self.normalise(pixels[..., :3]))

    def choosing_patches(self, pixels: Tensor) -> AbstractContextManager[object]:
        return keeping_patches(self.backbone, pixels[..., 3], self.patches) if self.patches else nullcontext()

    def predict(self, pixels: Tensor) -> Tensor:
        return self.look(pixels)[0] if self.patches else self.forward(self.normalise(pixels))

    def to_cache(self, pixels: Tensor, tuned_blocks: int = 0) -> Tensor:
        """[photos, tokens + 1, width]: the tokens that enter the tuned blocks, if any, and then the features."""
        tokens: list[Tensor] = []
        with ExitStack() as hooks:
            for block in last_blocks(self.backbone, tuned_blocks)[:1] if tuned_blocks else ():
                hooks.enter_context(block.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0])))
            _, features = self.look(pixels)
        return torch.cat([*tokens, features[:, None]], 1)

    def locate(self, pixels: Tensor) -> Tensor:
        """As the locator: its attention, [photos, 1, side, side]."""
        size, patch = pixels.shape[1], self.backbone.patch_embed.patch_size[0]
        if size % patch:  # The patches would miss two edges of the photo, and every box would be shifted.
            raise InputError(f"locator_size = {size} must be a multiple of the locator's patch size, {patch}.")
        with class_attention(self.backbone) as attention:
            self.backbone.forward_features(self.normalise(pixels))
        return attention()

    def head(self, features: Tensor | list[Tensor], pre_logits: bool = False) -> Tensor:
        """A backbone with several branches, such as CrossViT, gives a list."""
        # The head is cheap, and bf16 logits would have two digits.
        features = features.float() if isinstance(features, Tensor) else [part.float() for part in features]
        with torch.autocast(self.mean.device.type, enabled=False):
            logits: Tensor = self.backbone.forward_head(features, pre_logits=pre_logits)
        return logits

    def losses(self, images: Tensor, targets: Tensor, loss: Loss) -> Tensor:
        """[photos]."""
        return loss(self(images), targets)


class Top(Network):
    """The last blocks of a ViT, and its head. It takes cached tokens, and the rest of `network` is dropped."""

    def __init__(self, network: Network, tuned_blocks: int) -> None:
        super().__init__(network.backbone)
        keep_last_blocks(self.backbone, tuned_blocks)
        self.mean, self.std = network.mean, network.std

    def normalise(self, pixels: Tensor) -> Tensor:
        return pixels.float()

    def forward(self, images: Tensor) -> Tensor:
        tokens, first_patch = images, self.backbone.num_prefix_tokens
        if self.training:
            patches = tokens[:, first_patch:]
            kept = torch.randperm(patches.shape[1], device=tokens.device)[: max(1, int(KEPT_TOKENS * patches.shape[1]))]
            tokens = torch.cat([tokens[:, :first_patch], patches[:, kept]], 1)
        return self.head(self.backbone.norm(self.backbone.blocks(tokens)))
