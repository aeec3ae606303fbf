"""The locator, the zoomed view, and a ViT that sees only the subject's patches."""

import pickle
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import snakeclef
from helpers import CPU, TINY_RECIPE, InMemory, member_settings, tiny_config, write_locator
from snakeclef.cli import main
from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.views.subject import subject_box
from snakeclef.vision.data.augment import PhotoAugmentation
from snakeclef.vision.data.torch_views import cut_views
from snakeclef.vision.inference import exported
from snakeclef.vision.models.building import create_locator, create_network

MEMBERS = """
zoom = 0.5
views = ["centre", "zoom-flip"]

[members.predicts]
backbone = "test_vit"
pretrained = false
size = 48
epochs = 1
views = "zoom"
patches = 5

[members.head]
backbone = "test_vit"
weights = "start.pth"
size = 48
frozen = true
zoom = 1
views = ["zoom", "whole"]
patches = 4
folds = [0, 1]

[members.top]
backbone = "test_vit"
weights = "start.pth"
size = 48
frozen = true
tuned_blocks = 1
epochs = 1
zoom = 1
views = "zoom"
patches = 4
"""


def attending_to(rows, columns, side=8):
    attention = np.full((side, side), 1e-4, np.float32)
    attention[rows, columns] = 1
    return attention / attention.sum()


def marked_photo():
    """Black, with a red subject in the cell that `attending_to(1, 6)` names."""
    pixels = np.zeros((400, 400, 3), np.uint8)
    pixels[50:100, 300:350, 0] = 255
    return Image.fromarray(pixels)


def test_the_locator_reads_timms_own_attention(tmp_path):
    name = write_locator(tmp_path)
    locator = create_locator(tiny_config(locator=name, locator_size=48), CPU)
    pixels, seen = torch.randint(256, (2, 48, 48, 3), dtype=torch.uint8), []
    stock = timm.create_model(name, pretrained=True, img_size=48).eval()
    for block in stock.blocks[-2:]:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights[:, :, 0, 1:].sum(1)))
    stock(locator.normalise(pixels))
    expected = sum(seen) / sum(seen).sum(1, keepdim=True)
    assert expected.std() > 0.01
    torch.testing.assert_close(locator.locate(pixels), expected.view(2, 1, 3, 3), atol=1e-4, rtol=1e-3)


def test_a_locator_whose_patches_do_not_cover_the_photo_is_refused(project):
    settings = member_settings(views="zoom", locator=write_locator(project.folder / "locator"))
    assert "locator_size = 126 must be a multiple of the locator's patch size, 16" in project.refusal("run", *settings)


def test_the_box_is_a_square_around_the_subject():
    # The cells span x from 400 to 600, and y from 150 to 225. 94% of 200, and a tenth more, is 207.
    assert subject_box(attending_to(2, slice(4, 6)), 800, 600) == pytest.approx((396, 84, 603, 291), abs=1)
    assert subject_box(attending_to(slice(None), slice(None)), 800, 600) == (0, 0, 800, 600)
    # A snake that is longer than the photo is high keeps both of its ends.
    assert subject_box(attending_to(7, slice(None)), 800, 600) == (0, 0, 800, 600)


def test_any_attention_gives_a_box_inside_any_photo():
    rng, config = np.random.default_rng(0), tiny_config(patches=2)
    for _ in range(200):
        attention = rng.dirichlet(np.full(81, 10 ** rng.uniform(-2, 2))).reshape(9, 9).astype(np.float32)
        width, height = (10 ** rng.uniform(0, 3, 2)).astype(int).tolist()
        left, top, right, bottom = subject_box(attention, width, height)
        assert (0 <= left < right <= width, 0 <= top < bottom <= height) == (True, True)
        views = cut_views(Image.new("RGB", (width, height)), config, ["zoom", "bottom-right", "whole"], attention)
        assert views.shape == (3, 32, 32, 4)


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("view", ["zoom", "zoom-flip", "whole", "centre-flip", "top-right", "top-left-flip"])
def test_the_attention_lies_on_the_subject_in_every_view(view, squash):
    config, photo = tiny_config(size=128, patches=1, squash=squash), marked_photo().resize((440, 400))
    (pixels,) = cut_views(photo, config, [view], attending_to(1, 6))
    subject, attended = (np.argwhere(pixels[..., channel] > 200).mean(0) for channel in (0, 3))
    assert subject == pytest.approx(attended, abs=3)
    assert (pixels[..., 0].mean() > 64) == view.startswith("zoom")


def test_a_vit_sees_just_the_attended_patches():
    network = create_network(tiny_config(size=48, patches=3), 5, CPU).eval()
    pixels, vit = torch.randint(256, (1, 48, 48, 4), dtype=torch.uint8), network.backbone
    pixels[..., 3] = 0
    pixels[:, 16:32, :, 3] = 200
    tokens = vit._pos_embed(vit.patch_embed(network.normalise(pixels[..., :3])))
    expected = vit.norm(vit.blocks(tokens[:, [0, 4, 5, 6]]))[:, 0]
    torch.testing.assert_close(network.to_cache(pixels)[:, 0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("crop_area", [0.7, 1])
@pytest.mark.parametrize(("zoom", "least", "most"), [(0, 0, 0), (0.5, 10, 30), (1, 40, 40)])
def test_training_crops_zoom_as_often_as_asked(zoom, least, most, crop_area):
    augment = PhotoAugmentation(tiny_config(zoom=zoom, crop_area=crop_area), (0, 0, 0), attending_to(1, 6)[None])
    augment = pickle.loads(pickle.dumps(augment))  # as a worker gets it on a Mac or Windows
    crops = [augment(InMemory(marked_photo()), epoch, 0) for epoch in range(40)]
    assert least <= sum(crop[..., 0].mean() > 64 for crop in crops) <= most


def test_zoomed_members_train_export_and_follow_their_locator(project, monkeypatch):
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    locator = write_locator(project.folder / "locator")
    shared = f'[every_member]\nlocator = "{locator}"\nlocator_size = 64\n'
    (project.folder / "tiny.toml").write_text(shared + TINY_RECIPE + MEMBERS)
    project.photo("test", 0).write_text("not a photo")
    flags, model = ("--set", "data.max_bad_photos=0.1"), project.folder / "model"
    project.run("run", *flags)
    project.run("export", str(model), *flags)
    theirs = pd.read_parquet(project.files("test.parquet")[0])

    write_locator(project.folder / "locator", seed=1)
    lines = [line.split(None, 1) for line in project.run("status", *flags).splitlines()]
    current = [(stage, text.split()[0]) for stage, text in lines if "(fold" in text and text.endswith("up to date")]
    assert current == [("train", "predicts")]

    for folder in ("out", "locator"):
        shutil.rmtree(project.folder / folder)
    assert len(list(model.glob("locators/*"))) == 1
    assert str(project.folder) not in "".join(path.read_text() for path in model.rglob("*.json"))
    assert main(["explain", str(model), str(project.photo("test", 1)), "--out", str(project.folder / "sheets")]) == 0
    assert len(list(project.folder.glob("sheets/*.png"))) == 4
    # As the pipeline ran. In bf16 the locator may choose another patch.
    monkeypatch.setattr(exported, "HardwareConfig", partial(exported.HardwareConfig, precision="fp32"))
    for minutes in (None, 10):
        answers = snakeclef.load(model).identify(project.table_path("test"), minutes=minutes)
        np.testing.assert_allclose(answers["probability"], theirs["confidence"], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backbone": "test_resnet", "patches": 4}, "patches needs a plain ViT"),
        ({"backbone": "vit_tiny_r_s16_p8_224", "patches": 4}, "patches needs a plain ViT"),
        ({"head": "pim", "patches": 4}, "takes no patches"),
        ({"frozen": True, "pretrained": True, "zoom": 0.5}, "0 or 1"),
        ({"views": "zoom", "locator": "local-dir:absent"}, 'locator = "local-dir:FOLDER"'),
        ({"views": "zoom", "locator": "no_such_vit"}, "no backbone 'no_such_vit'"),
    ],
)
def test_what_cannot_zoom_is_refused_before_training(project, settings, words):
    assert words in project.refusal("run", *member_settings(**settings))
    assert not project.files("*.safetensors")


def test_members_are_left_out_by_the_photos_size(project):
    assert "photos of 100 px or more (its min_side)" in project.refusal("run", *member_settings(min_side=100))
    assert "photos of up to 30 px (its max_side)" in project.refusal("run", *member_settings(max_side=30))
    members = load_recipe(recipe_path("laptop")).trained_members.values()
    for side in range(1, 2000):
        assert any((one.min_side or 0) <= side <= (one.max_side or side) for one in members if not one.needs_bf16)
