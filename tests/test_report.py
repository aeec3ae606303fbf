"""The report, the ablations and the final fit."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, precision_recall_fscore_support

from helpers import as_2023, member_settings, photos, read_text_table
from snakeclef.reporting.pages import report_page

HOSTILE = "<script>document.title='ran'</script><img src=x onerror=alert(1)>"
# Run inside the page, by a copy that has lost the policy which would forbid it.
PROBE = """<script>onload = () => parent.document.body.append("PROBE" + JSON.stringify({
    title: document.title, scripts: document.scripts.length, charts: document.querySelectorAll("svg polyline").length,
    photos: [...document.images].map(image => image.naturalWidth), score: document.getElementById("score").innerText,
    overflows: [document.documentElement, species].some(box => box.scrollWidth > box.clientWidth),
    rows: species.querySelectorAll("tbody tr").length, table_height: species.clientHeight,
    text: document.body.innerText}) + "END")</script>"""


def rename_species(project, names):
    train = project.table("train")
    train.assign(binomial_name=train["class_id"].map(names)).to_csv(project.table_path("train"), index=False)


def text_of(markup):
    return html.unescape(re.sub(r"<.*?>", "", markup)).strip()


def sentence_and_table(project):
    page = project.files("tiny.html")[0].read_text()
    rows = re.search(r'id="species".*?</thead>(.*?)</table>', page, re.DOTALL)[1].split("<tr>")[1:]
    sentence = text_of(re.search(r"<body>\s*<h1>(.*)</h1>", page)[1])
    return sentence, [[text_of(cell) for cell in row.split("<td>")[1:]] for row in rows]


def seen_on_a_phone(page, folder):
    """In a frame, since a headless window cannot be as narrow."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    probed = html.escape(re.sub(r"<meta http-equiv.*>", "", page) + PROBE)
    (folder / "probe.html").write_text(
        f'<meta charset="utf-8"><iframe width=360 height=700 srcdoc="{probed}"></iframe>'
    )
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-quic"
    flags += " --disable-component-update --disable-sync --dump-dom"
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}/c"]
    shown = subprocess.run([*command, (folder / "probe.html").as_uri()], capture_output=True, timeout=120)
    return json.loads(html.unescape(re.findall(r"PROBE(\{.*\})END", shown.stdout.decode())[-1]))


def test_the_page_in_a_browser_with_1500_species(project):
    rename_species(project, lambda class_id: HOSTILE + class_id)
    project.run("run", *member_settings(head_last=False))  # so that it makes mistakes to show
    report = project.report()
    page = report_page(report | {"species": report["species"] * 250}, project.data)
    assert not re.search(r'(src|href)="(?!data:)', page)
    seen = seen_on_a_phone(page, project.folder)
    assert (seen["title"], seen["scripts"], seen["charts"]) == ("tiny: snakeclef report", 1, 4)
    assert seen["score"] == f"{report['held_out']['ensemble']['macro_f1']:.3f}"
    assert min(seen["photos"]) > 0
    assert (seen["rows"], seen["overflows"]) == (1500, False)
    assert seen["table_height"] < 700
    assert seen["text"].startswith("The model was right for")
    assert HOSTILE in seen["text"]
    assert "trained from scratch" in seen["text"]


def test_the_sentence_and_the_species_table_follow_from_the_validation_predictions(project):
    rename_species(project, lambda class_id: f"=<b>{class_id}")
    project.run("run", *member_settings(folds=[0, 1], head_last=False))
    validation = pd.read_parquet(project.files("held_out.parquet")[0])
    targets, predictions = validation["class_id"], validation["answer"]
    sentence, rows = sentence_and_table(project)
    right = (targets == predictions).sum()
    assert 0 < right < len(targets)
    assert sentence == f"The model was right for {right} of {len(targets)} observations that it had not seen."

    sizes, classes = project.table("train")["class_id"].value_counts(), [row[0].removeprefix("=<b>") for row in rows]
    assert sorted(classes) == sorted(sizes.index)
    precision, _, f1, _ = precision_recall_fscore_support(targets, predictions, labels=classes, zero_division=np.nan)
    mistakes = [predictions[(targets == label) & (predictions != label)].value_counts() for label in classes]
    for label, row, wrong, *scores in zip(classes, rows, mistakes, precision, f1, strict=True):
        total = (targets == label).sum()
        assert row[1:3] == [str(sizes[label]), f"{total - wrong.sum()} of {total}"]
        assert row[3:5] == ["\N{EN DASH}" if np.isnan(score) else f"{score:.2f}" for score in scores]
        commonest = wrong.index[wrong == wrong.max()]
        assert row[5] in ([f"=<b>{other} ({wrong.max()}\N{MULTIPLICATION SIGN})" for other in commonest] or [""])
    assert pd.Series([wrong.sum() for wrong in mistakes]).is_monotonic_decreasing

    stored = read_text_table(project.files("tiny-species.csv")[0])
    assert list(stored)[:7] == ["class_id", "name", "training_photos", "observations", "precision", "recall", "f1"]
    assert stored["right"].astype(int).sum() == right
    assert set(stored["taken_for"].str[:2]) - {""} == {"'="}
    project.run("export", str(project.folder / "model"), *member_settings(folds=[0, 1], head_last=False))
    assert sentence in (project.folder / "model/README.md").read_text()


def test_the_sentence_for_photos_for_test_labels_and_for_no_score(own):
    for label, name in enumerate(["007", "NA"]):
        photos(own.data / "train" / name, [f"{name}-{number}.jpg" for number in range(10)], label)
    own.run()
    assert re.fullmatch(r"The model was right for \d of 4 photos that it had not seen\.", sentence_and_table(own)[0])

    own.run("run", *member_settings(folds=[]))
    sentence, rows = sentence_and_table(own)
    assert sentence == "The model knows 2 species, but how often it is right has not been measured."
    assert [row[:3] for row in rows] == [["007", "10", "not checked"], ["NA", "10", "not checked"]]

    photos(own.data / "test/NA", ["a.jpg", "b.jpg", "c.jpg"], 1)
    own.run("run", *member_settings(folds=[]))
    right = (own.submission()["label"] == "NA").sum()
    assert sentence_and_table(own)[0] == f"The model was right for {right} of 3 test photos that it had not seen."


def test_the_venom_metrics_are_explained(project):
    as_2023(project)
    project.run()
    scores, page = project.report()["held_out"]["ensemble"], project.files("tiny.html")[0].read_text()
    assert f"is {scores['track1']} of 100 (higher is better)" in page
    assert f"is {scores['track2']} (lower is better)" in page


def test_the_reports_figures_follow_from_the_validation_predictions(project):
    rename_species(project, lambda class_id: f"=1+{class_id}")
    project.run("run", *member_settings(folds=[0, 1], head_last=False))
    held_out, report = pd.read_parquet(project.files("held_out.parquet")[0]), project.report()
    f1 = f1_score(held_out["class_id"], held_out["answer"], average="macro")
    assert report["held_out"]["ensemble"]["macro_f1"] == pytest.approx(f1)
    steps = report["held_out"]["steps"]
    names = [step["step"] for step in steps]
    assert names[:3] == ["the photos alone", "+ the prior for code", "+ the prior for endemic"]
    assert steps[0]["macro_f1"] + sum(step["gain"]["value"] for step in steps[1:]) == pytest.approx(f1)
    wrong = held_out[held_out["class_id"] != held_out["answer"]]
    assert report["analysis"]["surest_mistakes"][0]["confidence"] == wrong["confidence"].max()
    assert report["analysis"]["confused_pairs"][0]["times"] == wrong[["class_id", "answer"]].value_counts().max()
    species = read_text_table(project.files("tiny-species.csv")[0])
    assert species["name"][0] == "'=1+0"
    assert pd.to_numeric(species["f1"]).mean() == pytest.approx(f1, abs=1e-4)


def test_a_final_fit_predicts_the_test_with_the_folds_post_processing(project):
    project.run()
    tuned = project.report()
    assert "Trained tiny (fold 0)" not in project.run("run", *member_settings(final_fit=True))
    assert (project.report()["decisions"], project.report()["held_out"]) == (tuned["decisions"], tuned["held_out"])

    def test_probabilities(**settings):
        project.run("run", *member_settings(**settings), "priors.kind=masks")
        return pd.read_parquet(project.files("test.parquet")[0]).iloc[:, -6:]

    np.testing.assert_array_equal(test_probabilities(final_fit=True), test_probabilities(folds=[]))


def test_ablate_trains_what_is_missing_and_agrees_with_the_pipeline(project):
    project.run()
    before = project.report()
    output = project.run("ablate", "--vary", "members.tiny.beta=0")
    assert output.count("Trained") == 2  # cross-entropy, and the variation
    tables = json.loads(project.files("tiny-ablations.json")[0].read_text())["tables"]
    scores = {title: {row["choice"]: row.get("macro_f1") for row in rows} for title, rows in tables.items()}
    assert len(scores["Prior fields"]) == 8
    assert scores["Prior fields"]["code, endemic"] == pytest.approx(before["held_out"]["ensemble"]["macro_f1"])
    assert list(scores["Views, from the photos alone"]) == ["centre", "ten crops"]
    # At β = 0, ELAL is cross-entropy.
    varied = scores["Variations, from the photos alone"]["members.tiny.beta=0"]
    assert varied == scores["Loss, from the photos alone"]["cross-entropy"]
    assert "3 least frequent: ELAL" in output
    assert "which rows" in project.refusal("ablate", "--vary", "folds.seed=1")
    project.run("clean", "--unused")
    assert "Trained" not in project.run("ablate")
    project.run("status", "--check")


def test_ablate_gives_a_member_on_all_the_data_a_fold_and_takes_each_member_alone(project):
    recipe = project.folder / "tiny.toml"
    recipe.write_text(
        recipe.read_text() + 'folds = []\n[members.other]\nbackbone = "test_resnet"\npretrained = false\n'
    )
    output = project.run("ablate", "--set", "members.*.size=32", "members.*.epochs=1", "priors.fields=[code]")
    assert "Trained tiny (fold 0)" in output
    assert re.search(r"the ensemble .*\ntiny alone .* to .*\nother alone", output)
