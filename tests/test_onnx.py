"""ONNX exports: against the pipeline's own predictions, in int8, and with no torch."""

import json
import operator
import os
import subprocess
import sys
import tomllib
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from timm.models.vision_transformer import LayerScale

import snakeclef
from helpers import CPU, ROOT, member_settings, tiny_config, write_locator
from snakeclef.cli import main
from snakeclef.deploy import identify, predictor
from snakeclef.deploy.bundle import Bundle
from snakeclef.deploy.predictor import exported_networks, where_it_looks
from snakeclef.errors import RunError, Stopped
from snakeclef.stopping import Stop
from snakeclef.views import cutting
from snakeclef.vision.data import torch_views
from snakeclef.vision.inference.shared_pass import LocatorPass, SharedPass
from snakeclef.vision.models.building import create_network

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
from snakeclef.deploy import agreement, graphs  # noqa: E402
from snakeclef.deploy.onnx_runtime import OnnxRuntime  # noqa: E402
from snakeclef.vision.onnx_export import int8  # noqa: E402
from snakeclef.vision.onnx_export.graph import outputs_of, write_graph  # noqa: E402

MEMBERS = """
merge_tokens = true
pool = "mean"

[members.pim]
backbone = "test_resnet"
pretrained = false
size = 64
epochs = 1
head = "pim"
pim = {width = 16}

[members.head]
backbone = "test_vit"
weights = "start.pth"
size = 64
frozen = true
folds = "all"
zoom = 1
views = "zoom"
patches = 9
locator = "LOCATOR"
locator_size = 64

[members.top]
backbone = "test_vit"
weights = "start.pth"
size = 64
frozen = true
tuned_blocks = 1
epochs = 1
zoom = 1
views = "zoom"
patches = 9
locator = "LOCATOR"
locator_size = 64
"""
TRAINING_ONLY = ["torch", "timm", "safetensors", "scipy", "sklearn", "cv2", "albumentations", "psutil", "onnx"]


def without(modules, *arguments):
    """The command, in a Python that cannot import these."""
    script = f"import sys; sys.modules |= dict.fromkeys({modules}); from snakeclef.cli import main; sys.exit(main())"
    command, environment = [sys.executable, "-c", script, *map(str, arguments)], {"PYTHONPATH": str(ROOT / "pipeline")}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_every_kind_of_member_predicts_as_the_pipeline_did_without_torch(project, monkeypatch):
    # A random network's choice of patches would follow the last bit of a pixel.
    for name in ("cut_views", "resize", "resample"):
        monkeypatch.setitem(getattr(torch_views, name).keywords, "kernel", cutting.pillow_kernel)
    torch.save(create_network(tiny_config(size=64), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    recipe, locator = project.folder / "tiny.toml", write_locator(project.folder / "locator")
    recipe.write_text(recipe.read_text() + MEMBERS.replace("LOCATOR", locator))
    project.photo("test", 0).write_text("not a photo")
    model, settings = project.folder / "model", ["data.max_bad_photos=0.1"]
    snakeclef.run(project.data, recipe, project.folder / "out", settings, export=model, onnx=True)
    theirs = pd.read_parquet(project.files("test.parquet")[0])

    assert sorted(path.parent.name for path in model.glob("members/*/model.onnx")) == ["head", "pim", "tiny"]
    assert not list(model.rglob("*.safetensors"))
    assert not any(b".py" in path.read_bytes() for path in model.rglob("*.onnx"))  # no path of this machine
    assert "too few validation photos to check int8" in (model / "README.md").read_text()
    for limit in ([], ["--minutes", 5]):
        done = without(TRAINING_ONLY, "identify", model, project.table_path("test"), "--out", model / "s.csv", *limit)
        assert "1 photos are missing or unreadable" in done.stderr
        ours = pd.read_csv(model / "s-details.csv")
        np.testing.assert_allclose(ours["probability"], theirs["confidence"], atol=2e-3)
    done = without(TRAINING_ONLY, "identify", model, project.photo("test", 1), "--code", "Brazil", "--json")
    assert len(json.loads(done.stdout)["candidates"]) == 5

    photo, networks = Image.open(project.photo("test", 1)), exported_networks(Bundle.open(model))
    assert [where_it_looks([entry], photo) is None for entry in networks] == [True, False, False]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["identify", str(model), str(project.photo("test", 1))]) == 2
    assert "pip install onnxruntime" in project.capsys.readouterr().err
    assert ".[onnx]" in project.refusal("export", str(model) + "2", "--onnx")


def test_what_needs_torch_says_so(project):
    project.run("run")
    project.run("export", str(project.folder / "model"))
    for arguments, words in {
        ("identify", project.folder / "model", project.photo("test", 0)): "--onnx",
        ("run", *project.flags("other")): "pip install .",
    }.items():
        done = without(TRAINING_ONLY, *arguments)
        assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_int8_is_kept_only_where_the_validation_predictions_agree(project, monkeypatch):
    monkeypatch.setattr(agreement, "LEAST_OBSERVATIONS", 10)
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    flags = member_settings(frozen=True, folds="all", weights=str(project.folder / "start.pth"), views="centre")
    project.run("run", *flags)
    with monkeypatch.context() as spoilt:
        spoilt.setattr(int8, "_round_by_gptq", lambda weight, _: torch.zeros_like(weight))
        assert "graphs are float32: int8 agrees" in project.run("export", str(project.folder / "a"), "--onnx", *flags)
    assert "graphs are int8" in project.run("export", str(project.folder / "b"), "--onnx", *flags)
    assert "They are int8." in (project.folder / "b/README.md").read_text()

    weights = {name: onnx.load(project.folder / name / "members/tiny/model.onnx").graph.initializer for name in "ab"}
    in_int8 = {name: [one for one in theirs if one.data_type == one.INT8] for name, theirs in weights.items()}
    assert not in_int8["a"]
    # Without VNNI, two products must fit in 16 bits.
    assert 2 * 255 * max(np.abs(onnx.numpy_helper.to_array(one).astype(int)).max() for one in in_int8["b"]) < 2**15

    in_float, model = (snakeclef.load(project.folder / name) for name in "ab")
    folder = project.photo("test", 0).parent
    together = model.identify(folder).set_index("observation_id")["probability"]
    photos = pd.DataFrame({"location": together.index})
    np.testing.assert_allclose(together, in_float.identify(folder)["probability"], atol=0.05)
    with pytest.raises(Stopped):  # at a deadline
        list(exported_networks(model.bundle)[0].runtime.run(folder, photos, ["centre"], None, Stop(0), ""))
    for name in together.index[:3]:  # A photo's result does not depend on the others.
        assert model.identify(folder / name)["probability"][0] == pytest.approx(together[name], abs=1e-6)


def test_int8_bears_outliers_in_channels_and_tokens():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(64, 32), torch.randn(50, 64)
    inputs[:, 3] *= 100
    layer.weight.data[:, 3] /= 100
    inputs[0] *= 1000
    ours = int8.Int8Linear(layer, *inputs.aminmax(dim=0), inputs[1:]).simulate(inputs)
    assert ((ours - layer(inputs)).norm(dim=1) < 0.05 * layer(inputs).norm(dim=1)).all()


def test_gptq_beats_the_nearest_levels_on_new_inputs():
    torch.manual_seed(0)
    weight, inputs = 15 * torch.randn(32, 64), torch.randn(400, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(400, 64)
    rounded = int8._round_by_gptq(weight, inputs[:200])
    ours, nearest = ((inputs[200:] @ (one - weight).T).norm() for one in (rounded, weight.round()))
    assert rounded.equal(rounded.round())
    assert ours < 0.7 * nearest


def test_an_int8_graph_is_close_to_torch_with_its_scales_folded(tmp_path):
    torch.manual_seed(0)
    config = tiny_config(size=64)
    network = create_network(config, 6, CPU)
    for block in network.backbone.blocks:
        block.ls1, block.ls2 = LayerScale(64), LayerScale(64)
        for layer in (block.ls1, block.ls2, block.norm1, block.norm2, block.mlp.fc1):
            for values in layer.parameters():
                torch.nn.init.normal_(values, std=1 if values.ndim == 1 else 0.1)
    del network.backbone.blocks[1:-1]
    module, pixels = SharedPass([network]).eval(), np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), np.uint8)
    expected = outputs_of(module, pixels)
    assert int8.quantise(module, pixels[:6]) >= 7
    mlp = network.backbone.blocks[0].mlp
    assert (mlp.fc1.zero_point, mlp.fc2.zero_point) == (128, 48)
    write_graph(module, pixels[0], list(expected), tmp_path / "model.onnx")
    ours, theirs = OnnxRuntime.load(config, tmp_path / "model.onnx").predict(pixels), expected["outputs"]
    assert 0 < np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


def test_a_float_locator_is_tried_before_int8_is_given_up(project, monkeypatch):
    monkeypatch.setattr(agreement, "LEAST_OBSERVATIONS", 10)
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    flags = member_settings(
        frozen=True, folds="all", weights=str(project.folder / "start.pth"), zoom=1, views="zoom",
        locator=write_locator(project.folder / "locator"), locator_size=64,
    )  # fmt: skip

    def spoiling_the_locator(module, views):
        """In int8 it looks only at its first patch."""
        layers = int8.quantise(module, views)
        if isinstance(module, LocatorPass) and layers:
            module.predict = lambda pixels, whole=module.predict: whole(pixels) * (torch.arange(16) == 0).view(4, 4)
        return layers

    monkeypatch.setattr(graphs, "quantise", spoiling_the_locator)
    project.run("run", *flags)
    model = project.folder / "model"
    assert "graphs are int8, with a float locator" in project.run("export", str(model), "--onnx", *flags)
    member, locator = (
        {one.data_type for one in onnx.load(next(model.glob(f"{kind}/*/model.onnx"))).graph.initializer}
        for kind in ("members", "locators")
    )
    assert (onnx.TensorProto.INT8 in member, onnx.TensorProto.INT8 in locator) == (True, False)

    # Five seconds would be too few to import torch.
    for module in (identify, predictor, snakeclef.stopping):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: 1e9, perf_counter=lambda: 0))
    assert snakeclef.load(model).identify(project.table_path("test"), minutes=5 / 60)["members"].all()


def test_a_convnet_maps_where_its_class_is_and_a_wrong_graph_is_refused(tmp_path):
    config = tiny_config(backbone="test_resnet", size=128)
    module = SharedPass([network := create_network(config, 6, CPU)]).eval()
    torch.nn.init.normal_(network.backbone.fc.weight)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 128, 128, 3), np.uint8)
    expected = outputs_of(module, pixels)
    with torch.no_grad():  # Zhou et al.'s CAM, from stock timm
        features, weight = (
            network.backbone.forward_features(network.normalise(torch.tensor(pixels))),
            network.backbone.fc.weight,
        )
        label = network.backbone.forward_head(features)[0].argmax()
        heat = torch.einsum("c,chw->hw", weight[label] - weight.mean(0), features[0]).relu()
    np.testing.assert_allclose(expected["map"][0, 0], heat, atol=1e-4)

    write_graph(module, pixels[0], list(expected), tmp_path / "model.onnx")
    graph = OnnxRuntime.load(config, tmp_path / "model.onnx")
    graphs.check_graph(graph, pixels, expected, "it")
    with pytest.raises(RunError, match="differs from torch by 1"):
        graphs.check_graph(graph, pixels, {"outputs": expected["outputs"] / 1.01}, "it")


def test_the_map_is_zero_outside_the_view(project):
    flags = member_settings(views="pair", crop_fraction=1)
    project.run("run", *flags)
    project.run("export", str(project.folder / "model"), *flags)
    wide = Image.open(project.photo("test", 0)).resize((200, 100))
    heat = where_it_looks(exported_networks(Bundle.open(project.folder / "model")), wide)
    assert np.flatnonzero(heat.any(0)).tolist() == list(range(16, 48))
    assert heat.any(1).all()
    assert heat.max() <= 1


@pytest.mark.parametrize("settings", [{}, {"squash": True}])
def test_both_kernels_give_the_same_views_but_for_rounding(settings):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8))
    arguments = photo, tiny_config(size=64, **settings), ["centre", "top-right-flip", "whole"]
    assert np.abs(cutting.cut_views(*arguments).astype(int) - torch_views.cut_views(*arguments)).max() <= 2


def test_the_install_without_torch_has_the_full_ones_version_ranges_and_files():
    full, lite = (tomllib.loads((ROOT / name / "pyproject.toml").read_text()) for name in (".", "lite"))
    extras = chain(*full["project"]["optional-dependencies"].values())
    ranges = {Requirement(line).name: line for line in [*(ROOT / "requirements.txt").read_text().split(), *extras]}
    for ours in map(Requirement, lite["project"]["dependencies"]):  # It may only lower a cap.
        bounds = {one.operator: Version(one.version) for one in ours.specifier}
        for theirs in Requirement(ranges.get(ours.name, ours.name)).specifier:
            assert (operator.le if theirs.operator == "<" else operator.eq)(
                bounds[theirs.operator], Version(theirs.version)
            )
    assert lite["project"]["version"] == full["project"]["version"]
    files, lite_files = (set(one["tool"]["setuptools"]["package-data"]["snakeclef"]) for one in (full, lite))
    assert files <= lite_files
