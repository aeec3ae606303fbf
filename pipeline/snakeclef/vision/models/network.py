"""A backbone with its head, and the two halves that a frozen member cuts it into."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snakeclef.vision.models.timm_patches import keep_last_blocks, tuned_blocks_of
from snakeclef.vision.training.losses import Loss

# The share of the patch tokens that tuned blocks see in training. It stands in for augmentation, and halves the work.
KEPT_TOKENS = 0.5


class Forward(Protocol):
    def eval(self) -> Any: ...
    def normalise(self, inputs: Tensor, /) -> Tensor: ...
    def __call__(self, inputs: Tensor, /) -> Tensor: ...


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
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
        return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        """Logits: [photos, classes], or [photos, heads, classes] where there are several heads."""
        return self.head(self.backbone.forward_features(images))

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """From one pass. The features, [photos, width], are those that the classifier reads."""
        features = self.backbone.forward_features(images)
        return self.head(features), self.head(features, pre_logits=True)

    def head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        # The head is cheap, and bf16 logits would have two digits.
        with torch.autocast(features.device.type, enabled=False):
            logits: Tensor = self.backbone.forward_head(features.float(), pre_logits=pre_logits)
        return logits

    def losses(self, images: Tensor, targets: Tensor, loss: Loss) -> Tensor:
        """[photos]."""
        return loss(self(images), targets)


class Trunk(nn.Module):
    """Gives [photos, tokens + 1, width]: the tokens that enter the tuned blocks, if any, then the pooled features."""

    def __init__(self, network: Network, tuned_blocks: int) -> None:
        super().__init__()
        self.network, self.normalise = network, network.normalise
        self.tokens: list[Tensor] = []
        if tuned_blocks:
            first_tuned = tuned_blocks_of(network.backbone, tuned_blocks)[0]
            first_tuned.register_forward_pre_hook(lambda _, inputs: self.tokens.append(inputs[0]))

    def forward(self, images: Tensor) -> Tensor:
        self.tokens.clear()
        _, features = self.network.logits_and_features(images)
        return torch.cat([*self.tokens, features[:, None]], 1)


class WithFeatures(nn.Module):
    """Gives [photos, heads * classes + width]: the logits, and then the pooled features."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, self.normalise = network, network.normalise

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([part.flatten(1) for part in self.network.logits_and_features(images)], 1)


class Top(Network):
    """The last blocks of a ViT, and its head. It takes the trunk's tokens, and the rest of `network` is dropped."""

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


class FittedHead(nn.Linear):
    """Takes the trunk's pooled features."""

    def normalise(self, features: Tensor) -> Tensor:
        return features

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)
