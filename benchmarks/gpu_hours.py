"""An estimate of the hours that `paper` and `fast` train on 1, 8 and 64 cards. Give it your own measured rates."""

import argparse
import math

from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.config.member import MemberConfig

PHOTOS = 270_251
SHAPES = {"vit_large": (24, 1024, 16), "vit_huge": (32, 1280, 14)}  # blocks, width, patch
NODE_CARDS = 8


def trained_blocks(model: MemberConfig) -> int:
    blocks = SHAPES[model.model.backbone.partition("_patch")[0]][0]
    return sum(model.training.layer_decay ** (blocks - block) >= model.training.freeze_below for block in range(blocks))


def operations(model: MemberConfig, size: int, training: bool = True) -> float:
    """Of one photo. A trained block's backward pass costs twice its forward pass."""
    blocks, width, patch = SHAPES[model.model.backbone.partition("_patch")[0]]
    tokens = (size // patch) ** 2 + 1
    return (24 * tokens * width**2 + 4 * tokens**2 * width) * (blocks + 2 * trained_blocks(model) * training)


def estimate(models: list[MemberConfig], cards: int, speed: float, bandwidth: float) -> tuple[float, float]:
    """Hours, and the most photos a second that a card needs. The exchange of gradients hides behind the step."""
    seconds, hunger = 0.0, 0.0
    for model in models:
        width = SHAPES[model.model.backbone.partition("_patch")[0]][1]
        parameters, card_batch = 12 * width**2 * trained_blocks(model), max(2, round(model.training.batch / cards))
        ring = (cards - 1) / cards / bandwidth
        for size in [model.size_in(0)] * bool(model.probe) + [model.model.size] * model.refits_head:  # to fit the head
            seconds += PHOTOS * operations(model, size, training=False) / speed / cards
        for epoch in range(model.training.epochs):
            step = max(card_batch * operations(model, model.size_in(epoch)) / speed, 8 * parameters * ring)
            seconds += step * PHOTOS / (card_batch * cards)
            hunger = max(hunger, card_batch / step)
    return seconds / 3600, hunger


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rate", type=float, default=350, help="photos/s of ViT-L at 384 px, from check_gpu.py")
    parser.add_argument("--inside", type=float, default=300, help="GB/s between the cards of a node")
    parser.add_argument("--between", type=float, default=50, help="GB/s between nodes")
    parser.add_argument("--loader", type=float, nargs=2, default=[4.9, 2.1], help="ms a photo for paper and fast")
    options = parser.parse_args()
    recipes = {name: list(load_recipe(recipe_path(name)).trained_members.values()) for name in ("paper", "fast")}
    speed = options.rate * operations(recipes["paper"][0], 384)
    print("| recipe | cards | hours | GPU hours | loader cores a card |\n|---|---|---|---|---|")
    for (name, models), milliseconds in zip(recipes.items(), options.loader, strict=True):
        for cards in (1, 8, 64):
            bandwidth = 1e9 * (options.inside if cards <= NODE_CARDS else options.between)
            hours, hunger = estimate(models, cards, speed, bandwidth)
            cores = math.ceil(hunger * milliseconds / 1000)
            print(f"| `{name}` | {cards} | {hours:.1f} | {hours * cards:.0f} | {cores} |")


if __name__ == "__main__":
    main()
