"""An exported model: on its own, in timm, from Python, and against the clock."""

import json
import re
import shutil
import socket

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import snakeclef
from helpers import CPU, as_2023, member_settings, photos, read_text_table, tiny_config
from snakeclef.cli import main
from snakeclef.deploy import identify, predictor
from snakeclef.errors import InputError
from snakeclef.tables.layouts.snakeclef import TEST_2023
from snakeclef.tables.species import genera
from snakeclef.vision.models.building import create_network
from snakeclef.vision.models.network import Network

MEMBERS = """
folds = [0, 1]
pool = "mean"

[members.pim]
backbone = "test_resnet"
pretrained = false
size = 64
epochs = 1
folds = [0, 1]
head = "pim"
pim = {width = 16}

[members.head]
backbone = "test_vit"
weights = "start.pth"
size = 32
frozen = true
folds = "all"

[members.top]
backbone = "test_vit"
weights = "start.pth"
size = 32
frozen = true
tuned_blocks = 1
epochs = 1
folds = [0, 1]
final_fit = true
"""


def exported(project, *flags):
    project.run("run", *flags)
    project.run("export", str(project.folder / "model"), *flags)
    return project.folder / "model"


def ask(project, *arguments, expect=0):
    code = main(["identify", str(project.folder / "model"), *map(str, arguments)])
    captured = project.capsys.readouterr()
    assert code == expect, captured.err
    return captured.out + captured.err


def test_every_kind_of_member_answers_a_table_as_the_pipeline_did_with_nothing_else_at_hand(project, monkeypatch):
    torch.save(create_network(tiny_config(), 6, CPU).backbone.state_dict(), project.folder / "start.pth")
    (project.folder / "tiny.toml").write_text((project.folder / "tiny.toml").read_text() + MEMBERS)
    project.photo("test", 0).write_text("not a photo")
    model = exported(project, "--set", "data.max_bad_photos=0.1")
    submission, theirs = project.submission(), pd.read_parquet(project.files("test.parquet")[0])
    shutil.rmtree(project.folder / "out")
    (project.folder / "start.pth").unlink()
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))

    assert "1 photos are missing or unreadable" in ask(
        project, project.table_path("test"), "--out", project.folder / "s.csv"
    )
    pd.testing.assert_frame_equal(read_text_table(project.folder / "s.csv"), submission)
    answers = snakeclef.load(model).identify(project.table_path("test"))
    np.testing.assert_allclose(answers["probability"], theirs["confidence"], atol=5e-3)
    assert str(project.folder) not in (model / "model.json").read_text() + (model / "README.md").read_text()
    assert main(["explain", str(model), str(project.photo("test", 1)), "--out", str(project.folder / "sheets")]) == 0
    assert len(list(project.folder.glob("sheets/*.png"))) == 4


@pytest.mark.parametrize("settings", [{}, {"pool": "mean"}, {"backbone": "test_resnet"}])
def test_a_plain_member_is_a_timm_model(project, settings):
    model = exported(project, *member_settings(views="centre", size=48, crop_fraction=1, **settings))
    stock = timm.create_model(f"local-dir:{model}/members/tiny", pretrained=True).eval()
    ours = pd.read_parquet(project.files("logits.parquet")[0]).set_index("file_path")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    with torch.no_grad():
        theirs = stock(transform(Image.open(project.photo("test", 0)))[None])[0]
    np.testing.assert_allclose(theirs, ours.loc[project.photo("test", 0).name], atol=0.01)
    assert stock.pretrained_cfg["label_names"] == list(ours)


def test_one_observation(project):
    as_2023(project)
    model = exported(project, *member_settings(folds=[0, 1, 2]))
    test = read_text_table(project.data / TEST_2023)
    rows = test[test["observation_id"] == test["observation_id"].mode()[0]]
    photos, first = [project.data / path for path in rows["image_path"]], rows.iloc[0]
    answer = json.loads(ask(project, *photos, "--code", first["code"].lower(), "--endemic", first["endemic"], "--json"))
    theirs = pd.read_parquet(project.files("test.parquet")[0]).set_index("observation_id").loc[first["observation_id"]]
    best = theirs.iloc[-6:].astype(float).nlargest(5)
    assert [list(candidate) for candidate in answer["candidates"]] == [["class_id", "name", "probability"]] * 5
    assert [candidate["class_id"] for candidate in answer["candidates"]] == best.index.tolist()
    np.testing.assert_allclose([candidate["probability"] for candidate in answer["candidates"]], best, atol=1e-3)
    assert answer["medically_important"] == pytest.approx(theirs["0"] + theirs["15"], abs=1e-3)

    # Without `endemic`, it uses what a run without that field would have fitted.
    frame = snakeclef.load(model).identify(photos, code="Namibia", endemic="unknown")
    assert frame.attrs["fields"] == ["code"]
    project.run("run", *member_settings(folds=[0, 1, 2]), "priors.fields=[code]")
    fitted = json.loads((model / "model.json").read_text())["calibrations"][1]["decisions"]
    assert fitted == {key: value for key, value in project.report()["decisions"].items() if key != "tuned_on"}

    unsure = [
        photo for photo in project.data.glob("pubtest/*") if not snakeclef.load(model).identify(photo).attrs["sure"]
    ]
    text = ask(project, unsure[0])
    assert "Not sure of the species. The likeliest genus is Fictus" in text
    assert "medically important" in text
    assert not re.search(r"harmless|\bsafe|non-?venomous", (text + (model / "README.md").read_text()).lower())
    # A place never makes a medically important species seem less likely than the photos alone do.
    chances = [
        snakeclef.load(model).identify(photos, code=code).attrs["medically_important"]
        for code in (None, "BR", "IN", "US")
    ]
    assert min(chances) == chances[0]
    assert snakeclef.load(model).identify(photos, code="JP").attrs["fields"] == []


def test_bad_requests_are_refused_and_nothing_is_lost(project):
    assert "Run train and predict first" in project.refusal("export", str(project.folder / "model"))
    model, photo, table = exported(project), project.photo("test", 0), project.table_path("test")
    assert "overwrites nothing" in project.refusal("export", str(model))
    assert "the same flags" in project.refusal("export", str(model) + "2", "--set", "priors.kind=masks")
    assert "not a CSV" in ask(project, photo.parent, "--out", photo, expect=2)
    with pytest.raises(InputError, match="Save the DataFrame"):
        snakeclef.load(model).identify(project.table("test"))
    with pytest.raises(InputError, match="for a folder or a table"):
        snakeclef.load(model).identify(photo, minutes=1)
    assert "no country's" in ask(project, photo, "--code", "Atlantis", expect=2)
    assert "no field 'habitat'" in ask(project, photo, "--field", "habitat=forest", expect=2)
    assert "missing" in ask(project, photo, "lost.jpg", expect=2)
    assert "the table that is read" in ask(project, table, "--out", table, expect=2)
    assert "above 0" in ask(project, table, "--minutes", 0, expect=2)
    assert "--photos" in ask(project, table, "--photos", model, expect=2)
    (model / "members/tiny/model.safetensors").write_bytes(b"cut")
    assert "cut off" in ask(project, photo, expect=2)
    (model / "model.json").write_text('{"format": 99}')
    assert "Upgrade" in ask(project, photo, expect=2)


@pytest.mark.parametrize("views_allowed", [0, 25, 150, 10_000])
def test_a_time_limit_gives_a_whole_submission_and_the_doubtful_get_the_views(project, monkeypatch, views_allowed):
    """On a clock that only the network moves: a second for each view."""
    model, clock, views = exported(project, *member_settings(views="ten-crop")), [0.0], []
    forward, within_time = Network.logits_and_features, predictor.Predictor.within_time

    def slow(network, images):
        clock[0] += len(images)
        return forward(network, images)

    def watched(self, margins):
        within_time(self, lambda: views.append(margins()) or views[0])
        views.append(pd.Series(self.views[0]).groupby(self.query.photos["observation_id"]).min())

    for module in (identify, predictor, snakeclef.stopping):
        monkeypatch.setattr(
            module, "time", type("Clock", (), dict.fromkeys(["time", "perf_counter"], lambda: clock[0]))
        )
    monkeypatch.setattr(Network, "logits_and_features", slow)
    monkeypatch.setattr(predictor.Predictor, "within_time", watched)
    answers = snakeclef.load(model).identify(project.table_path("test"), minutes=(views_allowed + 2) / 60)
    assert clock[0] <= views_allowed
    assert answers["observation_id"].tolist() == project.submission()["ObservationId"].tolist()
    assert (answers["members"] == (views_allowed > 0)).all()
    if views_allowed == 150:
        margins, seen = views
        assert set(seen) == {1, 10}
        assert not answers["sure"][answers["observation_id"].map(seen) == 1].any()
        assert margins[seen == 10].max() <= margins[seen == 1].min()
    if views_allowed == 10_000:
        assert answers["class_id"].tolist() == project.submission()["class_id"].tolist()


def test_from_python_to_a_folder_of_photos(project):
    settings = {"members.tiny.folds": [], "members.tiny.phases": [{"share": 0.5, "size": 16}], "priors.fields": []}
    model = project.folder / "model"
    submission = snakeclef.run(
        project.data, project.folder / "tiny.toml", project.folder / "out", settings, export=model
    )
    pd.testing.assert_frame_equal(submission, project.submission())
    assert submission.attrs["report"] == project.report()
    answers = snakeclef.load(model).identify(project.photo("test", 0).parent)
    assert sorted(answers["observation_id"]) == sorted(project.table("test")["file_path"])
    assert not answers["sure"].any()
    assert "not calibrated" in ask(project, project.photo("test", 0))


def test_masks_are_not_called_calibrated(project):
    exported(project, "--set", "priors.kind=masks")
    assert json.loads(ask(project, project.photo("test", 0), "--json"))["calibrated"] is False


def test_only_latin_names_have_a_genus():
    assert genera(pd.Series(["Natrix natrix", "Vipera_berus"]), False).tolist() == ["Natrix", "Vipera"]
    for names in (["King cobra", "Puff adder"], ["Coral snake", "Grass snake"], ["cat", "7"]):
        assert genera(pd.Series(names), False) is None


def test_identify_reads_a_table_as_training_does(own):
    rows = [(f"{number}.jpg", f"animal {number // 2}", "ab"[number // 2 % 2]) for number in range(48)]
    table = pd.DataFrame(rows, columns=["Bild", "Tier", "label"]).assign(id=range(100, 148))
    table["code"] = table["label"].map({"a": "DE", "b": "NA"})
    for label, name in enumerate("ab"):
        photos(own.data / "photos", table["Bild"][table["label"] == name], label)
    table[:40].to_csv(own.data / "train.csv", index=False)
    test = table[40:].drop(columns="label")
    test.to_csv(own.data / "test.csv", index=False)
    model = exported(own, "--set", "data.photo_column=Bild", "data.observation_column=Tier")
    theirs = pd.read_parquet(own.files("test.parquet")[0])

    test["code"] = ["Germany", "deu", "Namibia", "NAM", "de", "DEU", "na", "N/A"]
    test.to_csv(own.data / "spelt.csv", index=False)
    for name in ("test.csv", "spelt.csv"):
        ours = snakeclef.load(model).identify(own.data / name)
        assert ours["observation_id"].tolist() == theirs["observation_id"].tolist() == test["Tier"].unique().tolist()
        np.testing.assert_allclose(ours["probability"], theirs["confidence"], atol=1e-3)
    test.assign(code="Atlantis").to_csv(own.data / "lost.csv", index=False)
    assert "not used: ATLANTIS" in ask(own, own.data / "lost.csv", "--out", own.folder / "named.csv")


def test_a_folders_photos_get_their_likeliest_class_whatever_the_objective(project):
    as_2023(project)
    model = snakeclef.load(exported(project, "--set", "decisions.objective=venom-cost"))
    named = model.identify(project.data / "pubtest")
    alone = [model.identify(project.data / "pubtest" / name)["class_id"][0] for name in named["observation_id"]]
    assert named["class_id"].tolist() == alone
