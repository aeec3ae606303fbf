import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageEnhance

from helpers import CPU, member_settings, photos, read_text_table, tiny_config
from snakeclef.tables.folds import NEW, assign_folds, is_scored, link_groups
from snakeclef.tables.synthetic import TRAIN_ROOT, draw_snake
from snakeclef.vision.models.building import create_network


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_whole_and_every_class_always_trains(seed):
    rng = np.random.default_rng(seed)
    labels = pd.factorize(rng.zipf(1.5, 300).clip(max=40))[0]
    groups = pd.factorize(labels * 1000 + rng.integers(0, 6, 300) if seed % 2 else rng.integers(0, 25, 300))[0]
    usable = rng.random(300) > 0.1
    folds = assign_folds(labels, groups, usable, 5, seed)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    for fold in range(5):
        assert set(labels[usable & (folds != fold)]) == set(labels[usable])


def test_single_photos_are_stratified_to_within_one():
    labels = np.repeat(np.arange(30), np.arange(30) * 3 + 2)
    arguments = labels, np.arange(len(labels)), np.ones(len(labels), bool), 5
    folds = assign_folds(*arguments, seed=0)
    counts = pd.crosstab(labels, folds)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() == 1
    assert np.ptp(counts.sum()) <= 3
    assert (folds == assign_folds(*arguments, seed=0)).all()
    assert (folds != assign_folds(*arguments, seed=1)).any()


def test_ties_chain_through_observation_site_and_bytes_but_not_through_unknowns():
    train = pd.DataFrame(
        {
            "file_path": list("abcdef"),
            "observation_id": list("112345"),
            "site": ["x", "y", "y", "unknown", "unknown", "z"],
            "original": ["p", "", "q", "", "r", "r"],
        }
    )
    assert pd.factorize(link_groups(train, train.columns))[0].tolist() == [0, 0, 0, 1, 2, 2]


def test_the_recipe_can_group_by_any_column(project):
    train = project.table("train")
    train["Site"] = train["observation_id"].str[-1]
    train.to_csv(project.table_path("train"), index=False)
    project.run("folds", "--set", "folds.group_by=site")
    (path,) = project.files("*-by-Site-*.csv")
    folds = read_text_table(path)
    assert list(folds) == ["file_path", "observation_id", "class_id", "fold"]
    assert folds["fold"].groupby(train["Site"]).nunique().max() == 1
    assert "'river'" in project.refusal("folds", "--set", "folds.group_by=river")


def test_a_users_folds_are_joined_by_photo_never_written_and_refused_if_they_leak(project):
    train = project.table("train")
    own = train[["file_path"]].assign(fold=train["observation_id"].astype(int) % 3)
    path = project.folder / "own.csv"
    own[::-1].to_csv(path, index=False, sep=";")
    before = path.read_bytes()
    project.run("run", "--set", f"folds.file={path}")
    assert path.read_bytes() == before
    held_out = pd.read_parquet(project.files("held_out.parquet")[0])
    assert set(held_out["observation_id"]) == set(train["observation_id"][own["fold"] == 0])

    own[1:].to_csv(path, index=False)
    assert "lacks 1 training photos" in project.refusal("run", "--set", f"folds.file={path}")
    own.assign(fold=own.index % 3).to_csv(path, index=False)
    assert "would leak" in project.refusal("run", "--set", f"folds.file={path}")


def test_edits_to_our_folds_file_are_not_lost(project):
    project.run("folds")
    (path,) = project.files("*fold*.csv")
    edited = path.read_text().replace(",4\n", ",-1\n")
    path.write_text(edited)
    assert "has been edited" in project.refusal("folds")
    assert path.read_text() == edited
    project.run("priors", "--redo", "folds")
    assert path.read_text() != edited


def test_copies_and_bursts_that_a_users_folds_split_are_never_scored():
    train = pd.DataFrame({"file_path": list("abcdefg"), "observation_id": list("1123456"), "original": list("pqqrstu")})
    train = train.assign(burst=["", "", "", "", "x", "x", ""], fold=[0, 0, 1, 1, 2, -1, -1])
    assert is_scored(train).tolist() == [False, False, False, True, False, False, False]


@pytest.mark.parametrize("seed", range(10))
def test_earlier_folds_are_kept_and_new_photos_even_them_out(seed):
    rng = np.random.default_rng(seed)
    labels, groups, usable = np.arange(400) % 8, np.arange(400), np.ones(400, bool)
    earlier = np.where(np.arange(400) < 160, rng.integers(0, 5, 400), NEW)
    folds = assign_folds(labels, groups, usable, 5, seed, earlier=earlier)
    assert (folds[:160] == earlier[:160]).all()
    assert np.ptp(pd.crosstab(labels, folds).to_numpy(), axis=1).max() <= 2


def test_a_group_that_is_joined_later_takes_the_fold_of_most_of_its_photos():
    earlier = np.array([3, 1, 1, NEW, 0, 2])
    folds = assign_folds(np.zeros(6, int), np.array([0, 0, 0, 0, 1, 2]), np.ones(6, bool), 5, 0, earlier=earlier)
    assert folds.tolist() == [1, 1, 1, 1, 0, 2]


def folds_by_name(project, name="data"):
    table = read_text_table(project.files(f"{name}-5fold*.csv")[0])
    return table.set_index(table["file_path"].str.rpartition("/")[2])["fold"].sort_index()


def test_photos_keep_their_fold_when_others_are_relabelled_added_removed_or_moved(own):
    for label, name in enumerate("abcd"):
        photos(own.data / name, [f"{name}{number}.jpg" for number in range(20)], label)
    own.run("folds")
    before = folds_by_name(own)
    (own.data / "a/a3.jpg").rename(own.data / "b/a3.jpg")
    (own.data / "c/c7.jpg").rename(own.data / "a/c7.jpg")
    (own.data / "d/d0.jpg").rename(own.folder / "d0.jpg")
    photos(own.data / "b", ["added.jpg"], 1)
    own.run("folds")
    assert folds_by_name(own).drop("added.jpg").equals(before.drop("d0.jpg"))

    (own.folder / "d0.jpg").rename(own.data / "d/d0.jpg")
    own.run("folds", "--data", str(own.data.rename(own.folder / "renamed")))
    assert folds_by_name(own, "renamed").drop("added.jpg").equals(before)
    own.run("folds", "--data", str(own.folder / "renamed"), "--redo", "folds")
    assert not folds_by_name(own, "renamed").drop("added.jpg").equals(before)


def test_bursts_with_random_labels_score_as_chance_does(own):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x010F], exif[0x0110] = "Maker", "Camera"
    for number in range(60):
        folder = own.data / "abcd"[number % 4]
        folder.mkdir(parents=True, exist_ok=True)
        photo = draw_snake(int(rng.integers(24)), 96, rng)
        shifted = photo.crop((2, 2, *photo.size))
        for frame, pixels in enumerate([photo, shifted, ImageEnhance.Brightness(photo).enhance(1.15)]):
            pixels.save(folder / f"{number}-{frame}.jpg", quality=90)
    for frame in range(3):  # Nothing but their times ties these.
        exif.get_ifd(0x8769)[0x9003] = f"2024:06:01 12:00:0{2 * frame + 1}"
        draw_snake(frame, 96, rng).save(own.data / f"a/timed-{frame}.jpg", exif=exif)
    torch.save(create_network(tiny_config(), 4, CPU).backbone.state_dict(), own.folder / "start.pth")
    own.run("run", *member_settings(frozen=True, weights=str(own.folder / "start.pth"), folds="all"))
    folds = folds_by_name(own)
    assert folds.groupby(folds.index.str.split("-").str[0]).nunique().max() == 1
    assert own.report()["held_out"]["ensemble"]["macro_f1"] < 0.45


@pytest.mark.parametrize("has_photos", [True, False])
def test_external_predictions_alone_leave_the_folds_as_they_are(project, has_photos):
    train, test = project.table("train"), project.table("test")
    others = train.drop_duplicates("observation_id").index
    for row in others[1:9]:
        shutil.copy(project.photo("train", others[0]), project.photo("train", row))
    project.run("folds")
    (path,) = project.files("*seed0.csv")
    before = path.read_bytes()
    scores = pd.DataFrame(0.0, [*train["file_path"], *test["file_path"]], train["class_id"].unique()) - 1
    scores.rename_axis("file_path").to_parquet(project.folder / "theirs.parquet")
    (project.folder / "tiny.toml").write_text('[members.mate]\nscores = "theirs.parquet"')
    if has_photos:
        project.run("folds", out="fresh")
        assert project.files("*seed0.csv", "fresh")[0].read_bytes() == before
    else:
        shutil.rmtree(project.data / TRAIN_ROOT)
    project.run()
    assert project.files("*seed0.csv") == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", ["most are removed", "all are renamed"])
def test_folds_outlive_a_large_change(own, change):
    for label, name in enumerate("abcdef"):
        photos(own.data / name, [f"{name}{number}.jpg" for number in range(10)], label)
    own.run("folds")
    before = folds_by_name(own)
    for name in "abcd" if change == "most are removed" else ():
        shutil.rmtree(own.data / name)
    for path in list(own.data.glob("*/*")) if change == "all are renamed" else ():
        path.rename(path.with_name(f"new-{path.name}"))
    own.run("folds")
    after = folds_by_name(own).rename(lambda name: name.removeprefix("new-"))
    assert len(own.files("folds/*.csv")) == 1
    assert after.equals(before[after.index])
