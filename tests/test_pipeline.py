"""The commands, as a user runs them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from helpers import CPU, ROOT, member_settings, read_text_table, tiny_config
from snakeclef import artifacts
from snakeclef.cli import main
from snakeclef.commands.parser import STAGES
from snakeclef.tables.synthetic import ANSWERS, TEST_ROOT, TRAIN_ROOT
from snakeclef.vision.models.building import create_network


def stages_run(output):
    return [stage for stage in STAGES if f"{stage}: nothing to do" not in output]


def test_run_all_takes_the_demo_far_above_chance_and_then_does_nothing(tmp_path, capsys):
    def run_all():
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", ROOT / "run_all.sh"], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*")}

    output, files = run_all()
    assert "SYNTHETIC" in output
    assert re.search(r"Cost.*about \d+ (s|min).* MB of disk", output)
    answers = tmp_path / "runs/synthetic" / ANSWERS
    main(["score", str(tmp_path / "submissions/demo.csv"), "--answers", str(answers), "--json"])
    assert json.loads(capsys.readouterr().out)["macro_f1"] > 0.6  # chance is 0.04
    assert run_all()[1] == files


def test_what_a_run_leaves(project):
    project.run("run", *member_settings(folds=[0, 2], views="ten-crop"), "decisions.objective=accuracy")
    train, test, submission = project.table("train"), project.table("test"), project.submission()
    assert list(submission) == ["ObservationId", "class_id"]
    assert submission["ObservationId"].tolist() == test["observation_id"].unique().tolist()
    classes = ["0", "5", "10", "15", "20", "25"]
    probabilities = pd.read_parquet(project.files("test.parquet")[0]).set_index("observation_id")[classes]
    assert probabilities.idxmax(axis=1).to_dict() == submission.set_index("ObservationId")["class_id"].to_dict()

    folds = read_text_table(project.files("*-seed0.csv")[0])
    held_out = pd.read_parquet(project.files("held_out.parquet")[0])
    assert set(held_out["observation_id"]) == set(train["observation_id"][folds["fold"].isin(["0", "2"])])
    accuracy = (held_out[classes].idxmax(axis=1) == held_out["class_id"]).mean()
    assert project.report()["held_out"]["ensemble"]["accuracy"] == pytest.approx(accuracy)
    assert project.report()["seconds"]["train"] > 0

    path = project.files("logits.parquet")[0]
    logits, views = pd.read_parquet(path).set_index("file_path"), pd.read_parquet(path.with_name("views"))
    assert set(logits.index) == {*test["file_path"], *folds["file_path"][folds["fold"] == "0"]}
    assert len(views.drop_duplicates(["file_path", "view"])) == len(views) == 10 * len(logits)
    mean = views[classes].astype(float).groupby(views["file_path"]).mean()
    np.testing.assert_allclose(mean.loc[logits.index], logits, atol=1e-6)
    lines = [json.loads(line) for line in project.files("metrics.jsonl")[0].read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2]
    assert {"loss", "lr", "held_out_accuracy"} <= set(lines[-1])
    assert not project.files("checkpoint.pt")


def test_a_member_on_all_the_data_has_no_held_out_score(project):
    assert "no score" in project.run("run", *member_settings(folds=[]))
    assert project.report()["held_out"]["ensemble"] is None


def test_only_what_depends_on_a_change_reruns(project):
    assert stages_run(project.run()) == list(STAGES)
    assert stages_run(project.run()) == []
    assert stages_run(project.run("run", "--set", "priors.fields=[country]")) == ["priors", "ensemble", "submit"]
    assert stages_run(project.run("run", *member_settings(views="centre"))) == list(STAGES)[3:]
    assert stages_run(project.run()) == ["ensemble", "submit"]
    assert stages_run(project.run("run", "--set", "hardware.card_batch=4")) == []
    assert "train" in stages_run(project.run("run", "--redo", "train"))

    first = project.model()
    before = first.read_bytes()
    assert "train" in stages_run(project.run("run", "--set", "folds.seed=1"))
    assert "train" in stages_run(project.run("run", *member_settings(epochs=1)))
    assert len(project.files("weights.safetensors")) == 3 * 2  # each fine-tuned, and with its classifier retrained
    assert first.read_bytes() == before


def test_a_changed_photo_or_label_is_noticed_and_a_move_is_not(project):
    project.run()
    shutil.copytree(project.folder / "out", project.folder / "moved")
    os.utime(project.photo("train", 0))
    assert stages_run(project.run(out="moved")) == []

    Image.new("RGB", (40, 40)).save(project.photo("test", 0))
    assert "Run train and predict first" in project.refusal("submit")
    assert stages_run(project.run())[:1] == ["predict"]
    train = project.table("train")
    train.assign(class_id=train["class_id"].replace("25", "20")).to_csv(project.table_path("train"), index=False)
    assert "Not trained" in project.refusal("predict")


def test_after_an_edit_cheap_stages_rerun_and_costly_ones_name_redo(project, monkeypatch):
    project.run()
    monkeypatch.setattr(artifacts, "source_digest", lambda costly: "edited")
    output = project.run()
    assert stages_run(output) == ["prepare", "folds", "priors", "ensemble", "submit"]
    assert "--redo train" in output
    assert "--redo predict" in output
    assert project.report()["models"][0]["made_by_older_code"]


def test_status_writes_nothing_and_clean_spares_weights_unless_asked(project):
    assert "photos to check" in project.run("status")
    assert not (project.folder / "out").exists()
    project.run("train")
    assert re.search(r"train +tiny \(fold 0\): up to date\n +predict +tiny \(fold 0\): not made", project.run("status"))
    project.run("status", "--check", expect=1)
    project.run("run", *member_settings(epochs=1))
    project.run("status", "--check", *member_settings(epochs=1))
    for flags, left in [((), 4), (("--unused",), 2), (("--all",), 0)]:
        project.run("clean", *flags)
        assert len(project.files("weights.safetensors")) == left
    assert len(project.submission()) == 18


def test_photo_roots_are_found_wherever_they_are_and_the_best_whole_size_wins(project):
    small, train = project.data / TRAIN_ROOT, project.data / "train"
    shutil.copytree(small, train / "SnakeCLEF2022-medium_size/SnakeCLEF2022-medium_size")
    shutil.copytree(small, train / "SnakeCLEF2022-large_size")
    shutil.rmtree(next((train / "SnakeCLEF2022-large_size/2021").glob("Fictus0*")))
    shutil.move(project.data / TEST_ROOT, project.data / "test/SnakeCLEF2022-large_size")
    shutil.move(project.table_path("train"), train)
    output = project.run("prepare")
    assert "TrainMetadata.csv are in train/SnakeCLEF2022-medium_size/SnakeCLEF2022-medium_size" in output
    assert "TestMetadata.csv are in test/SnakeCLEF2022-large_size" in output
    assert f"are in {TRAIN_ROOT}" in project.run("prepare", "--set", "data.photo_size=small")


def test_bad_photos_are_listed_and_every_observation_gets_a_row(project):
    test = project.table("test")
    for row in test.index[test["observation_id"] == test["observation_id"][0]]:
        project.photo("test", row).unlink()
    project.photo("train", 3).write_text("not a photo")
    assert "data.max_bad_photos" in project.refusal()
    project.run("run", "--set", "data.max_bad_photos=0.1")
    assert set(project.submission()["ObservationId"]) == set(test["observation_id"])
    assert project.report()["test"]["without_photos"] == 1
    listed = set(read_text_table(project.files("problems.csv")[0])["file_path"])
    assert {test["file_path"][0], project.table("train")["file_path"][3]} <= listed


def drop_column(project, split, name):
    project.table(split).drop(columns=name).to_csv(project.table_path(split), index=False)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda project: shutil.rmtree(project.data), "is not a folder"),
        (lambda project: project.table_path("test").unlink(), "but not SnakeCLEF2022-TestMetadata.csv"),
        (lambda project: shutil.rmtree(project.data / TEST_ROOT), "None of the photos in SnakeCLEF2022-Test"),
        (lambda project: drop_column(project, "train", "class_id"), "no column class_id"),
        (lambda project: drop_column(project, "test", "code"), "no column code"),
        (lambda project: (project.folder / "tiny.toml").write_text("[members"), "TOML"),
    ],
)
def test_bad_data_gets_one_message(project, damage, message):
    damage(project)
    refusal = project.refusal()
    assert message in refusal
    assert refusal.count("\n") == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("members.tiny.backbone=resnet81", "Did you mean resnet"),
        ("members.tiny.weights=absent.pth", "not a file"),
        ("members.tiny.folds=[7]", "validated on fold 7"),
        ("members.tiny.pretrained=true", "Cannot get the weights of test_vit"),
        ("priors.fields=[habitat]", "'habitat'"),
    ],
)
def test_a_bad_setting_is_refused_before_any_training(project, monkeypatch, setting, message):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    assert message in project.refusal("run", "--set", setting)
    assert not project.files("metrics.jsonl")


def test_outside_scores_are_joined_by_photo_and_class_and_need_neither_photos_nor_torch(project):
    answers = read_text_table(project.data / ANSWERS)
    test = project.table("test").merge(answers, left_on="observation_id", right_on="ObservationId")
    rows = pd.concat([project.table("train"), test]).sample(frac=1, random_state=0)
    scores = 30.0 * pd.get_dummies(rows["class_id"]).set_axis(rows["file_path"])  # columns in the order of text
    scores.reset_index().to_parquet(project.folder / "theirs.parquet")
    (project.folder / "tiny.toml").write_text('[members.mate]\nscores = "theirs.parquet"')
    shutil.rmtree(project.data / TEST_ROOT)
    program = (
        "import sys; from snakeclef.cli import main; sys.exit(main(['run', *sys.argv[1:]]) or 'torch' in sys.modules)"
    )
    assert project.start("-c", program).wait() == 0
    pd.testing.assert_frame_equal(project.submission(), answers)
    assert project.report()["held_out"]["ensemble"]["macro_f1"] == 1

    for bad, message in [
        (scores.drop(columns="5"), "no column 5"),
        (scores * np.nan, "not finite"),
        (scores[:9], "no row"),
    ]:
        bad.reset_index().to_parquet(project.folder / "theirs.parquet")
        assert message in project.refusal()


def test_frozen_members_share_one_pass_over_the_photos(project, monkeypatch):
    from snakeclef.vision.data.photos import Photos

    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    (project.folder / "tiny.toml").write_text("""
        every_member = {backbone = "test_vit", weights = "start.pth", size = 32, frozen = true, views = "centre"}
        members.tuned = {tuned_blocks = 2, epochs = 2}
        members.head = {folds = "all"}
        members.costly = {max_photos = 10}
    """)
    opened, original = [], Photos.open
    monkeypatch.setattr(Photos, "open", lambda *arguments: opened.append(1) or original(*arguments))
    assert "Left out costly" in project.run("run", "--set", "hardware.workers=0", "hardware.processes=1")
    assert len(opened) == len(project.table("train")) + len(project.table("test"))
    assert project.report()["held_out"]["ensemble"]["folds"] == [0]
    assert project.report()["held_out"]["members_by_photo_without_priors"]["head"]["photos"] > 100


def test_large_photos_are_shrunk_once_and_look_the_same(project):
    from snakeclef.pipeline import Pipeline
    from snakeclef.runtime.context import open_context
    from snakeclef.vision.data.photos import Photos, ShrunkPhotos

    for row in range(0, 40, 2):
        Image.open(project.photo("train", row)).resize((400, 300)).save(project.photo("train", row))
    project.run("train")
    job = Pipeline(open_context(project.data, str(project.folder / "tiny.toml"), project.folder / "out")).jobs[0]
    pack = ShrunkPhotos.plan(job.workspace.cache, job.labelled, job.config)
    assert (len(pack.table), pack.bytes_to_write()) == (20, 0)
    pack.shards[0].write_bytes(pack.shards[0].read_bytes()[:-20])
    project.run("train", "--redo", "train")
    packed, in_place = Photos.of(project.data, job.labelled, pack), Photos.of(project.data, job.labelled)
    assert packed.for_training(2).shape == (64, 85, 3)
    for row in range(10):
        small = np.asarray(packed.for_training(row))
        assert np.abs(np.asarray(small, float) - np.asarray(in_place.open(row).resize(small.shape[1::-1]))).mean() < 5


def test_score_takes_answers_for_some_observations_in_any_order(tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("ObservationId,class_id\n1,7\n2,7\n3,8\n4,9\n")
    (tmp_path / "answers.csv").write_text("observation_id;Class_ID\n3.0;8\n1;7\n2;8\n")
    command = ["score", str(tmp_path / "mine.csv"), "--answers", str(tmp_path / "answers.csv"), "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {"macro_f1": 2 / 3, "accuracy": 2 / 3, "observations": 3}
    )
    (tmp_path / "mine.csv").write_text("ObservationId,class_id\n1,7\n")
    assert main(command) == 2
    assert "no row for 2 observations" in capsys.readouterr().err


def test_a_strip_of_one_pixel_goes_through_to_the_report(project):
    for row in range(0, 111, 2):
        Image.new("RGB", (12000, 1), (row, 0, 0)).save(project.photo("train", row))
    project.run()
    assert "data:image/jpeg" in project.files("tiny.html")[0].read_text()
