import os
import shutil

import pandas as pd
import pytest
from PIL import Image

from helpers import as_2023, photos
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.tables.class_join import join_classes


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
    for page in ("model/README.md", "out/submissions/tiny.html"):
        assert "also trained on 3 photos of extra data" in (project.folder / page).read_text()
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
    assert "names 2022, which is neither" in project.refusal("prepare", "--set", "extra.more.path=2022")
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
        ("2", "Naja naja", ["Naja naja", "Naja naja"], "2"),
        ("x", "Vipe\u0300re", ["Vip\u00e8re", "Naja naja"], "1"),  # as macOS stores a folder's name
        ("-1", "-1", ["1", "2"], ""),
        ("02", "02", ["1", "2"], "2"),
    ],
)
def test_classes_join_by_name_before_id(label, name, our_names, expected):
    assert join_classes(pd.Series([name], [label]), pd.Series(our_names, ["1", "2"])).item() == expected


def listed(folder, **columns):
    """A table beside a photo for each of its rows."""
    table = pd.DataFrame(columns)
    photos(folder, names := [f"{folder.name}-{row}.jpg" for row in table.index])
    table.assign(file_path=names).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.mark.parametrize("header", ["binomial_name", "scientificName", "name"])
def test_a_column_of_names_overrules_the_ids_on_both_sides(own, header):
    listed(own.data, class_id=[0, 1] * 4, species=["adder", "boa"] * 4)
    more = listed(own.folder / "more", class_id=[0, 1, 2] * 2, **{header: ["Boa", "krait", "Adder"] * 2})
    assert added(own, more).labelled["class_id"].tolist() == ["1", "0"] * 2


def test_a_rank_is_no_name(own):
    taxonomy = {"kingdom": "Animalia", "class": ["Amphibia", "Reptilia", "Reptilia"] * 2}
    listed(own.data, class_id=[0, 1, 2] * 2, **taxonomy)
    more = listed(own.folder / "more", class_id=[0, 1, 3] * 2, **taxonomy | {"class": ["Amphibia"] * 6})
    assert added(own, more).labelled["class_id"].tolist() == ["0", "1"] * 2


def test_numbered_folders_in_that_of_one_species_are_no_class_ids(project):
    ids, name = species(project).index, species(project).iloc[2]
    photos(project.folder / name, [f"{ids[0]}/a.jpg", f"{ids[1]}/b.jpg"])
    assert added(project, project.folder / name).labelled["class_id"].tolist() == [ids[2]] * 2


def test_an_observation_goes_with_its_copy_and_with_the_tests_id(project):
    ids = ["copied", "copied", project.table("test")["observation_id"][0], "copied again", "new"]
    more = listed(project.folder / "more", observation_id=ids, species=species(project).iloc[0])
    shutil.copy(project.photo("train", 0), more.with_name("more-0.jpg"))
    shutil.copy(more.with_name("more-2.jpg"), more.with_name("more-3.jpg"))
    assert added(project, more).labelled["location"].tolist() == [str(more.with_name("more-4.jpg"))]


def test_observation_ids_that_recur_by_chance_leave_nothing_else_out(own):
    listed(own.data, observation_id=range(8), label=["adder", "boa"] * 4)
    more = listed(own.folder / "more", observation_id=range(4), label=["boa", "adder", "boa", "boa"])
    assert len(added(own, more).labelled) == 3


def test_a_photo_with_two_labels_has_none_and_a_table_chooses_among_folders(own):
    photos(own.data, [f"{name}/{number}.jpg" for name in ("adder", "boa") for number in range(4)])
    photos(one := own.folder / "one", ["adder/a.jpg", "boa/b.jpg", "loose.jpg"])
    photos(two := own.folder / "two", ["adder/c.jpg", "boa/unlisted.jpg"])
    Image.open(one / "adder/a.jpg").save(two / "boa/d.jpg", quality=90)
    (two / "chosen.csv").write_text("file\nadder/c.jpg\nboa/d.jpg\n")
    found = added(own, one, f"extra.two.path={two / 'chosen.csv'}")
    assert found.labelled["location"].tolist() == [str(one / "boa/b.jpg"), str(two / "adder/c.jpg")]
    assert "1 with two labels" in (line := found.describe(0)[0])
    assert "1 without a label" in line


def test_a_source_may_be_linked_into_the_data_or_lie_above_it(own):
    photos(own.data, [f"{name}/{number}.jpg" for name in ("adder", "boa") for number in range(4)])
    photos(own.folder, ["adder/x.jpg", "adder/y.jpg", "boa/z.jpg"])
    assert len(added(own, own.folder).labelled) == 3
    os.renames(own.folder / "adder", own.folder / "elsewhere/adder")
    (own.data / "web").symlink_to(own.folder / "elsewhere")
    assert added(own, own.data / "web").labelled["class_id"].tolist() == ["adder"] * 2


def test_a_named_layout_inside_the_data_is_not_taken_for_it(project):
    names = species(project)[:2]
    shutil.move(project.data, project.folder / "2022")
    photos(project.data, [f"{name}/{number}.jpg" for name in names for number in range(4)])
    shutil.move(project.folder / "2022", project.data)
    assert set(added(project, project.data / "2022").labelled["class_id"]) == set(names)


@pytest.mark.parametrize("setting", ["pseudo_labels.photos", "extra.more.path"])
def test_the_test_is_not_taken_out_of_the_data(own, setting):
    photos(
        own.data, ["test/x.jpg", *(f"train/{name}/{number}.jpg" for name in ("adder", "boa") for number in range(4))]
    )
    flags = "--set", "pseudo_labels.rounds=1", f"{setting}={own.data / 'test'}"
    assert "seems to be the data's test" in own.refusal("prepare", *flags)
