"""The list of suspect labels."""

import html

import numpy as np
import pandas as pd
import pytest

from helpers import read_text_table
from snakeclef.tables.scores import write_scores


@pytest.mark.parametrize("seed", range(3))
def test_planted_labels_come_first_in_whichever_fold_they_are(project, seed):
    """Two external members know the true classes. One has only fold 0, so the ensemble is scored only there."""
    rng, train = np.random.default_rng(seed), project.table("train")
    classes, true = pd.Index(sorted(train["class_id"].unique())), train.set_index("file_path")["class_id"]
    *planted, alone = rng.choice(train["observation_id"].unique(), 5, replace=False)
    for observation in planted:
        rows = train["observation_id"] == observation
        train.loc[rows, "class_id"] = rng.choice(classes.drop(train["class_id"][rows].iloc[0]))
    train.loc[train["observation_id"] == alone, "class_id"] = "99"  # No model that validates on it has seen its class.
    train = train.assign(binomial_name="=<b>" + train["class_id"])
    train.to_csv(project.table_path("train"), index=False)
    project.run("folds")
    folds = read_text_table(project.files("*seed0.csv")[0]).set_index("file_path")["fold"][true.index]

    photos, columns = pd.Index([*true.index, *project.table("test")["file_path"]]), classes.append(pd.Index(["99"]))
    logits = rng.normal(size=(2, len(photos), len(columns))).astype("f4")
    logits[:, np.arange(len(true)), classes.get_indexer(true)] += 12
    has_row = {"all": np.ones(len(photos), bool), "first": ~photos.isin(folds.index[folds != "0"])}
    for theirs, (name, rows) in zip(logits, has_row.items(), strict=True):
        write_scores(
            project.folder / f"{name}.parquet", columns, [(pd.DataFrame({"file_path": photos[rows]}), theirs[rows])]
        )
    recipe = "".join(f'[members.{name}]\nscores = "{name}.parquet"\n' for name in has_row)
    (project.folder / "tiny.toml").write_text(recipe + "[decisions]\ntune = false\n")
    project.run()

    suspects = read_text_table(project.files("tiny-suspects.csv")[0])
    wrong = train[train["observation_id"].isin(planted)].set_index("file_path")
    assert set(suspects["file_path"]) == set(wrong.index)
    assert (folds[wrong.index] != "0").any()
    assert suspects["suggested_class_id"].tolist() == true[suspects["file_path"]].tolist()
    assert suspects["suggested_name"].tolist() == ("'=<b>" + suspects["suggested_class_id"]).tolist()
    margins = []
    for row, label in zip(photos.get_indexer(suspects["file_path"]), suspects["class_id"], strict=True):
        seen = logits[: 1 + has_row["first"][row], row].mean(0)
        margins.append(seen.max() - seen[columns.get_loc(label)])
    np.testing.assert_allclose(suspects["margin"].astype(float), sorted(margins, reverse=True), atol=1e-3)
    assert project.report()["suspects"]["checked"] == (train["class_id"] != "99").sum()
    section = project.files("tiny.html")[0].read_text().split('id="suspects"')[1].split("<h2>")[0]
    assert section.count("<img") == 2 * len(wrong)
    assert "<b>" not in section
    assert all(html.escape(path) in section for path in wrong.index)
