"""Each way to save time against the plain way to do the same."""

import copy

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

from helpers import CPU, machine, member_settings, tiny_model
from snakeclef.vision import blocks
from snakeclef.vision.batching import Batching, Position, steps
from snakeclef.vision.building import create_network
from snakeclef.vision.learner import Learner
from snakeclef.vision.losses import seesaw, soft_targets

SECOND = """
[members.larger]
backbone = "test_vit"
start_from = "tiny"
size = 48
epochs = 1
base_lr = 1e-9
min_lr = 0
"""


def gradients(network, images, seed):
    torch.manual_seed(seed)
    network.zero_grad()
    network(images).square().sum().backward()
    return {name: weight.grad for name, weight in network.named_parameters()}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_skipping_dropped_work_gives_timms_gradients(checkpointing, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    stock = timm.create_model("test_vit", img_size=32, drop_path_rate=0.8, init_values=0.5)
    ours, rows = copy.deepcopy(stock), set()
    assert blocks.skip_dropped_work(ours, compiled=False)
    blocks.suit_attention_to_the_cpu(ours)
    ours.set_grad_checkpointing(checkpointing)
    ours.blocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0])))
    images = torch.randn(3, 3, 32, 32)
    for seed in range(12):
        torch.testing.assert_close(gradients(ours, images, seed), gradients(stock, images, seed), atol=1e-4, rtol=1e-3)
    assert {1, 2} <= rows


def test_skipping_takes_a_backbone_whose_tokens_are_half_precision():
    network = timm.create_model("pit_ti_224", drop_path_rate=0.9)
    assert blocks.skip_dropped_work(network, compiled=False)
    with torch.autocast("cpu"):
        assert network(torch.randn(3, 3, 224, 224)).isfinite().all()


def train(model, photos=8):
    """The learner, and the head's weights after each step."""
    learner, heads = Learner(create_network(model, 4, CPU), model, torch.ones(4), machine()), []
    schedule = list(steps(photos, model.epochs, 0, Batching(1, 4, 1), 0, Position()))
    for number, step in enumerate(schedule, 1):
        size = model.size
        batch = torch.randint(0, 255, (4, size, size, 3), dtype=torch.uint8), torch.arange(4), torch.ones(4)
        learner.step(step, lambda batch=batch: batch, 1e-2)
        heads.append(learner.network.backbone.head.weight.detach().clone())
        learner.update_average(1 / len(schedule), number / len(schedule))
    return learner, heads


def test_training_ends_with_the_moving_average():
    learner, (first, second, third, fourth) = train(tiny_model(averaging=0.5))
    expected = (first + second) / 8 + third / 4 + fourth / 2
    torch.testing.assert_close(learner.network.backbone.head.weight, expected)


def test_only_the_layers_that_decay_barely_moves_are_frozen():
    model = tiny_model(layer_decay=0.5, freeze_below=0.2)
    before, after = create_network(model, 4, CPU).state_dict(), train(model)[0].network.state_dict()
    moved = {".".join(name.split(".")[1:3]) for name in before if not torch.equal(before[name], after[name])}
    assert {name for name in moved if "blocks" in name} == {"blocks.4", "blocks.5"}  # at 1/4 and 1/2 of the rate
    assert "pos_embed" not in moved


def test_phases_change_the_size_by_epoch(project, monkeypatch):
    seen, forward = [], timm.models.vision_transformer.Block.forward

    def watched(block, tokens, *others, **options):
        seen.extend([tokens.shape[1] - 1] * (block.training and len(tokens) == 16))
        return forward(block, tokens, *others, **options)

    monkeypatch.setattr(timm.models.vision_transformer.Block, "forward", watched)
    phases = "members.tiny.phases=[{share=0.3, size=32}, {share=0.3, size=48}]"
    project.run("train", *member_settings(size=64, epochs=3), phases)
    assert list(dict.fromkeys(seen[seen.index(4) :])) == [4, 9, 16]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["members.tiny.phases=[{share=1, size=20}]"], "does not run at size 20"),
        (["members.tiny.phases=[{share=0.7, size=16}, {share=0.7, size=32}]"], "add up to more than 1"),
        (["members.tiny.start_from=tiny"], "a member above it"),
    ],
)
def test_settings_that_cannot_work_are_refused(project, settings, cause):
    assert cause in project.refusal("train", "--set", *settings)


def test_a_member_starts_from_another_of_the_same_fold(project):
    recipe = project.folder / "tiny.toml"
    recipe.write_text(recipe.read_text() + SECOND)
    project.run()
    larger, tiny = map(load_file, project.files("weights.safetensors"))
    assert (larger["backbone.pos_embed"].shape[1], tiny["backbone.pos_embed"].shape[1]) == (10, 5)
    torch.testing.assert_close(larger["backbone.head.weight"], tiny["backbone.head.weight"])
    assert "needs the same folds" in project.refusal("train", "--set", "members.tiny.folds=[]")
    assert "Trained larger" in project.run("train", *member_settings(epochs=1))


def test_fine_tuning_starts_from_the_head_that_a_frozen_member_ends_with(project):
    torch.save(create_network(tiny_model(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    shared = {"weights": str(project.folder / "start.pth"), "crop_fraction": 1, "epochs": 1, "min_lr": 0}
    project.run("train", *member_settings(frozen=True, **shared), out="frozen")
    project.run("train", *member_settings(base_lr=1e-9, **shared))
    torch.testing.assert_close(project.weights()["backbone.head.weight"], project.weights("frozen")["weight"])


def test_seesaw_by_hand():
    # The true class has 100 photos and odds of 2. A rarer class with odds of 1 counts 0.1^0.8, and a commoner one
    # with odds of 6 counts (6 / 2)^2 times.
    logits, sizes = torch.tensor([[2.0, 1, 6]]).log(), torch.tensor([100.0, 10, 500]).log()
    plain = seesaw(logits, soft_targets(torch.tensor([0]), 3, 0), sizes)
    assert plain.item() == pytest.approx(-np.log(2 / (2 + 0.1**0.8 + 9 * 6)))
    other = seesaw(logits, soft_targets(torch.tensor([1]), 3, 0), sizes)
    mixed = seesaw(logits, torch.tensor([[0.7, 0.3, 0]]) * 0.91 + 0.03, sizes)
    torch.testing.assert_close(mixed, 0.91 * (0.7 * plain + 0.3 * other) - 0.03 * logits.log_softmax(1).sum())
