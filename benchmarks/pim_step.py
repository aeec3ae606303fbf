"""A training step with PIM over the bare backbone's: forward, backward and optimiser, timed in turns."""

import argparse
import statistics
import time

import torch

from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.config.member import MemberConfig
from snakeclef.config.recipe import HardwareConfig
from snakeclef.stopping import Stop
from snakeclef.vision.data.batching import Batching, Position, steps
from snakeclef.vision.distributed import join_world
from snakeclef.vision.machine import Machine
from snakeclef.vision.models.building import create_network
from snakeclef.vision.training.trainer import Trainer

CLASSES = 200
# The paper's other backbones at its size, with our default module. ConvNeXt is not in the paper.
OTHERS = {
    "resnet": "resnet50",
    "efficientnet": "tf_efficientnet_b7",
    "convnext": "convnext_base",
    "vit": "vit_base_patch16_224",
}


def step_seconds(with_pim: MemberConfig, batch: int, rounds: int, machine: Machine) -> list[float]:
    """The medians for the bare backbone and for PIM."""
    configs = with_pim.replace(head="linear", pim={}), with_pim
    trainers = [
        Trainer(create_network(config, CLASSES, machine.device, load=False), config, torch.zeros(CLASSES), machine)
        for config in configs
    ]
    pixels = torch.randint(0, 255, (batch, with_pim.model.size, with_pim.model.size, 3), dtype=torch.uint8)
    inputs = pixels, torch.arange(batch) % CLASSES, torch.full((batch,), 1 / batch)
    times: list[list[float]] = [[], []]
    for step in steps(batch, rounds + 1, 0, Batching(1, batch, 1), 0, Position()):
        for trainer, theirs in zip(trainers, times, strict=True):
            began = time.perf_counter()
            trainer.step(step, lambda: inputs, 1e-5)
            machine.synchronise()
            theirs.append(time.perf_counter() - began)
    return [statistics.median(theirs[1:]) for theirs in times]


def main() -> None:
    swin = load_recipe(recipe_path("pim-cub")).trained_members["swin-l"]
    configs = {"swin": swin} | {
        family: MemberConfig(backbone=backbone, size=448, head="pim", optimiser="sgd")
        for family, backbone in OTHERS.items()
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(configs), help=", ".join(configs))
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    machine = Machine(join_world(), HardwareConfig(), Stop())
    print(f"{machine.describe()}, batch {options.batch}, {CLASSES} classes")
    for config in map(configs.__getitem__, options.families):
        bare, pim = step_seconds(config, options.batch, options.rounds, machine)
        name = f"{config.model.backbone} at {config.model.size} px"
        print(
            f"{name}: {bare:.2f} s bare, {pim:.2f} s with PIM: {pim / bare:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
