import inspect
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import Mixup, create_transform, rand_augment_transform
from torchvision import transforms

from helpers import PAPER_AUGMENTATION, ROOT, InMemory, machine, tiny_config
from snakeclef.errors import InputError
from snakeclef.vision.data.augment import REFUSED, TRANSFORMS, PhotoAugmentation, erase_and_mix, seed_globals
from snakeclef.vision.data.datasets import TrainingDataset
from snakeclef.vision.data.randaugment import create_randaugment
from snakeclef.vision.data.torch_views import cut_views
from snakeclef.vision.loader import loading
from snakeclef.vision.training.losses import soft_targets

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 255, (50, 70, 3), np.uint8))
PHOTOS = InMemory(PHOTO)
JITTER = {"name": "ColorJitter", "hue": 0.05, "p": 0.5}
EITHER = {"name": "OneOf", "p": 1, "transforms": [{"name": "GaussNoise"}, {"name": "Affine", "rotate": [-20, 20]}]}


def test_draws_follow_seed_epoch_and_photo_whatever_the_workers():
    batch_indices = [[(epoch, photo, 1)] for epoch in range(3) for photo in range(4)]

    def draw(workers, seed=0):
        augment = PhotoAugmentation(
            tiny_config(seed=seed, transforms=[JITTER, EITHER], **PAPER_AUGMENTATION), (124, 116, 104)
        )
        items = TrainingDataset(lambda epoch, index: augment(PHOTOS, epoch, index), np.zeros(4))
        with loading(items, batch_indices, machine(workers=workers)) as next_batch:
            return [next_batch()[0].numpy().tobytes() for _ in batch_indices]

    assert draw(0) == draw(1) == draw(2)
    assert len({*draw(2), *draw(0, seed=1)}) == 2 * len(batch_indices)


def test_importing_albumentations_opens_no_connection():
    program = """
import os, sys
os.environ.pop("NO_ALBUMENTATIONS_UPDATE", None)
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect", "urllib.Request") and os._exit(9))
import snakeclef.vision.data.augment
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT / "pipeline").returncode == 0


@pytest.mark.parametrize("seed", range(8))
def test_mixing_is_timms(seed):
    images, labels = torch.randn(6, 3, 16, 16), torch.tensor([0, 1, 2, 3, 1, 1])
    np.random.seed(seed)
    np.random.rand()  # timm first draws whether to mix at all
    ours = erase_and_mix(images.clone(), soft_targets(labels, 4, 0.1), tiny_config(mixup=0.8, cutmix=1).augmentation)
    np.random.seed(seed)
    torch.testing.assert_close(ours, Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=4)(images.clone(), labels))


@pytest.mark.parametrize("batch", [1, 3, 5])
@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_any_batch_mixes_and_targets_follow_pixels(batch, kind):
    labels = torch.arange(batch)
    images = labels.float().view(-1, 1, 1, 1).repeat(1, 3, 16, 16)
    images, targets = erase_and_mix(images, soft_targets(labels, batch, 0), tiny_config(**{kind: 1}).augmentation)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ labels.float())


@pytest.mark.parametrize("photo", [PHOTO.resize((72, 48)), PHOTO.resize((48, 96))])
def test_ten_crop_is_torchvisions(photo):
    model = tiny_config(size=28, views="ten-crop")
    resized = transforms.Resize(32, transforms.InterpolationMode.BICUBIC)(photo)
    theirs = np.stack(transforms.TenCrop(28)(resized)).astype(int)
    errors = np.abs(cut_views(photo, model, model.tta.view_names)[:, None] - theirs).max((2, 3, 4))
    assert sorted(errors.argmin(1)) == list(range(10))
    assert errors.min(1).max() <= 2


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_a_photo_is_augmented_as_timm_does_it_on_pillow(interpolation):
    model = tiny_config(size=64, flip=0, interpolation=interpolation, **PAPER_AUGMENTATION)
    photo = PHOTO.resize((7, 5)).resize((140, 100), Image.Resampling.BICUBIC)
    stock = create_transform(
        64, is_training=True, hflip=0, auto_augment=model.augmentation.randaugment, interpolation=interpolation,
        mean=(0.5, 0.5, 0.5), use_prefetcher=True,
    )  # fmt: skip
    ours, errors = PhotoAugmentation(model, (128, 128, 128)), []
    for index in range(150):
        seed_globals(model.start.seed, 0, index)
        errors.append(np.abs(stock(photo).permute(1, 2, 0).int().numpy() - ours(InMemory(photo), 0, index)).mean())
    assert np.mean(errors) < 0.5
    assert max(errors) < 5


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m3-mstd3", "rand-m0"])
def test_each_randaugment_operation_is_timms(policy):
    photo = PHOTO.resize((9, 9)).resize((64, 64), Image.Resampling.BICUBIC)
    stock = rand_augment_transform(policy, {"img_mean": (9, 99, 199), "interpolation": Image.Resampling.BILINEAR})
    ours = create_randaugment(tiny_config(randaugment=policy, interpolation="bilinear"), (9, 99, 199))
    for (theirs, mine), seed in itertools.product(zip(stock.ops, ours.ops, strict=True), range(8)):
        seed_globals(seed)
        expected = np.asarray(theirs(photo), int)
        seed_globals(seed)
        errors = np.abs(expected - mine(np.array(photo)))
        # A warp also differs along the edge of its fill.
        is_warp = theirs.name.startswith(("Rotate", "Shear", "Translate"))
        assert (np.quantile(errors, 0.93) if is_warp else errors.max()) <= 1, theirs.name


def test_the_whole_view_is_the_photo_squeezed_into_a_square():
    centre, whole = cut_views(PHOTO, model := tiny_config(size=28), ("centre", "whole-flip"))
    np.testing.assert_array_equal(centre, cut_views(PHOTO, model, ("centre",))[0])
    np.testing.assert_allclose(whole[:, ::-1], PHOTO.resize((28, 28), Image.Resampling.BICUBIC), atol=2)


def augmentation(*transforms, **settings):
    return PhotoAugmentation(tiny_config(transforms=transforms, **settings), (0, 0, 0))


@pytest.mark.parametrize("group", [None, "OneOf", "SomeOf", "Sequential"])
def test_a_listed_transform_follows_the_crop_and_flip(group):
    invert = {"name": "InvertImg", "p": 1}
    listed, plain = augmentation({"name": group, "p": 1, "transforms": [invert]} if group else invert), augmentation()
    for index in range(8):
        np.testing.assert_array_equal(listed(PHOTOS, 0, index), 255 - plain(PHOTOS, 0, index))


@pytest.mark.filterwarnings("ignore")
def test_every_transform_that_is_accepted_follows_the_seed():
    accepted = []
    for name in TRANSFORMS:
        try:
            one, other = (augmentation({"name": name, "p": 1}) for _ in range(2))
        except InputError:
            continue
        accepted.append(name)
        one(PHOTOS, 0, 0)
        np.testing.assert_array_equal(one(PHOTOS, 1, 2), other(PHOTOS, 1, 2), name)
    assert len(accepted) > 60


def test_no_transform_that_takes_code_or_files_is_accepted():
    for name, kind in TRANSFORMS.items():
        if {"read_fn", "font_path", "metadata_key", "image"} & set(inspect.signature(kind.__init__).parameters):
            assert re.search(REFUSED, name), name


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        ({"name": "ColourJitter"}, "Did you mean ColorJitter?"),
        ({"name": "load"}, "no image transform 'load'"),
        ({"name": "ToTensorV2"}, "no image transform"),
        ({"name": "Lambda", "image": "print"}, "Lambda needs code"),
        ({"name": "TextImage", "font_path": "font.ttf"}, "TextImage needs code, a file"),
        ({"name": "MaskDropout"}, "MaskDropout needs"),
        ({"name": "ColorJitter", "hew": 0.1}, "no argument hew. It takes brightness, contrast, saturation, hue, p."),
        ({"name": "ColorJitter", "hue": [-3, 3]}, "ColorJitter does not work with these arguments: hue"),
        ({"name": "Blur", "blur_limit": "much"}, "blur_limit"),
        ({"name": "OneOf"}, "transforms"),
        ({"name": "Resize", "height": 8, "width": 8}, "size or dtype"),
        ({"name": "RandomScale", "p": 0.001}, "size or dtype"),
        ({"name": "SomeOf", "p": 0.001, "transforms": [JITTER, {"name": "Normalize"}]}, "Normalize changes"),
    ],
)
def test_a_transform_that_cannot_work_is_refused(transform, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        augmentation(transform)


def test_a_recipes_transforms_shape_training_and_a_bad_one_stops_it_first(project):
    recipe = project.folder / "tiny.toml"
    project.run("train", out="plain")
    either = '{name = "OneOf", transforms = [{name = "ToGray"}, {name = "Affine", rotate = [-20, 20]}]}'
    recipe.write_text(recipe.read_text() + f'transforms = [{{name = "ColorJitter", hue = 0.05, p = 0.5}}, {either}]')
    for bad, cause in {'{name = "Blurr"}': "Did you mean Blur?", '{name = "Blur", p = 2}': "p = 2"}.items():
        assert cause in project.refusal("train", "--set", f"members.tiny.transforms=[{bad}]")
    assert not project.files("metrics.jsonl")
    project.run()
    project.run("train", "--set", "hardware.workers=2", out="again")
    torch.testing.assert_close(project.weights(), project.weights("again"), rtol=0, atol=0)
    assert not project.weights()["backbone.pos_embed"].equal(project.weights("plain")["backbone.pos_embed"])
