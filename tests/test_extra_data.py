import shutil

import pandas as pd
import pytest
from PIL import Image

from helpers import as_2023, photos
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.tables.extra import _join_classes


def added(project, path, *settings):
    settings = f"extra.more.path={path}", *settings
    pipeline = Pipeline(open_context(project.data, project.folder / "tiny.toml", project.folder / "out", settings))
    pipeline.run(["folds"])
    return pipeline.prepare.added


def species(project):
    return project.table("train").drop_duplicates("class_id").set_index("class_id")["binomial_name"]


def test_extra_data_trains_and_changes_no_fold_prior_or_validation_row(project):
    project.run("run", out="plain")
    names, more = species(project), project.folder / "more"
    first, second = names.iloc[0].replace(" ", "_").lower(), names.iloc[1]
    photos(more, [f"{first}/a.jpg", f"{first}/b.jpg", f"{second}/c.jpg", "Other kind/d.jpg"])
    for split in ("train", "test"):
        Image.open(project.photo(split, 0)).save(more / first / f"{split}-copy.jpg", quality=90)
    output = project.run("run", "--set", f"extra.more.path={more}")

    assert "extra.more: 3 photos of 2 classes. Left out: 2 copies" in output
    assert "1 of classes that the data lacks (Other kind)" in output
    for name in ("*fold-by*.csv", "priors.parquet"):
        assert project.files(name)[0].read_bytes() == project.files(name, "plain")[0].read_bytes()
    scored, plain = (pd.read_parquet(project.files("held_out.parquet", out)[0]) for out in ("out", "plain"))
    assert scored["observation_id"].tolist() == plain["observation_id"].tolist()
    trained, before = (
        pd.read_json(project.model(out).with_suffix(".manifest.json"), typ="series") for out in ("out", "plain")
    )
    assert trained["photos"] == before["photos"] + 3
    project.run("export", str(project.folder / "model"), "--set", f"extra.more.path={more}")
    assert str(more) not in (project.folder / "model/model.json").read_text()


def test_a_folder_inside_the_data_is_no_part_of_it(own):
    photos(own.data, [f"{name}/{number}.jpg" for name in ("adder", "boa") for number in range(4)])
    photos(own.data / "web", ["adder/x.jpg", "boa/y.jpg"])
    assert added(own, own.data / "web").labelled["class_id"].tolist() == ["adder", "boa"]
    assert len(pd.read_csv(own.files("*fold-by*.csv")[0])) == 8


def test_the_folder_of_one_species(project):
    photos(project.folder / species(project).iloc[2], ["a.jpg", "b.jpg"])
    rows = added(project, project.folder / species(project).iloc[2]).labelled
    assert rows["class_id"].tolist() == [species(project).index[2]] * 2


def test_a_table_with_its_own_settings_and_an_observation_of_the_data(project):
    more, known = project.folder / "more", project.table("train").iloc[0]
    photos(more / "img", ["a.jpg", "b.jpg", "c.jpg"])
    other = next(class_id for class_id in species(project).index if class_id != known["class_id"])
    rows = {"file": ["a.jpg", "b.jpg", "c.jpg"], "observation_id": [known["observation_id"], "y", "z"]}
    table = pd.DataFrame(rows | {"mine": [known["class_id"], known["class_id"], other], "theirs": list("pqp")})
    table.to_csv(more / "list.csv", sep=";", index=False)
    assert "extra.more.label_column" in project.refusal("prepare", "--set", f"extra.more.path={more / 'list.csv'}")
    rows = added(project, more / "list.csv", "extra.more.label_column=mine").labelled
    assert rows["class_id"].tolist() == [known["class_id"], other]


def test_another_years_download_of_the_same_photos_adds_nothing(project):
    shutil.copytree(project.data, project.folder / "2022")
    as_2023(project)
    message = project.refusal("prepare", "--set", f"extra.more.path={project.folder / '2022'}")
    assert "extra.more: 0 photos" in message


def test_bad_extra_data_stops_the_run_before_training(project):
    more = project.folder / "more"
    flags = "prepare", "--set", f"extra.more.path={more}"
    assert "neither a folder nor a file" in project.refusal(*flags)
    photos(more, ["cat/a.jpg", "dog/b.jpg"])
    assert "none of the classes" in project.refusal(*flags)
    photos(more, [f"{species(project).iloc[0]}/c.jpg"])
    (more / species(project).iloc[0] / "d.jpg").write_text("not a photo")
    assert "1 missing or unreadable" in project.refusal(*flags)
    assert "Did you mean label_column" in project.refusal(*flags, "extra.more.label_colum=x")


@pytest.mark.parametrize(
    ("label", "name", "our_names", "expected"),
    [
        ("2", "Boa imperator", ["Boa imperator", "Naja naja"], "1"),  # Its id is another species' here.
        ("2", "Vipera berus", ["Boa imperator", "Naja naja"], ""),
        ("2", "2", ["Boa imperator", "Naja naja"], "2"),
        ("2", "Vipera berus", ["1", "2"], "2"),
        ("naja_naja", "naja_naja", ["Boa imperator", "002.Naja naja"], "2"),
        ("x", "Naja naja", ["Naja naja", "Naja naja"], ""),
    ],
)
def test_classes_join_by_name_before_id(label, name, our_names, expected):
    assert _join_classes(pd.Series([label]), pd.Series([name]), pd.Series(our_names, ["1", "2"])).item() == expected
