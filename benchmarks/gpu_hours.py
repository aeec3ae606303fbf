"""An estimate of the hours that `paper` and `fast` train on 1, 8 and 64 GPUs. Give it your own measured rates."""

import argparse
import math

from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.config.member import MemberConfig

PHOTOS = 270_251
SHAPES = {"vit_large": (24, 1024, 16), "vit_huge": (32, 1280, 14)}  # blocks, width, patch
NODE_GPUS = 8


def trained_blocks(config: MemberConfig) -> int:
    blocks = SHAPES[config.model.backbone.partition("_patch")[0]][0]
    return sum(
        config.training.layer_decay ** (blocks - block) >= config.training.freeze_below for block in range(blocks)
    )


def operations(config: MemberConfig, size: int, training: bool = True) -> float:
    """Of one photo. A trained block's backward pass costs twice its forward pass."""
    blocks, width, patch = SHAPES[config.model.backbone.partition("_patch")[0]]
    tokens = (size // patch) ** 2 + 1
    return (24 * tokens * width**2 + 4 * tokens**2 * width) * (blocks + 2 * trained_blocks(config) * training)


def estimate(configs: list[MemberConfig], gpus: int, speed: float, bandwidth: float) -> tuple[float, float]:
    """Hours, and the most photos a second that a GPU needs. The exchange of gradients hides behind the step."""
    seconds, photo_rate = 0.0, 0.0
    for config in configs:
        width = SHAPES[config.model.backbone.partition("_patch")[0]][1]
        parameters, micro_batch = 12 * width**2 * trained_blocks(config), max(2, round(config.training.batch / gpus))
        ring = (gpus - 1) / gpus / bandwidth
        forward_passes = {"cache features": config.size_in(0), "retrain classifier": config.model.size}
        for size in (forward_passes[step] for step in config.training_steps if step in forward_passes):
            seconds += PHOTOS * operations(config, size, training=False) / speed / gpus
        for epoch in range(config.training.epochs):
            step = max(micro_batch * operations(config, config.size_in(epoch)) / speed, 8 * parameters * ring)
            seconds += step * PHOTOS / (micro_batch * gpus)
            photo_rate = max(photo_rate, micro_batch / step)
    return seconds / 3600, photo_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rate", type=float, default=350, help="photos/s of ViT-L at 384 px, from check_gpu.py")
    parser.add_argument("--inside", type=float, default=300, help="GB/s between the GPUs of a node")
    parser.add_argument("--between", type=float, default=50, help="GB/s between nodes")
    parser.add_argument("--loader", type=float, nargs=2, default=[5.5, 2.2], help="ms a photo for paper and fast")
    options = parser.parse_args()
    recipes = {name: list(load_recipe(recipe_path(name)).trained_members.values()) for name in ("paper", "fast")}
    speed = options.rate * operations(recipes["paper"][0], 384)
    print("| recipe | GPUs | hours | GPU hours | loader cores a GPU |\n|---|---|---|---|---|")
    for (name, configs), milliseconds in zip(recipes.items(), options.loader, strict=True):
        for gpus in (1, 8, 64):
            bandwidth = 1e9 * (options.inside if gpus <= NODE_GPUS else options.between)
            hours, photo_rate = estimate(configs, gpus, speed, bandwidth)
            cores = math.ceil(photo_rate * milliseconds / 1000)
            print(f"| `{name}` | {gpus} | {hours:.1f} | {hours * gpus:.0f} | {cores} |")


if __name__ == "__main__":
    main()
