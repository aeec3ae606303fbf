import numpy as np
import pandas as pd
import pytest

from helpers import read_text_table
from snakeclef.tables.folds import assign_folds, link_groups, without_split_copies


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
    assert pd.factorize(link_groups(train, "site"))[0].tolist() == [0, 0, 0, 1, 2, 2]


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


def test_copies_that_a_users_folds_split_are_never_scored():
    train = pd.DataFrame({"file_path": list("abcd"), "observation_id": list("1123"), "original": list("pqqr")})
    assert without_split_copies(np.array([0, 0, 1, 1]), train).tolist() == [-1, -1, -1, 1]
