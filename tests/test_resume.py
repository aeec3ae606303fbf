import errno
import json
import os
import signal
import time

import pytest
import torch

from helpers import PAPER_AUGMENTATION, finish, member_settings, read_text_table
from snakeclef.stopping import Stop

RANDOM = member_settings(backbone="test_resnet", drop_path=0.1, **PAPER_AUGMENTATION)


def stop_after(monkeypatch, polls):
    left = iter(range(polls, -(10**6), -1))
    monkeypatch.setattr(Stop, "is_due", lambda self: self.deadline < float("inf") and next(left) <= 0)
    return "hardware.limit_minutes=60"


def test_a_run_that_is_stopped_again_and_again_ends_bit_for_bit_the_same(project, monkeypatch):
    project.run("run", *RANDOM, out="undisturbed")
    for stage, polls in [("train", 3), ("train", 6), ("train", 11), ("predict", 4)]:
        if stage == "predict":
            assert project.files("features-*/*.npy")
            assert "Trained" not in project.run("train", *RANDOM)
        assert "progress is saved" in project.run(stage, *RANDOM, stop_after(monkeypatch, polls), expect=1)
    project.run("run", *RANDOM)
    assert project.model().read_bytes() == project.model("undisturbed").read_bytes()
    for name in ("logits.parquet", "tiny.csv"):
        assert project.files(name)[0].read_bytes() == project.files(name, "undisturbed")[0].read_bytes()
    assert [json.loads(line)["epoch"] for line in project.files("metrics.jsonl")[0].read_text().splitlines()] == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_saves_and_leaves_none_behind(project, number):
    process = project.start("-m", "snakeclef", "run", extra=[*member_settings(epochs=5000), "hardware.workers=1"])
    while not project.files("metrics.jsonl") and process.poll() is None:
        time.sleep(0.1)
    assert "Another run" in project.refusal()
    os.killpg(process.pid, number)
    output = finish(process, expect=1)
    assert "progress is saved" in output
    assert "Traceback" not in output
    assert torch.load(project.files("checkpoint.pt")[0], weights_only=True)["progress"]["epoch"] >= 1
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_full_disk_or_a_cut_checkpoint_gets_a_message(project, monkeypatch):
    project.run("train", "--set", stop_after(monkeypatch, 3), expect=1)
    (checkpoint,) = project.files("checkpoint.pt")
    good = checkpoint.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda _, file: full(file.write(b"half")))
        assert "disk is full" in project.run("train", "--set", "hardware.checkpoint_minutes=0", expect=1)
    assert checkpoint.read_bytes() == good
    checkpoint.write_bytes(good[: len(good) // 2])
    assert "cut off" in project.refusal("train")


def test_a_newer_format_is_refused(project):
    project.run("train")
    manifest = project.model().with_name("weights.manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "Upgrade snakeclef" in project.refusal()


def test_a_compiled_run_resumes_and_predicts_uncompiled(project, monkeypatch):
    compiled = []
    original = torch.compile
    # Dynamo is what renames the weights; generating code as well would only add a minute.
    monkeypatch.setattr(
        torch, "compile", lambda model, **_: compiled.append(1) or original(model, backend="eager", fullgraph=True)
    )
    project.run("train", "--set", "hardware.compile=true", stop_after(monkeypatch, 3), expect=1)
    assert "resuming" in project.run()
    assert compiled == [1]
    assert all(name.startswith("backbone.") for name in project.weights())


def test_an_interrupted_redo_goes_on_where_it_was(project, monkeypatch):
    folds = member_settings(folds=[0, 1], head_last=False)
    project.run("train", *folds)
    project.run("train", "--redo", "train", *folds, stop_after(monkeypatch, 16), expect=1)
    assert "Not trained" in project.refusal("predict", *folds)
    output = project.run("train", "--redo", "train", *folds)
    assert "tiny (fold 1): resuming" in output
    assert "Trained tiny (fold 0)" not in output
    assert "nothing to do" in project.run("train", *folds)


def test_a_submissions_models_and_file_outlive_later_runs(project, monkeypatch):
    project.run()
    first, model = project.submission(), project.model()
    project.run("train", *member_settings(epochs=9), stop_after(monkeypatch, 2), expect=1)
    project.run("clean", "--unused")
    assert model.exists()
    project.table("test")[5:].to_csv(project.table_path("test"), index=False)
    project.run("run", "--data", str(project.data.rename(project.folder / "other")))
    assert read_text_table(project.files("tiny.data.csv")[0]).equals(first)
