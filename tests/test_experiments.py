"""The log of experiments, compare, and TensorBoard's events."""

import io
import json
import re
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import f1_score
from tensorboardX.proto.event_pb2 import Event

from helpers import member_settings, photos, write_locator
from snakeclef.cli import main
from snakeclef.scoring.metrics import bootstrap
from snakeclef.vision.training import feature_cache, fine_tune


@pytest.fixture
def probe(tmp_path):
    return member_settings(backbone=write_locator(tmp_path / "vit"), frozen=True, pretrained=True, folds="all")


def compare(project, *arguments, expect=0):
    assert main(["compare", "--out", str(project.folder / "out"), *arguments]) == expect
    return "".join(project.capsys.readouterr())


def tables(output):
    """The numbers of the runs in each table."""
    numbers = [set(map(int, re.findall(r"^(\d+) ", part, re.MULTILINE))) for part in output.split("\n\n")]
    return [table for table in numbers if table]


def kept(project):
    return sorted(path.name for path in project.folder.glob("out/submissions/experiments/*"))


def test_each_result_is_kept_once_and_compared_with_the_best(project):
    assert "no experiment" in compare(project, expect=2)
    weak, validation, submissions = member_settings(head_last=False), [], []
    for settings in (weak, []):
        output = project.run("run", *settings)
        validation.append(pd.read_parquet(project.files("held_out.parquet")[0]))
        submissions.append(project.files("tiny.csv")[0].read_bytes())
    assert submissions[0] != submissions[1]
    assert re.search(r"experiment 2\. The one that it replaced is in \S+001-tiny", output)
    assert "experiment 1. " in project.run("run", *weak)
    assert "experiment" not in project.run("run", *weak, "--redo", "ensemble").replace(str(project.folder), "")
    project.run("clean", "--all")
    assert kept(project) == ["001-tiny", "002-tiny"]
    assert [path.read_bytes() for path in project.files("submission.csv")] == submissions

    scores = [f1_score(table["class_id"], table["answer"], average="macro") for table in validation]
    assert scores[0] < scores[1]
    columns = validation[0]["class_id"], validation[0]["answer"], validation[1]["answer"]
    gain = bootstrap(*(pd.Index(sorted(project.table("train")["class_id"].unique())).get_indexer(c) for c in columns))
    output = compare(project)
    best, other = re.findall(r"^\d .*", output, re.MULTILINE)
    assert re.match(rf"2 .* {scores[1]:.3f} .* the best$", best)
    assert f" {scores[0]:.3f} " in other
    assert f"{scores[0] - scores[1]:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})" in other
    assert other.endswith("  members.tiny.head_last=false")
    assert "The best, 2, has members.tiny.head_last=true" in output
    assert tables(compare(project, "1")) == [{1}]
    assert "no experiment 7" in compare(project, "7", expect=2)

    record = project.files("experiment.json")[0]
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    output = compare(project)
    assert "Upgrade snakeclef" in output
    assert tables(output) == [{2}]
    record.write_text("{")
    assert "damaged" in compare(project)


def test_only_runs_of_one_split_share_a_table(project, probe):
    project.run("run", *probe)
    every_fold = pd.read_parquet(project.files("held_out.parquet")[0])
    project.run("run", *probe, "members.tiny.folds=[0]")
    project.run("run", *probe, "members.tiny.folds=[1]")
    project.run("run", *probe, "folds.seed=1")
    project.run("run", *probe, "members.tiny.folds=[]")
    train = project.table("train")
    train.loc[train["observation_id"] == train["observation_id"][0], ["class_id", "binomial_name"]] = train.iloc[-1][
        ["class_id", "binomial_name"]
    ].tolist()
    train.to_csv(project.table_path("train"), index=False)
    project.run("run", *probe)
    output = compare(project)
    assert tables(output) == [{1, 2}, {3}, {4}, {6}, {5}]
    assert f" {(every_fold['fold'] == 0).sum()} validation observations" in output.splitlines()[0]
    assert "Do not compare" in output
    assert tables(compare(project, "1", "3")) == [{1, 3}]


def test_extra_data_is_a_setting_that_differs(project, probe):
    photos(more := project.folder / project.table("train")["binomial_name"][0], ["a.jpg"])
    for settings in ([], [f"extra.more.path={more}"]):
        project.run("run", *probe, "members.tiny.folds=[0]", *settings)
    assert set(re.findall(r"extra\.\S+=.", compare(project))) == {'extra.more.path="', "extra.more.path=n"}


def test_a_runs_time_includes_the_features_and_models_that_it_reused(project, probe, monkeypatch):
    """On a clock that moves by 100 s for each photo that goes through the backbone, and otherwise stands."""
    now, infer = [0], feature_cache.infer

    def slow_infer(*arguments):
        for chunk, outputs in infer(*arguments):
            now[0] += 100 * len(chunk)
            yield chunk, outputs

    monkeypatch.setattr(feature_cache, "infer", slow_infer)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for setting in ("priors.kind=smoothed", "priors.kind=masks", "members.tiny.head_penalty=3"):
        project.run("run", *probe, setting)
    times = [sum(json.loads(path.read_text())["seconds"].values()) for path in project.files("experiment.json")]
    assert now[0] == 100 * (3 * len(project.table("train")) + 2 * len(project.table("test")))  # the centre, and a pair
    assert times == pytest.approx([now[0]] * 3)
    project.run("run", *probe, "pseudo_labels.rounds=1")  # It also trains on the test photos' centres.
    assert sum(project.report()["seconds"].values()) == pytest.approx(now[0])
    project.run("clean")
    assert not project.files("features-*")


def read_events(path):
    """A record is its length, a checksum, the event and another checksum."""
    events, data = [], path.read_bytes()
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    return events


def curve(events, tag):
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def test_the_events_hold_the_whole_curve_after_a_resume_and_leave_training_as_it_is(project, monkeypatch):
    settings = member_settings(epochs=3, head_last=False, views="centre", randaugment="rand-m9", mixup=0.5)
    with monkeypatch.context() as patch:
        patch.setattr(
            fine_tune,
            "event_log",
            lambda job, inputs, so_far, _, real=fine_tune.event_log: real(job, inputs, so_far, 1),
        )
        project.run("run", *settings, out="plain")
    assert not project.files("events.*", "plain")

    def killed_in_the_second_epoch(network, job, epochs_done, machine, real=fine_tune.validation_scores):
        if epochs_done == 2:
            raise KeyboardInterrupt
        return real(network, job, epochs_done, machine)

    with monkeypatch.context() as patch:
        patch.setattr(fine_tune, "validation_scores", killed_in_the_second_epoch)
        project.run("run", *settings, "hardware.checkpoint_minutes=0", expect=1)
    assert "resuming" in project.run("run", *settings)
    assert project.model().read_bytes() == project.model("plain").read_bytes()

    first, last = map(read_events, project.files("events.out.tfevents.*"))
    lines, folds = project.report()["models"][0]["learning"], pd.read_csv(project.files("*seed0.csv")[0])
    steps = [epoch * (folds["fold"] != 0).sum() for epoch in (1, 2, 3)]
    assert (last[1].step, last[1].session_log.status) == (0, last[1].session_log.START)
    assert curve(first, "train/loss") == curve(last, "train/loss")[:1]
    np.testing.assert_allclose(
        curve(last, "train/loss"), list(zip(steps, [line["loss"] for line in lines], strict=True))
    )
    photos = project.table("train").merge(pd.read_parquet(project.files("guesses.parquet")[0]))
    f1 = f1_score(photos["class_id"], photos["linear"], average="macro")
    assert curve(last, "validation/macro_f1")[-1] == (steps[-1], pytest.approx(f1))
    sheet = Image.open(io.BytesIO(last[2].summary.value[0].image.encoded_image_string))
    assert sheet.size == (8 * 32, 2 * 32)
    assert len({tile.tobytes() for tile in np.split(np.asarray(sheet)[:32], 8, axis=1)}) == 8
    project.run("clean", "--all")
    assert not project.files("events.*")
