"""Nothing stale is reused, and nothing of the user's is lost."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from helpers import CPU, member_settings, photos, read_text_table, tiny_config
from snakeclef import artifacts
from snakeclef.cli import main
from snakeclef.config import keys
from snakeclef.config import member as members
from snakeclef.config.member import MemberConfig
from snakeclef.runtime.migration import sampled_digest
from snakeclef.vision.models.building import create_network


def test_a_changed_default_changes_the_key(monkeypatch):
    def keyed(**settings):
        return keys.step_settings(MemberConfig(backbone="resnet18", **settings), "fine-tune")

    before = keyed()
    monkeypatch.setattr(members.TrainingConfig.model_fields["weight_decay"], "default", 0.1)
    try:
        for config in (members.TrainingConfig, MemberConfig):
            config.model_rebuild(force=True)
        assert keyed() == before | {"weight_decay": 0.1}
        assert keyed(weight_decay=0.05) == before
    finally:
        monkeypatch.undo()
        for config in (members.TrainingConfig, MemberConfig):
            config.model_rebuild(force=True)


def test_every_unkeyed_value_is_of_a_setting():
    settings = MemberConfig(backbone="resnet18").model_dump()
    assert set(keys.UNKEYED_VALUES) < {*settings, *(f"pim.{name}" for name in settings["pim"])}


@pytest.mark.parametrize("source", ["weights", "local-dir"])
def test_any_change_to_a_local_checkpoint_gives_new_features_and_weights(project, source):
    state = create_network(tiny_config(), 6, CPU).backbone.state_dict() | {"decoder": torch.zeros(2**23)}
    (folder := project.folder / "start").mkdir()
    config = {"architecture": "test_vit", "num_classes": 6, "pretrained_cfg": {"classifier": "head"}}
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "model.safetensors"
    start = {"weights": str(path)} if source == "weights" else {"backbone": f"local-dir:{folder}", "pretrained": True}
    sampled, heads = set(), set()
    for scale in (1, -2):
        save_file(
            {name: tensor.contiguous() for name, tensor in state.items()} | {"norm.weight": torch.ones(64) * scale},
            path,
        )
        sampled.add(sampled_digest(path))
        assert "Trained tiny" in project.run("train", *member_settings(frozen=True, **start))
        heads = {file.read_bytes() for file in project.files("weights.safetensors")}
    assert len(sampled) == 1  # The change lies between 0.1.0's samples.
    assert len(heads) == 2


def test_a_large_file_that_is_damaged_in_place_is_noticed(project, monkeypatch):
    monkeypatch.setattr(artifacts, "REHASH_BYTES", 1000)
    project.run()
    project.run("status", "--check")
    path = project.model()
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    assert "Not trained" in project.refusal("predict")


def lay(folder, first_label, prefix=""):
    """The same names and labels every time, and other photos."""
    for label in (0, 1):
        photos(folder, [f"train/{prefix}{label}/{number}.jpg" for number in range(10)], first_label + label)
        photos(folder, [f"test/{label}.jpg"], first_label + label)
    return "--data", str(folder)


def contents(project):
    paths = [*project.files("folds/*.csv"), *project.files("submissions/*.*")]
    return {path.read_bytes() for path in paths}


@pytest.mark.parametrize("way", ["another folder", "in its place", "swapped", "after clean"])
def test_other_data_of_the_same_name_overwrites_nothing(own, way):
    lizards = lay(own.folder / "lizards/data", 0)
    own.run("run", *lizards)
    before = contents(own)
    if way == "after clean":
        own.run("clean", "--all")
    if way == "swapped":
        (own.folder / "lizards/data").rename(own.folder / "lizards/old")
    place = "lizards/data" if way in ("in its place", "swapped") else "vipers/data"
    vipers = lay(own.folder / place, 4, "viper" if way == "swapped" else "")
    own.run("run", *vipers)
    assert before < contents(own)
    assert len(own.files("folds/*.csv")) == len(own.files("submissions/*.html")) == 2
    own.run("status", "--check", *vipers)
    if way == "another folder":
        assert "train: nothing to do" in own.run("run", *lizards)
        assert len(own.files("folds/*.csv")) == 2


def test_moved_or_copied_data_keeps_its_name_and_an_edited_copy_gets_another(own):
    own.run("run", *lay(own.folder / "first/data", 0))
    shutil.copytree(own.folder / "first", own.folder / "copy")
    assert "submit: nothing to do" in own.run("run", "--data", str(own.folder / "copy/data"))
    (own.folder / "copy").rename(own.folder / "moved")
    (own.folder / "moved/data/train/0/0.jpg").unlink()
    own.run("folds", "--data", str(own.folder / "moved/data"))
    assert len(own.files("folds/*.csv")) == 1
    own.run("folds", "--data", str(own.folder / "first/data"))
    assert [path.name.partition("-5fold")[0] for path in own.files("folds/*.csv")] == ["data", "first-data"]


def test_a_submission_that_the_user_edited_is_kept(project):
    project.run()
    (path,) = project.files("tiny.csv")
    path.write_text(edited := path.read_text() + "1,5\n")
    project.run()
    assert project.files("tiny.data.csv")[0].read_text() == edited
    project.run("run", "--set", "priors.kind=masks")
    assert len(project.files("submissions/*.html")) == 2


@pytest.mark.parametrize("flag", ["--unused", "--all"])
def test_clean_deletes_only_what_we_wrote_and_understand(project, flag):
    folders = []
    for seed in range(5):
        project.run("run", *member_settings(seed=seed, epochs=1))
        folders.append(project.folder / "out" / project.report()["models"][0]["folder"])
    unused, future, future_checkpoint, annotated, _ = folders
    manifest = future / "weights.manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    (future_checkpoint / "weights.manifest.json").unlink()
    torch.save({"format": 2}, future_checkpoint / "checkpoint.pt")
    theirs = [annotated / "notes.txt", unused.parent / "my-yolo/best.pt", unused.parents[1] / "cache/hub/model.bin"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the user's")
    project.run("clean", flag)
    assert not unused.exists()
    assert all(path.exists() for path in theirs)
    assert all((folder / "weights.safetensors").exists() for folder in (future, future_checkpoint, annotated))
    if flag == "--all":
        assert not [*project.files("recipes/*"), *project.files("audits/*")]


@pytest.mark.parametrize("has_run", [True, False])
def test_clean_keeps_a_model_whose_logits_another_recipe_names(project, monkeypatch, has_run):
    project.run()
    (logits,) = project.files("logits.parquet")
    (blend := project.folder / "blend.toml").write_text(f'[members.earlier]\nscores = "{logits}"')
    if has_run:
        project.run("run", "--recipe", str(blend))
    else:
        monkeypatch.chdir(project.folder)
    project.run("run", *member_settings(epochs=1))
    project.run("clean", "--unused")
    assert logits.exists()


def test_a_cut_record_stops_clean_before_it_deletes_a_model(project):
    project.run("train")
    project.files("recipe.json")[0].write_text('{"format": 1, "sett')
    project.run("clean")
    assert "recipe.json is damaged" in project.refusal("clean", "--unused")
    assert project.files("weights.safetensors")


def test_no_cut_file_gives_a_traceback_or_another_result(project):
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    flags = member_settings(
        frozen=True, tuned_blocks=1, epochs=1, views="centre", weights=str(project.folder / "start.pth")
    )
    project.run("run", *flags, out="whole")
    expected = pd.read_parquet(project.files("test.parquet", "whole")[0]).iloc[:, 4:]
    files = [path.relative_to(project.folder / "whole") for path in project.files("*", "whole") if path.is_file()]
    for file in {
        path.name if path.stem.isalpha() or path.suffix == ".json" else path.parent: path for path in files
    }.values():
        shutil.rmtree(project.folder / "out", ignore_errors=True)
        shutil.copytree(project.folder / "whole", project.folder / "out")
        path = project.folder / "out" / file
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        redo = ["--redo", "predict" if file.parts[1] == "cache" else "submit"]
        assert main(["status", *project.flags(), *flags]) in (0, 2), file
        if main(["run", *project.flags(), *flags, *redo]) == 0:
            np.testing.assert_allclose(
                pd.read_parquet(project.files("test.parquet")[0]).iloc[:, 4:], expected, atol=1e-3
            )
        else:
            assert file.name in project.capsys.readouterr().err


def test_identify_replaces_only_its_own_untouched_files(project):
    project.run()
    project.run("export", str(model := project.folder / "model"))

    def identify(out, source=None):
        return main(["identify", str(model), str(source or project.photo("test", 0).parent), "--out", str(out)])

    before = project.table_path("train").read_bytes()
    assert identify(project.table_path("train")) == 2
    assert project.table_path("train").read_bytes() == before
    (project.folder / "mine-details.csv").write_text("my,notes\n")
    assert identify(project.folder / "mine.csv") == 2
    out = project.folder / "named.csv"
    assert [identify(out), identify(out, project.table_path("test")), identify(out)] == [0, 0, 0]
    read_text_table(out).assign(class_id="corrected").to_csv(out, index=False)
    assert identify(out) == 2

    description = (model / "model.json").read_text()
    (model / "model.json").write_text(description.replace("sharpness", "sharpnesz"))
    assert identify(project.folder / "new.csv") == 2
    (model / "model.json").write_text(description)
    for name in ("members/tiny/model.safetensors", "members/tiny/config.json", "gallery.npz", "priors.parquet"):
        whole = (model / name).read_bytes()
        (model / name).write_bytes(whole[:-9] + bytes(9))
        project.capsys.readouterr()
        assert identify(project.folder / "new.csv") == 2
        assert f"{name} is damaged" in project.capsys.readouterr().err
        (model / name).write_bytes(whole)
