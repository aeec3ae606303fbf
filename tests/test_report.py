"""The report, the ablations and the final fit."""

import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from helpers import member_settings, read_text_table

HOSTILE = "<script>document.title='ran'</script><img src=x onerror=alert(1)>"
# Run inside the page, by a copy that has lost the policy which would forbid it.
PROBE = """<script>onload = () => document.body.append("PROBE" + JSON.stringify({
    title: document.title, scripts: document.scripts.length, charts: document.querySelectorAll("svg polyline").length,
    photos: [...document.images].map(image => image.naturalWidth), score: document.getElementById("score").innerText,
    overflows: document.documentElement.scrollWidth > innerWidth, text: document.body.innerText}) + "END")</script>"""


def rename_species(project, names):
    train = project.table("train")
    train.assign(binomial_name=train["class_id"].map(names)).to_csv(project.table_path("train"), index=False)


def test_the_page_in_a_browser(project):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    rename_species(project, lambda class_id: HOSTILE + class_id)
    project.run("run", *member_settings(head_last=False))  # so that it makes mistakes to show
    page = project.files("tiny.html")[0].read_text()
    assert not re.search(r'(src|href)="(?!data:)', page)
    (project.folder / "probe.html").write_text(re.sub(r"<meta http-equiv.*>", "", page) + PROBE)
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-quic"
    flags += " --disable-component-update --disable-sync --window-size=500,900 --dump-dom"
    command = [browser, *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={project.folder}/c"]
    shown = subprocess.run([*command, (project.folder / "probe.html").as_uri()], capture_output=True, timeout=120)
    seen = json.loads(re.findall(r"PROBE(\{.*\})END", shown.stdout.decode())[-1])
    assert (seen["title"], seen["scripts"], seen["charts"]) == ("tiny: snakeclef report", 1, 4)
    assert seen["score"] == f"{project.report()['held_out']['ensemble']['macro_f1']:.3f}"
    assert min(seen["photos"]) > 0
    assert not seen["overflows"]
    assert "document.title='ran'" in seen["text"]
    assert "trained from scratch" in seen["text"]


def test_the_reports_figures_follow_from_the_held_out_answers(project):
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


def test_a_final_fit_answers_the_test_with_the_folds_decisions(project):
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
