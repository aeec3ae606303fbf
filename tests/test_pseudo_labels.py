import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import snakeclef
from helpers import TINY_RECIPE, finish, photos, write_locator
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.scoring.balancing import balanced
from snakeclef.scoring.formula import softmax
from snakeclef.vision.training.losses import elal, soft_targets

ROUNDS = "--set", "pseudo_labels.rounds=2"
STUDENT = TINY_RECIPE.partition("[members.tiny]")[2] + "distil = true\n"


@pytest.fixture
def probe(project):
    """A linear probe on a random backbone, with a penalty so small that it learns any target by heart."""
    backbone = write_locator(project.folder / "backbone")
    recipe = TINY_RECIPE.partition("[members")[0] + f'[members.tiny]\nbackbone = "{backbone}"\nsize = 32\n'
    (project.folder / "tiny.toml").write_text(
        recipe + 'frozen = true\nfolds = [0, 1]\nhead_penalty = 1e-4\nviews = "centre"\n'
    )
    return project


def add_student(project, more=""):
    with (project.folder / "tiny.toml").open("a") as recipe:
        recipe.write(f"[members.student]{STUDENT}{more}")


def pipeline(project, *settings):
    return Pipeline(open_context(project.data, project.folder / "tiny.toml", project.folder / "out", settings))


def weights(project, out="out"):
    models = project.report(out)["models"]
    return {
        model["name"]: load_file(project.folder / out / model["folder"] / "weights.safetensors") for model in models
    }


def test_a_folds_students_are_the_same_whatever_its_labels_are(probe):
    add_student(probe)
    probe.run("folds")
    own_folds = shutil.copy(probe.files("*fold-by*.csv")[0], probe.folder / "folds.csv")
    probe.run("run", *ROUNDS, f"folds.file={own_folds}")
    train, in_fold = probe.table("train"), pd.read_csv(own_folds)["fold"] == 0
    classes = train.drop_duplicates("class_id").set_index("class_id")[["binomial_name", "endemic"]]
    moved = train.loc[in_fold, "class_id"].map(dict(zip(classes.index, np.roll(classes.index, 1), strict=True)))
    train.loc[in_fold, ["class_id", *classes]] = classes.loc[moved].reset_index().to_numpy()
    train.to_csv(probe.table_path("train"), index=False)
    probe.run("run", *ROUNDS, f"folds.file={own_folds}", out="other")

    ours, others = weights(probe), weights(probe, "other")
    for name in ("tiny (fold 0, round 2)", "student (fold 0, distilled)"):
        torch.testing.assert_close(ours[name], others[name], rtol=0, atol=0)
    assert not torch.equal(*(one["tiny (fold 1, round 2)"]["weight"] for one in (ours, others)))


def test_random_labels_score_as_chance_although_every_photo_has_a_copy_to_pseudo_label(probe):
    """A teacher that had seen the fold would hand its labels over through the copies."""
    shutil.rmtree(probe.data)
    for number, label in enumerate(np.random.default_rng(0).integers(0, 2, 40)):
        photos(probe.data / "train", [name := f"kind-{'ab'[label]}/{number}.jpg"])
        (probe.data / "test").mkdir(exist_ok=True)
        shutil.copy(probe.data / "train" / name, probe.data / f"test/{number}.jpg")
    probe.run("run", *ROUNDS, "members.tiny.folds=all")
    assert probe.report()["held_out"]["ensemble"]["accuracy"] < 0.7
    truth = {f"test/{path.name}": path.parent.name for path in probe.data.glob("train/*/*")}
    assert np.mean([truth[path] == label for path, label in probe.submission().to_numpy()]) > 0.8


def test_rounds_are_cached_and_redone_with_their_teachers(probe):
    assert "round 1" not in probe.run()
    output = probe.run("run", "--set", "pseudo_labels.rounds=1")
    assert output.count("Trained") == output.count("Trained tiny (fold 0, round 1)") * 2 == 2
    assert "tiny (fold 1, round 2): not made" in probe.run("status", *ROUNDS)
    assert probe.run("run", *ROUNDS).count("Trained") == 2
    probe.run("train")  # Now only the report knows of the rounds.
    probe.run("clean", "--unused")
    probe.files("targets.parquet")[0].write_bytes(b"cut off")
    assert "targets are to be made again" in probe.run("status", *ROUNDS)
    assert "Trained" not in probe.run("run", *ROUNDS)
    assert probe.run("run", *ROUNDS, "--redo", "tiny").count("Trained") == 6
    probe.run("clean", "--all")
    assert not probe.files("*.parquet", "out/runs")


def test_targets_follow_the_priors_and_an_observation_shares_one(probe):
    probe.run(
        "run",
        *(settings := ("--set", "pseudo_labels.rounds=1", "priors.kind=masks", "priors.iso_mapping=false")),
        "priors.fields=[code]",
    )
    job = pipeline(probe, *settings[1:], "priors.fields=[code]").jobs[0]
    test, taught = job.teacher.unlabelled, job.targets[-len(job.teacher.unlabelled) :]
    assert (test["answer"] == "").all()
    labelled = job.train[job.train["class_id"] != ""]
    best = job.classes[taught[:, 0, 1].astype(int)]
    is_known = test["code"].isin(labelled["code"]) & (test["code"] != "unknown")
    assert set(zip(test["code"][is_known], best[is_known], strict=True)) <= set(
        map(tuple, labelled[["code", "class_id"]].to_numpy())
    )
    assert test["observation_id"].duplicated().any()
    assert (pd.DataFrame(taught[:, 1]).groupby(test["observation_id"].to_numpy()).nunique() == 1).all(axis=None)


def test_fine_tuned_members_on_two_ranks_learn_from_another_folder_and_not_the_test(project):
    photos(project.data / "unlabelled", [f"{number}.jpg" for number in range(5)])
    settings = ["pseudo_labels.rounds=1", f"pseudo_labels.photos={project.data / 'unlabelled'}"]
    settings += ["members.tiny.final_fit=true", "members.tiny.epochs=1", "members.tiny.mixup=0.5"]
    output = finish(project.start("-m", "snakeclef", "run", extra=["--set", *settings, "hardware.processes=2"]))
    assert "pseudo_labels.photos: 5 photos" in output
    fold, final = pipeline(project, *settings).jobs
    assert project.report()["added_photos"] == {"extra": 0, "pseudo_labelled": 5}
    assert [model.fold for model in fold.teacher.models] == [0]
    assert final.weights.manifest()["photos"] == len(project.table("train")) + 5


def test_a_distilled_member_sees_no_test_photo_and_is_exported_alone(probe):
    add_student(probe)
    probe.run()
    student = pipeline(probe).jobs[-1]
    assert len(student.train) == len(student.labelled) - (student.labelled["fold"] == 0).sum()
    targets = soft_targets(torch.tensor(student.targets), len(student.classes), 0).numpy()
    logits = pd.read_parquet(student.teacher.models[0].scores.files[0]).set_index("file_path")
    sizes = student.train.groupby("class_id")["observation_id"].nunique()[student.classes].to_numpy()
    taught = softmax(logits.loc[student.train["file_path"], student.classes].to_numpy() + np.log(sizes))
    np.testing.assert_allclose(targets, (taught + np.eye(6)[student.labels(student.train)]) / 2, atol=1e-4)

    assert "tiny, student" in probe.refusal("export", str(probe.folder / "model"), "--member", "pupil")
    probe.run("export", str(probe.folder / "model"), "--member", "student")
    description = json.loads((probe.folder / "model/model.json").read_text())
    assert list(description["members"]) == list(description["report"]["decisions"]["weights"]) == ["student"]
    named = snakeclef.load(probe.folder / "model").identify(probe.table_path("test"))
    alone = pd.read_csv(probe.folder / "out/submissions/tiny-student.csv", dtype=str)
    assert named["class_id"].astype(str).tolist() == alone["class_id"].tolist()
    assert list(probe.report()["decisions"]["weights"]) == ["tiny", "student"]
    assert "Trained" not in probe.run("run", "--set", "priors.fields=[]")


def test_settings_that_could_not_work_are_refused(probe):
    assert "needs a teacher" in probe.refusal("run", "--set", "members.tiny.distil=true")
    assert "needs pseudo_labels.rounds" in probe.refusal("run", "--set", "pseudo_labels.photos=x")
    assert "neither a folder nor a file" in probe.refusal("run", *ROUNDS, "pseudo_labels.photos=x")
    add_student(probe, "folds = [2]\n")
    assert "No member can teach student (fold 2)" in probe.refusal()


def test_soft_targets_give_torchs_cross_entropy_at_their_weight():
    labels, logits = torch.tensor([[[2, 0, 2], [0.3, 0.1, 0.1]]]), torch.tensor([[0.5, -1, 2, 0]])
    expected = 0.5 * F.cross_entropy(logits, torch.tensor([[0.2, 0, 0.8, 0]]), label_smoothing=0.1)
    torch.testing.assert_close(elal(logits, soft_targets(labels, 4, 0.1))[0], expected)


def teacher(labels, rng, bias=0):
    """Without a bias, the exact posterior of Gaussian classes under an even mix."""
    return softmax((3.5 * (3.5 * np.eye(20)[labels] + rng.normal(size=(len(labels), 20))) + bias).astype(np.float32))


def labels_of(candidates):
    return candidates.classes[np.arange(len(candidates.classes)), candidates.probabilities.argmax(1)]


@pytest.mark.parametrize("seed", range(3))
def test_balancing_feeds_a_starved_class_and_no_absent_one_and_keeps_a_long_tail(seed):
    rng, sizes = np.random.default_rng(seed), np.geomspace(200, 4, 20).astype(int)
    even = np.arange(20).repeat(30)
    starving = teacher(even, rng, bias=-2.5 * (np.arange(20) == 19))
    found = (starving.argmax(1)[even == 19] == 19).sum()
    assert (labels_of(balanced(starving, np.log(sizes)))[even == 19] == 19).sum() > found
    for truth in (np.arange(0, 20, 2).repeat(30), np.arange(20).repeat(sizes)):
        given = teacher(truth, rng)
        accuracy = np.mean(given.argmax(1) == truth)
        assert np.mean(labels_of(balanced(given, np.log(sizes))) == truth) >= accuracy
