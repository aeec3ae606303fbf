"""Muon, for a backbone's weight matrices.

timm's and torch's wait for the device to learn of a bad step, take one matrix at a time, and repeat the work on
every rank. This one takes the same step, and does none of that.
"""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from snakeclef.vision.machine import Machine

MOMENTUM = 0.9
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# What a rank orthogonalises at once, which bounds the memory.
BUNDLE_CELLS = {"cuda": 2**26, "cpu": 2**18}


class Muon(torch.optim.Optimizer):
    _step_supports_amp_scaling = True  # so the scaler sets these two, and does not read them itself
    found_inf: Tensor
    grad_scale: Tensor | None

    def __init__(self, groups: list[dict[str, Any]], machine: Machine) -> None:
        super().__init__(groups, {})
        self.machine = machine

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        sound = (self.found_inf == 0).float()
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                by_shape[weight.shape].append((weight, group))
        for shape, same in by_shape.items():
            count = self.machine.world.size * math.ceil(BUNDLE_CELLS[self.machine.device.type] / shape.numel())
            # This makes a step as large as AdamW's, so the two share a learning rate.
            length = 0.2 * max(shape[0], shape[1:].numel()) ** 0.5
            for bundle in (same[start : start + count] for start in range(0, len(same), count)):
                updates = self._orthogonal([self._direction(weight, sound) for weight, _ in bundle])
                for (weight, group), update in zip(bundle, updates, strict=False):
                    weight.mul_(1 - group["lr"] * group["weight_decay"] * sound)
                    weight.addcmul_(update.view(shape), sound, value=-group["lr"] * length)

    def _direction(self, weight: Tensor, sound: Tensor) -> Tensor:
        """Nesterov momentum, as a matrix of norm 1, which fp16 can hold."""
        assert weight.grad is not None
        gradient = weight.grad.nan_to_num_(0, 0, 0)
        if self.grad_scale is not None:
            gradient.div_(self.grad_scale)
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(gradient, (1 - MOMENTUM) * sound)
        direction = gradient.lerp_(momentum, MOMENTUM)
        return direction.div_(direction.norm().clamp(min=1e-20)).flatten(1)

    def _orthogonal(self, directions: list[Tensor]) -> Tensor:
        """Each rank does its share. The result may end in padding."""
        world = self.machine.world
        share = math.ceil(len(directions) / world.size)
        mine = torch.stack([directions[(world.rank * share + place) % len(directions)] for place in range(share)])
        mine = zeropower_via_newtonschulz(
            mine, len(NEWTON_SCHULZ), NEWTON_SCHULZ, dtype=self.machine.dtype
        ).contiguous()
        if world.size == 1:
            return mine
        whole = mine.new_empty(world.size * share, *mine.shape[1:])
        dist.all_gather(list(whole.chunk(world.size)), mine)
        return whole
