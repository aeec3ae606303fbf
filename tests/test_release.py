"""What release 0.1.0 stored still opens, resumes, retrains nothing and gives the same probabilities."""

import shlex
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import snakeclef.stages.prepare
from helpers import ROOT, photos
from snakeclef.cli import main
from snakeclef.config.member import MemberConfig
from snakeclef.errors import InputError
from snakeclef.pipeline import Pipeline
from snakeclef.runtime import migration
from snakeclef.runtime.context import open_context
from snakeclef.tables.layouts.snakeclef import TRAIN
from snakeclef.tables.synthetic import TRAIN_ROOT, write_download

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


def test_a_model_with_its_own_head_penalty_is_found_with_or_without_the_new_setting():
    """0.1.0's keys for these, from its `training_settings`."""
    old = {"backbone": "resnet18", "head_penalty": 0.5}
    for first in ({}, {"head_first_penalty": 0.5}):
        assert migration.released_settings(MemberConfig(**old, **first), "retrain classifier") == [old]
    assert migration.released_settings(MemberConfig(**old, head_first_penalty=3), "retrain classifier") == []
    # One that it trained without head_last needs only its classifier retrained.
    config = MemberConfig(backbone="resnet18", head_penalty=3, crop_fraction=1)
    assert {"backbone": "resnet18", "head_last": False} in migration.released_settings(config, "fine-tune")


def test_its_checkpoint_does_not_replace_a_model_that_was_fine_tuned_since(command):
    command("train", "--set=members.halfway.head_last=false", recipe="stopped")
    before = stored()
    assert "Trained" not in command("train", recipe="stopped")
    assert stored().items() > before.items()


def test_its_pim_model_is_found_although_pim_now_has_a_warm_up():
    config = MemberConfig(backbone="resnet18", head="pim")
    assert config.training_steps == ("fit head", "fine-tune")
    assert {"backbone": "resnet18", "head": "pim"} in migration.released_settings(config, "fine-tune")


def test_a_changed_recipe_says_how_to_keep_its_pim_model(command):
    changed = "--set", "members.pim.batch=32", "members.pim.pim.projection=mlp", "members.pim.pim.block_loss=0.5"
    advice = " ".join(command("train", *changed, recipe="finished").split()).partition("stop and add: --set ")[2]
    assert "train: nothing to do" in command(
        "train", *changed, *shlex.split(advice.split(" Cost")[0]), recipe="finished"
    )
    assert "members.pim.batch=16" in advice


def test_a_member_starts_from_its_pim_model(command):
    more = 'backbone="test_efficientnet", size=64, batch=16, epochs=1, head="pim", pim={width=16}, start_from="pim"'
    printed = command("run", f"--set=members.more={{{more}}}", recipe="finished")
    assert ("Trained more" in printed, "Trained pim" in printed) == (True, False)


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


def test_an_export_without_a_gallery_is_never_sure_and_says_so(command):
    printed = command("identify", "model", *some_photos(), "--code=BR")
    assert "never sure. Export it again" in printed
    assert "Not sure" in printed
    named = snakeclef.load("model").identify(some_photos()[0].parent)
    assert not named["sure"].any()
    assert named["medically_important"].min() >= 0.5


def test_an_export_that_has_no_digests_is_refused_if_half_is_zeroed(command):
    path = Path("model/members/tuned/model.safetensors")
    half = path.stat().st_size // 2
    path.write_bytes(path.read_bytes()[:-half] + bytes(half))
    with pytest.raises(InputError, match="is damaged"):
        snakeclef.load("model")


def test_a_model_is_found_by_its_checkpoints_samples_only_until_the_checkpoint_changes(command, monkeypatch):
    command("train", recipe="finished")
    sampled = migration.sampled_digest(Path("start.safetensors"))
    monkeypatch.setattr(migration, "sampled_digest", lambda path: sampled if path else "")
    Path("start.safetensors").write_bytes(Path("start.safetensors").read_bytes()[:-2] + b"\x00\x3c")
    printed = command("status", recipe="finished")
    assert "frozen (fold 0): not made" in printed
    assert "tuned (fold 0): out of date" in printed


def test_its_photos_keep_their_folds_when_some_are_relabelled_and_renamed(command):
    (folds,) = Path("out/folds").glob("*seed0.csv")
    before, table = pd.read_csv(folds)["fold"], pd.read_csv(f"data/{TRAIN}", dtype=str, keep_default_na=False)
    table.loc[table["observation_id"] == table["observation_id"][table["class_id"] == "0"].iloc[0], "class_id"] = "5"
    for row in range(0, 40, 3):
        Path("data", TRAIN_ROOT, table["file_path"][row]).rename(Path("data", TRAIN_ROOT, f"{row}.jpg"))
        table.loc[row, "file_path"] = f"{row}.jpg"
    table.to_csv(f"data/{TRAIN}", index=False)
    command("folds", recipe="finished")
    assert pd.read_csv(folds)["fold"].equals(before)


def test_near_duplicates_that_it_missed_retrain_nothing_and_are_not_scored(command, monkeypatch):
    folds = pd.read_csv(next(Path("out/folds").glob("*seed0.csv")), dtype=str).drop_duplicates("fold").set_index("fold")
    with_checks = snakeclef.stages.prepare.with_checks

    def with_a_burst(*arguments):
        dataset = with_checks(*arguments)
        is_frame = dataset.photos["file_path"].isin(folds["file_path"][["0", "1"]])
        return replace(dataset, photos=dataset.photos.assign(burst=np.where(is_frame, "one", "")))

    monkeypatch.setattr(snakeclef.stages.prepare, "with_checks", with_a_burst)
    before = stored()
    assert "photos are not scored" in command("run", recipe="finished")
    assert stored() == before
    expected = set(pd.read_parquet("expected/finished-held_out.parquet")["observation_id"])
    scored = set(pd.read_parquet("out/runs/recipes/finished/held_out.parquet")["observation_id"])
    assert scored == expected - set(folds["observation_id"][["0", "1"]])

    (path,) = Path("out/folds").glob("*seed0.csv")
    earlier = pd.read_csv(path)["fold"].tolist()
    photos(Path("data", TRAIN_ROOT), ["added.jpg"])
    with Path("data", TRAIN).open("a") as table:
        table.write("7,False,Fictus0 speciesa,Brazil,BR,0,added.jpg\n")
    command("folds", recipe="finished")
    assert pd.read_csv(path)["fold"].tolist()[:-1] == earlier


def test_other_data_of_the_same_name_leaves_its_files_alone(command):
    before = stored()
    write_download(Path("vipers/data"), classes=4, most=12, test_each=1, side=36)
    command("folds", "--data=vipers/data", recipe="finished")
    assert stored().items() > before.items()


def test_copies_that_it_trained_on_despite_a_users_folds_still_train_after_a_move(command):
    """0.1.0 gave such copies fold -1, so its models' keys count them."""
    (memo,) = Path("out/runs/audits/data").glob("checks-*.parquet")
    folds, checks = pd.read_csv(next(Path("out/folds").glob("*seed0.csv"))), pd.read_parquet(memo)
    folds.to_csv("own.csv", index=False)
    pair = folds.drop_duplicates("fold")[:2]
    checks.loc[checks["location"].isin(f"{TRAIN_ROOT}/" + pair["file_path"]), "original"] = "one"
    checks.to_parquet(memo)
    run = Pipeline(open_context(Path("data").rename("moved"), "finished.toml", Path("out"), ["folds.file=own.csv"]))
    always = run.folds.train["observation_id"][run.folds.train["fold"] == -1].astype(int)
    assert set(always) == set(pair["observation_id"])


@pytest.mark.parametrize("first", [(), ("clean", "--all", "--out=out"), ("compare", "--out=out")])
def test_its_result_is_kept_as_an_experiment_before_it_is_replaced(command, first):
    before = {
        name: Path(f"out/submissions/finished{Path(name).suffix}").read_bytes()
        for name in ("submission.csv", "report.json", "report.html")
    }
    if first:
        command(*first)
    if "clean" not in first:
        assert "001-finished" in command("run", "--set", "priors.kind=masks", recipe="finished")
    assert {name: Path("out/submissions/experiments/001-finished", name).read_bytes() for name in before} == before
    table = command("compare", "--out=out").split("\n\n")[0]
    assert " 10 validation observations" in table
    assert " 0.893 " in table
    assert ('priors.kind="masks"' in table) == ("clean" not in first)
