"""Each metric against an independent answer, and each kind of submission from the download to its score."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics

import snakeclef
from helpers import photos, read_text_table
from snakeclef.cli import main
from snakeclef.config.recipe import DataConfig
from snakeclef.reporting.validation import validation_scores
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.metrics import VENOM_COSTS, Costs, measure
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Prior
from snakeclef.tables.layouts import read_dataset
from stand_ins import KINDS, WORDS, StandIn


def drawn(seed, classes, rows=300):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.linspace(0.2, 1, classes), rows)
    return np.array([rng.choice(classes, p=row) for row in probabilities]), probabilities


@pytest.mark.parametrize("seed", range(3))
def test_the_metrics_are_scikit_learns(seed):
    targets, probabilities = drawn(seed, 7)
    predictions, costs = probabilities.argmax(1), np.random.default_rng(seed).random((7, 7))
    best = np.argsort(-probabilities)
    expected = {
        "top-3-accuracy": metrics.top_k_accuracy_score(targets, probabilities, k=3),
        "map@7": metrics.label_ranking_average_precision_score(np.eye(7)[targets], probabilities),
        "map@2": np.mean((best[:, 0] == targets) + (best[:, 1] == targets) / 2),
        "log-loss": metrics.log_loss(targets, probabilities),
        "roc-auc": metrics.roc_auc_score(targets, probabilities, multi_class="ovr"),
        "balanced-accuracy": metrics.balanced_accuracy_score(targets, predictions),
        "cost": (metrics.confusion_matrix(targets, predictions) * costs).sum(),
    }
    assert measure(expected, targets, predictions[:, None], probabilities, Costs(costs)) == pytest.approx(expected)


def test_the_venom_cost_is_a_cost_matrix():
    targets, probabilities = drawn(0, 6)
    kinds = np.array([1, 0, 0, 1, 0, 0])
    costs = Costs(VENOM_COSTS[kinds][:, kinds] * (1 - np.eye(6)), kinds.astype(bool))
    by_matrix, by_list = (
        Rule(name, costs.venomous, costs.matrix).predict(probabilities, 0) for name in ("cost", "venom-cost")
    )
    assert (by_matrix == by_list).all()
    scores = measure(["venom-cost"], targets, by_list[:, None], None, costs)
    assert scores["cost"] == scores["venom-cost"] > 0


def score(tmp_path, capsys, submission, answers, *flags, expect=0):
    for name, text in (("mine.csv", submission), ("answers.csv", answers)):
        (tmp_path / name).write_text(text)
    code = main(["score", str(tmp_path / "mine.csv"), "--answers", str(tmp_path / "answers.csv"), "--json", *flags])
    printed = capsys.readouterr()
    assert code == expect, printed.err
    return printed.err if expect else json.loads(printed.out)["metrics"]


ANSWERS = "id,label,Usage\n1,a,Public\n2,b,Public\n3,c,Private\n4,c,Private\n"
RANKED = "id,guesses\n1,a b c\n2,c a b\n3,b c a\n4,a b\n"
BY_CLASS = "id,c,a,b\n4,0.5,0.25,0.25\n3,2,1,1\n2,0.5,0.25,0.25\n1,0,1,0\n"


@pytest.mark.parametrize(
    ("submission", "answers", "flags", "expected"),
    [
        (RANKED, ANSWERS, [], {"map@3": (1 + 1 / 3 + 1 / 2) / 4}),
        (RANKED, ANSWERS, ["--metric", "top-2-accuracy"], {"top-2-accuracy": 0.5}),
        (RANKED, ANSWERS, ["--metric", "balanced_accuracy"], {"balanced-accuracy": 1 / 3}),
        (BY_CLASS, ANSWERS, [], {"log-loss": np.log(2 * 2 * 4) / 4}),
        (BY_CLASS, "id,a,b,c\n1,1,0,0\n2,0,1,0\n3,0,0,1\n4,0,0,1\n", [], {"log-loss": np.log(2 * 2 * 4) / 4}),
        ("Image,Id\nx,0.1\ny,0.4\nz,0.35\nw,0.8\n", "Image,Id\nx,0\ny,0\nz,1\nw,1\n", [], {"roc-auc": 0.75}),
        ("id;p\n1;0,9\n2;0,2\n", "id,label\n1,a\n2,b\n", ["--positive-class", "b"], {"roc-auc": 0}),
        ("id,top\n1,0 7\n2,9 1\n3,5 6\n", "id,label\n1,0\n2,1\n3,1\n", [], {"map@2": 0.5}),
        ("id,top\n1,a x y\n2,x b z\n3,z x y\n", "id,label\n1,a\n2,b\n3,b\n", [], {"map@3": 0.5}),
        ("id,species,image\n1,.5,.5\n2,.75,.25\n", "id,y\n1,species\n2,image\n", [], {"log-loss": np.log(8) / 2}),
        (RANKED.replace(" ", "  "), ANSWERS, [], {"map@3": (1 + 1 / 3 + 1 / 2) / 4}),
        (RANKED, ANSWERS.replace("Private", "Ignored"), [], {"map@3": (1 + 1 / 3) / 2}),
        (RANKED, "id,a,b,c\n1,1,0,0\n2,0,1,0\n", [], {"map@3": (1 + 1 / 3) / 2}),
        ("id,p\n1,0.9\n2,0.2\n", "id,label\n1,1\n2,1\n", [], {"roc-auc": None}),
    ],
)  # fmt: skip
def test_score_on_worked_examples(tmp_path, capsys, submission, answers, flags, expected):
    assert score(tmp_path, capsys, submission, answers, *flags) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("submission", "flags", "message"),
    [
        (RANKED, ["--metric", "log-loss"], "needs probabilities"),
        (RANKED, ["--metric", "cost"], "--costs FILE"),
        (RANKED, ["--metric", "kappa"], "the metrics are"),
        (BY_CLASS.replace("3,2,", "3,x,"), [], "row 3: c 'x' is not a number"),
        (BY_CLASS.replace("3,2,", "3,-2,"), [], "row 3: c '-2' is below 0"),
    ],
)
def test_score_refuses_what_it_cannot_measure(tmp_path, capsys, submission, flags, message):
    assert message in score(tmp_path, capsys, submission, ANSWERS, *flags, expect=2)


@pytest.mark.parametrize(
    ("matrix", "result"),
    [
        (",a,b,c\na,0,1,2\nb,3,0,4\nc,50,60,0\n", 114),
        ("Costs\n\ntrue;C;B;A\nc;0;60;50,0\nb;4;0;3\na;2;1;0\n", 114),
        (",a,b,c\na,0,1,2\nb,3,0,4\n", "no row for class c"),
        (",a,b,c\na,0,1,2\nb,3,0,\nc,5,6,0\n", "row 3: column c: is not a number"),
    ],
)
def test_a_cost_matrix_has_a_row_for_each_true_class(tmp_path, capsys, matrix, result):
    (tmp_path / "costs.csv").write_text(matrix)
    said = score(tmp_path, capsys, RANKED, ANSWERS, "--costs", str(tmp_path / "costs.csv"), expect=2 * (result != 114))
    assert said["cost"] == result if result == 114 else result in said


def draw(file, truth):
    photos(file.parent, [file.name], sum(truth.label.encode()) % 6)


def with_external_predictions(own, stand_in):
    """Noisy logits, so that no network is trained."""
    dataset = read_dataset(stand_in.write(own.data, draw=draw), DataConfig(**stand_in.settings))
    labels = (dataset.photos["class_id"] + dataset.photos["answer"]).to_numpy()
    signal = labels[:, None] == dataset.classes.to_numpy()
    logits = 1.5 * signal + np.random.default_rng(0).normal(size=signal.shape)
    pd.DataFrame(logits, dataset.photos["file_path"], dataset.classes).to_parquet(own.folder / "mate.parquet")
    (own.folder / "tiny.toml").write_text('[members.mate]\nscores = "mate.parquet"')


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("class_folders_with_a_sample", "macro-f1"), ("one_probability", "roc-auc"),
        ("observations_in_several_sizes", "map@3"), ("a_probability_for_each_class", "log-loss"),
    ],
)  # fmt: skip
def test_the_sample_gives_the_submissions_cells_and_the_objective(own, name, objective):
    with_external_predictions(own, stand_in := KINDS[name])
    printed, submission = own.run(), own.submission()
    assert (tuple(submission), submission.iloc[:, 0].tolist()) == (stand_in.header, stand_in.ids)
    assert own.report()["settings"]["decisions"]["objective"] == objective
    assert all(f"{table}: " in printed for table in stand_in.tables)
    form = read_dataset(own.data, DataConfig()).submission
    test = pd.read_parquet(own.files("test.parquet")[0]).set_index("observation_id").loc[form.observation_ids]
    if classes := list(stand_in.cells.classes):
        np.testing.assert_allclose(submission.iloc[:, 1:].astype(float), test[classes], rtol=1e-6)
    elif stand_in.cells.ranks > 1:
        best = [" ".join(row.nlargest(3).index) for _, row in test[list("0123")].iterrows()]
        assert submission.iloc[:, 1].tolist() == best
    else:
        assert submission.iloc[:, 1].tolist() == test["answer"].tolist()


@pytest.mark.parametrize("objective", ["top-2-accuracy", "map@3", "log-loss", "roc-auc", "balanced-accuracy", "cost"])
def test_each_objective_is_in_the_report_as_score_gives_it(own, objective):
    stand_in = StandIn()
    stand_in.add("train/{label}/{n}.jpg", "train", ["newt"] * 6 + WORDS, count=45)
    test = stand_in.add("test/{label}/t{n}.jpg", "test", WORDS, count=18)
    with_external_predictions(own, stand_in)
    (costs := own.folder / "costs.csv").write_text(",newt,toad,skink\nnewt,0,1,1\ntoad,1,0,1\nskink,900,900,0\n")
    own.run("run", "--set", f"data.costs={costs}" if objective == "cost" else f"decisions.objective={objective}")
    report, answers = own.report(), "file_path,label\n" + "".join(f"{row.path},{row.label}\n" for row in test)
    flags = ["--metric", objective, *(["--costs", str(costs)] if objective == "cost" else [])]
    scored = score(own.folder, own.capsys, own.files("tiny.csv")[0].read_text(), answers, *flags)
    assert report["test"]["metrics"] == pytest.approx(scored)
    assert f"<b>{report['held_out']['ensemble']['metrics'][objective]:.4f}</b>" in own.files("tiny.html")[0].read_text()
    probabilities = pd.read_parquet(own.files("test.parquet")[0])
    if objective in ("cost", "balanced-accuracy"):  # Both lean to the rare class, as the likeliest does not.
        assert (probabilities["answer"] == "skink").sum() > (probabilities[WORDS].idxmax(axis=1) == "skink").sum()


def test_a_sample_with_the_label_first_keeps_that_order(own):
    with_external_predictions(own, stand_in := KINDS["a_sample_with_the_label_first"])
    own.run()
    assert (list(own.submission()), own.submission()["Id"].tolist()) == (["Category", "Id"], stand_in.ids)


def test_a_sample_of_zeros_takes_probabilities_if_the_objective_needs_them(own):
    with_external_predictions(own, KINDS["one_probability"])
    read_text_table(own.data / "sample_submission.csv").assign(has_nest=0).to_csv(
        own.data / "sample_submission.csv", index=False
    )
    assert "decisions.objective=roc-auc" in own.run()
    assert set(own.submission()["has_nest"]) <= {"0", "1"}
    assert "data.positive_class" in own.refusal("run", "--set", "data.positive_class=1")
    own.run("run", "--set", "decisions.objective=roc-auc")
    assert own.submission()["has_nest"].astype(float).between(0, 1, "neither").all()


@pytest.mark.parametrize(
    ("name", "sources"),
    [
        ("a_probability_for_each_class", ["sample_submission.csv", "test"]),
        ("coco_with_sharded_photos", ["sample_submission.csv", "test_metadata.json"]),
        ("observations_in_several_sizes", ["Fungi25-SAMPLE_SUBMISSION.csv", "metadata/Few/Few-Test.csv"]),
    ],
)
def test_identify_writes_what_run_did(own, name, sources):
    KINDS[name].write(own.data, draw=draw)
    model, out = own.folder / "model", own.folder / "named.csv"
    settings = {"members.tiny.epochs": 1, "data.photo_size": "small"}
    submission = snakeclef.run(own.data, own.folder / "tiny.toml", own.folder / "out", settings, export=model)
    for source in sources:
        assert main(["identify", str(model), str(own.data / source), "--photos", str(own.data), "--out", str(out)]) == 0
        pd.testing.assert_frame_equal(pd.read_csv(out, dtype=dict(submission.dtypes)), submission, atol=5e-3)


def test_the_interval_of_a_faultless_score_has_the_exact_binomial_lower_end():
    labels = np.arange(48) % 4
    photos = pd.DataFrame({"file_path": list(map(str, range(48))), "label": labels, "fold": 0})
    source = Source.in_memory("m", photos["file_path"], 9 * np.eye(4, dtype=np.float32)[labels])
    prior = Prior(np.zeros(4, np.float32), {})
    observations = Observations(photos.assign(observation_id=photos["file_path"]), [source], {TEST: prior, 0: prior})
    result = combine(observations, [PostProcessing({"m": 1}, {"m": 1}, {})] * (PARTS + 1), Rule("accuracy"))
    scores = validation_scores(observations, result, ["m"], Rule("accuracy"))["ensemble"]
    assert scores["macro_f1_interval"] == pytest.approx(list(binomtest(48, 48).proportion_ci()))
