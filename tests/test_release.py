"""What release 0.1.0 stored still opens, resumes, retrains nothing and gives the same probabilities."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import snakeclef
from helpers import ROOT
from snakeclef.cli import main

CLASSES = ["0", "5", "10", "15", "20", "25"]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in a fresh copy of the stored folder, and returns what it printed."""
    with tarfile.open(ROOT / "tests/fixtures/release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments, recipe=None):
        flags = ["--data=data", "--out=out", f"--recipe={recipe}.toml"] if recipe else []
        code = main([name, *flags, *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert code == 0, printed
        return printed

    return run


def stored():
    patterns = "folds/*seed0.csv", "runs/models/*/weights.safetensors", "runs/models/*/scores-*/logits.parquet"
    return {path: path.read_bytes() for pattern in patterns for path in Path("out").glob(pattern)}


def assert_same_probabilities(recipe, tolerance):
    for split in ("test", "held_out"):
        ours = pd.read_parquet(f"out/runs/recipes/{recipe}/{split}.parquet").set_index("observation_id")
        theirs = pd.read_parquet(f"expected/{recipe}-{split}.parquet").set_index("observation_id")
        assert ours.index.equals(theirs.index)
        np.testing.assert_allclose(ours[CLASSES], theirs[CLASSES], atol=tolerance)


def some_photos():
    return sorted(Path("data").glob("*test_images/*/*.jpg"))[:2]


def test_a_finished_run_trains_and_predicts_nothing_again(command):
    before = stored()
    printed = command("run", recipe="finished")
    assert "train: nothing to do" in printed
    assert "predict: nothing to do" in printed
    assert_same_probabilities("finished", 1e-3)
    command("status", "--check", recipe="finished")
    command("clean", "--unused", "--out=out")
    assert stored() == before
    assert list(Path("out").glob("runs/models/halfway-*/checkpoint.pt"))


def test_its_weights_predict_the_same_again(command):
    assert "train: nothing to do" in command("run", "--redo=predict", recipe="finished")
    assert_same_probabilities("finished", 5e-3)


def test_a_checkpoint_resumes(command):
    assert "resuming in epoch 2, after 48 of its photos" in command("run", recipe="stopped")
    assert_same_probabilities("stopped", 5e-3)


@pytest.mark.parametrize("exported_again", [False, True])
def test_an_export_gives_the_same_probabilities(command, exported_again):
    if exported_again:
        command("export", "again", recipe="finished")
    ours = snakeclef.load("again" if exported_again else "model").identify(some_photos(), code="BR")
    theirs = pd.read_csv("expected/identify.csv", dtype={"class_id": str})
    assert ours["class_id"].tolist() == theirs["class_id"].tolist()
    np.testing.assert_allclose(ours["probability"], theirs["probability"], atol=5e-3)


def test_its_models_can_be_explained(command):
    for model in ("model", *Path("out/runs/models").glob("pim-*")):
        command("explain", model, some_photos()[0], "--out=sheets")
    assert len(list(Path("sheets").iterdir())) == 5
