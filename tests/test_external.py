"""A teammate's predictions give one result, in whichever form they come."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

from helpers import TINY_RECIPE, read_text_table
from snakeclef.tables.external import as_logits
from snakeclef.tables.synthetic import ANSWERS

CLASSES = ["0", "5", "10", "15", "20", "25"]
FORMS = {
    "probabilities": lambda logits: softmax(logits, 1),
    "log-probabilities": lambda logits: log_softmax(logits, 1),
    "percentages": lambda logits: 100 * softmax(logits, 1),
    "positive logits": lambda logits: logits + 8,
}


@pytest.fixture
def logits(project):
    answers = read_text_table(project.data / ANSWERS)
    test = project.table("test").merge(answers, left_on="observation_id", right_on="ObservationId")
    rows = pd.concat([project.table("train"), test])
    values = 3 * (rows[["class_id"]].to_numpy() == CLASSES) + np.random.default_rng(0).normal(size=(len(rows), 6))
    return pd.DataFrame(values, pd.Index(rows["file_path"]), CLASSES)


def run_with(project, scores, name, expect=0, **csv_options):
    path = project.folder / name
    scores.to_csv(path, **csv_options) if path.suffix == ".csv" else scores.to_parquet(path)
    (project.folder / "tiny.toml").write_text(f'[members.mate]\nscores = "{name}"')
    printed = project.run(expect=expect)
    return printed if expect else pd.read_parquet(project.files("test.parquet")[0])[CLASSES]


def test_every_form_gives_the_logits_result(project, logits):
    expected = run_with(project, logits, "logits.parquet")
    for form, convert in FORMS.items():
        scores = pd.DataFrame(convert(logits.to_numpy()), logits.index, CLASSES)[CLASSES[::-1]]
        for name in (f"{form}.parquet", f"{form}.csv"):
            np.testing.assert_allclose(run_with(project, scores, name), expected, atol=2e-3, err_msg=name)
    german = run_with(project, logits.rename_axis("File Name").add_suffix(",0"), "german.csv", sep=";", decimal=",")
    np.testing.assert_allclose(german, expected, atol=2e-3)


def test_probabilities_that_were_rounded_to_zero_veto_nothing(project, logits):
    scores = pd.DataFrame(softmax(3 * logits.to_numpy(), 1).round(2), logits.index, CLASSES)
    probabilities = run_with(project, scores, "rounded.csv")
    assert probabilities.min(axis=None) > 1e-12
    assert project.report()["held_out"]["ensemble"]["accuracy"] >= 0.9


def test_what_cannot_be_read_is_named(project, logits):
    mixed = logits.copy()
    mixed.iloc[-36:] = softmax(mixed.iloc[-36:], 1)
    assert "probabilities in some rows and logits in others" in run_with(project, mixed, "mixed.parquet", 2)
    assert "no column 5" in run_with(project, logits.drop(columns="5"), "narrow.csv", 2)
    text = logits.astype(object)
    text.iloc[2, 1] = "high"
    assert "row 4: column 5: 'high' is not a number" in run_with(project, text, "text.csv", 2)
    empty = pd.DataFrame(softmax(logits, 1), logits.index, CLASSES)
    empty.iloc[-1] = 0
    assert f"{logits.index[-1]} are empty" in run_with(project, empty, "empty.csv", 2)


def test_predictions_for_photos_that_the_model_trained_on_are_refused(project, logits):
    train = project.table("train")
    is_right = pd.DataFrame(train[["class_id"]].to_numpy() == CLASSES, train["file_path"], CLASSES)
    assert "out-of-fold" in run_with(project, logits.add(6 * is_right, fill_value=0), "seen.parquet", 2)
    # A model that is as good on the test photos is only good.
    good = logits.add(6 * is_right, fill_value=0)
    test = logits[len(train) :]
    good.loc[test.index] += 6 * test.eq(test.max(axis=1), axis=0)
    run_with(project, good, "good.parquet")
    assert project.report()["held_out"]["ensemble"]["accuracy"] == 1
    run_with(project, test, "unlabelled.parquet")
    assert project.report()["held_out"]["ensemble"] is None


def test_rounded_percentages_and_a_top_few_are_probabilities(project, logits):
    shares = softmax(logits.to_numpy(), 1)
    top = np.where(shares >= np.sort(shares)[:, [-3]], 100 * shares, 0)
    for values in ((100 * shares).round(), top, shares * np.where(np.arange(len(shares)) < 111, 1, 5)[:, None]):
        (read,) = as_logits(project.folder, [values.astype(np.float32)])
        np.testing.assert_allclose(softmax(read, 1), values / values.sum(1, keepdims=True), atol=0.01)
    shifted = np.random.default_rng(0).normal(20, 2, (50, 1500)).astype(np.float32)
    assert next(as_logits(project.folder, [shifted])) is shifted


def test_predictions_for_the_test_alone_are_taken_as_they_are(project, logits):
    test = project.table("test").drop_duplicates("observation_id")
    test.assign(code="unknown", endemic="unknown").to_csv(project.table_path("test"), index=False)
    theirs = pd.DataFrame(softmax(logits.loc[test["file_path"]] / 2, 1), test["file_path"], CLASSES)
    np.testing.assert_allclose(run_with(project, theirs, "posteriors.csv"), theirs, atol=1e-4)

    # Beside a member that was tuned, they take no share of its ELAL's power.
    (project.folder / "tiny.toml").write_text(TINY_RECIPE)
    project.run()
    alone = project.report()["decisions"]["frequency_power"]
    project.run("run", "--set", f"members.mate.scores={project.folder}/posteriors.csv")
    assert project.report()["decisions"]["frequency_power"] < alone - 0.45
