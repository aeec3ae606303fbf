"""SnakeCLEF 2023 and 2024, and their venom tracks."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from helpers import as_2023, read_text_table
from snakeclef.cli import main
from snakeclef.tables.layouts.snakeclef import HERPMAPPER, INATURALIST, TEST_2023, TEST_2024, VALIDATION
from snakeclef.tables.species import VENOM


def test_2023_holds_out_its_validation_table_and_keeps_herpmapper_apart(project):
    as_2023(project)
    output = project.run("run", "--set", "decisions.objective=venom-cost")
    assert "SnakeCLEF 2023" in output
    assert "Track 2" in output
    assert list(project.submission()) == ["observation_id", "class_id"]
    folds = read_text_table(project.files("*-seed0.csv")[0]).set_index("file_path")
    validation = read_text_table(project.data / VALIDATION)["image_path"]
    assert folds.index.is_unique
    assert set(folds.index[folds["fold"] == "0"]) <= set(validation)
    assert folds["fold"][validation].isin(["0", "-1"]).all()
    assert (folds["observation_id"].str.startswith("HM ") == folds.index.str.startswith("HMP/")).all()
    assert folds.index.str.startswith("HMP/").any()


def test_the_optional_tables_may_be_absent_and_2024_has_no_metadata(project):
    as_2023(project)
    test = read_text_table(project.data / TEST_2023)
    for name in (HERPMAPPER, VALIDATION, VENOM, TEST_2023):
        (project.data / name).unlink()
    assert "no submission" in project.run("prepare")
    hidden = pd.DataFrame({"observation_id": test["observation_id"], "filename": test["image_path"].str[8:]})
    hidden.to_csv(project.data / TEST_2024, index=False)
    assert "Priors: none" in project.run()
    assert project.submission()["observation_id"].tolist() == test["observation_id"].unique().tolist()
    assert VENOM in project.refusal("prepare", "--set", "decisions.objective=venom-cost")


def test_faults_of_the_later_years_are_named(project):
    as_2023(project)
    venom = read_text_table(project.data / VENOM)
    venom[1:].to_csv(project.data / VENOM, index=False)
    assert "no row for class 0" in project.refusal("prepare")
    venom.assign(MIVS=["", *venom["MIVS"][1:]]).to_csv(project.data / VENOM, index=False)
    assert "row 2" in project.refusal("prepare")
    shutil.rmtree(project.data / "herpmapper")
    assert "move that table away" in project.refusal("prepare")
    (project.data / INATURALIST).unlink()
    assert INATURALIST in project.refusal("prepare")


def test_the_organisers_known_answer(capsys):
    folder = Path(os.environ.get("SNAKECLEF_2023_TABLES", "data"))
    if not (folder / "participant_val_submission.csv").exists():
        pytest.skip("needs the real 2023 tables, in the folder that SNAKECLEF_2023_TABLES names")
    flags = "--answers", str(folder / VALIDATION), "--venom", str(folder / VENOM), "--json"
    assert main(["score", str(folder / "participant_val_submission.csv"), *flags]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (round(scores["macro_f1"], 4), scores["track1"], scores["track2"]) == (0.4813, 83.91, 3867)
