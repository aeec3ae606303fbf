"""Priors, the ensemble and the metrics, against examples worked by hand and against scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

from snakeclef.config.member import ExternalMember
from snakeclef.config.recipe import PriorsConfig
from snakeclef.scoring.analysis import by_species, calibration, least_sure_confidence
from snakeclef.scoring.decisions import PostProcessing, Rule, expected_venom_costs
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.label_shift import Candidates, adapt
from snakeclef.scoring.metrics import Tally, bootstrap, class_scores, venom_scores
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Field, Prior, count_observations
from snakeclef.scoring.smoothing import Cells, Smoothing, log_likelihoods
from snakeclef.tables.scores import read_scores

CLASSES = pd.Index(["3", "20", "100"])
TRAIN = pd.DataFrame(
    [
        ("3", "BR", "False", "Pará", 0),
        ("3", "BR", "False", "Pará", 1),
        ("3", "NA", "False", "Erongo", 1),
        ("20", "BR", "False", "Bahia", 0),
        ("20", "unknown", "False", "unknown", 1),
        ("100", "AU", "True", "Victoria", 1),
    ],
    columns=["class_id", "code", "endemic", "country", "fold"],
).assign(observation_id=list("abcdef"))
RANGES = pd.DataFrame({"code": ["NA", "KM"], "class_id": ["20", "100"]})


def prior(fields, without_fold=None, train=TRAIN, **settings):
    return Prior.fit(count_observations(train, fields, RANGES), CLASSES, fields, PriorsConfig(**settings), without_fold)


def source(member, **probabilities):
    return Source.in_memory(member, list(probabilities), np.log(np.array(list(probabilities.values()), "f4")) + 7)


def combined(rows, sources, prior, weights=None, **changes):
    """rows: file_path, observation_id, and the prior's fields. By default, the paper's way."""
    photos = pd.DataFrame(rows, columns=["file_path", "observation_id", *prior.fields]).assign(fold=TEST, label=-1)
    members = {one.member: ExternalMember(scores="", weight=(weights or {}).get(one.member, 1)) for one in sources}
    chosen = replace(PostProcessing.untuned(members, list(prior.fields), PriorsConfig(kind="masks")), **changes)
    return combine(Observations(photos, sources, {TEST: prior}), [chosen] * (PARTS + 1), Rule())


def factors(prior, *values):
    """What the prior makes of a photo that says nothing."""
    rows = [("a", str(place), *np.atleast_1d(value)) for place, value in enumerate(values)]
    return combined(rows, [source("m", a=[1, 1, 1])], prior).probabilities


def allowed(prior, *values):
    return (factors(prior, *values) > 0.01).tolist()


def test_masks():
    everything = [1, 1, 1]
    masks = allowed(prior(["code"], kind="masks"), "BR", "NA", "KM", "unknown", "FR")
    assert masks == [[1, 1, 0], [1, 1, 0], [0, 0, 1], everything, everything]
    assert allowed(prior(["code"], kind="masks", iso_mapping=False), "NA", "KM") == [[1, 0, 0], everything]
    assert allowed(prior(["country"], kind="masks"), "Bahia") == [[0, 1, 0]]


def test_where_masks_veto_every_class_those_that_pass_the_most_remain():
    assert allowed(prior(["code", "endemic"], kind="masks"), ("BR", "True"), ("BR", "False")) == [[1, 1, 1], [1, 1, 0]]
    assert allowed(prior(["code", "endemic", "country"], kind="masks"), ("BR", "True", "Bahia")) == [[0, 1, 0]]


def test_a_validation_observation_is_not_counted_in_its_own_prior():
    assert allowed(prior(["code"], without_fold=0, kind="masks"), "BR") == [[1, 0, 0]]
    moved = TRAIN.assign(code=TRAIN["code"].mask(TRAIN["fold"] == 0, "AU"))
    assert_allclose(factors(prior(["code"], 0), "BR", "AU"), factors(prior(["code"], 0, moved), "BR", "AU"))


def test_pitman_yor_by_hand():
    # 3 of a class's 4 observations, over 2 values. The base distribution is (0.2 + 0.4) / 2, and then half way to 0.5.
    cells = Cells(*np.array([[3], [4], [2], [0.2], [0.4], [0.5]]))
    assert_allclose(cells.likelihood(Smoothing(1, 0.25, 0.5, 0.5)), (2.75 + 1.5 * 0.4) / 5)


@pytest.mark.parametrize("seed", range(10))
def test_smoothed_likelihoods_are_positive_and_sum_to_one_in_each_region(seed):
    rng = np.random.default_rng(seed)
    counts, listed = rng.poisson(0.4, (9, 12)).astype("f4"), (rng.random((9, 12)) < 0.1 * (seed % 2)).astype("f4")
    regions = rng.integers(0, 3, 9)
    likelihoods = np.exp(log_likelihoods(counts, listed, regions))
    assert (likelihoods > 0).all()
    assert_allclose(pd.DataFrame(likelihoods).groupby(regions).sum(), 1, rtol=1e-4)


def test_a_species_is_likelier_next_door_and_where_it_is_listed_than_far_away():
    # Six species live in the first two countries, and six in the last two. The last species was seen in the first.
    counts = np.kron(np.eye(2), np.array([[9, 1, 8, 9, 0, 1], [1, 7, 0, 1, 9, 8]]))
    counts = np.c_[counts, [1, 0, 0, 0]].astype("f4")
    listed, one_region = np.zeros_like(counts), np.zeros(4)
    home, next_door, far, other = log_likelihoods(counts, listed, one_region)[:, -1]
    assert home > next_door > far + 1
    listed[:, :-1], listed[[0, 3], -1] = counts[:, :-1] > 0, 1
    assert log_likelihoods(counts, listed, one_region)[3, -1] > other + 1


def test_unknown_counts_for_a_class_that_is_withheld_unless_the_field_was_not_recorded():
    # One of class 20's two places is withheld, and a quarter of all, counting one more of each kind.
    shares = np.array([2.5 / 13, 3.5 / 12, 2.5 / 11])
    assert_allclose(factors(prior(["code"]), "unknown", "BR", "AU")[0], shares / shares.sum(), rtol=1e-5)
    assert_allclose(factors(prior(["code"]), "unknown", "unknown", "FR"), 1 / 3, rtol=1e-5)


def test_a_region_backs_off_to_its_country_and_its_name_may_recur():
    nested, by_code = prior(["code", "country"]), prior(["code"])
    assert_allclose(factors(nested, ("BR", "Acre"), ("BR", "Victoria")), factors(by_code, "BR", "BR"))
    assert factors(nested, ("BR", "Bahia"))[0, 1] > factors(by_code, "BR")[0, 1]


def test_another_kind_of_prior_needs_only_a_field():
    class Nearest(Field):
        def rows(self, table, name):
            return self.keys.get_indexer(table[name].astype(float), method="nearest")

    by_latitude = Nearest(None, pd.Index([0.0, 50.0]), np.log([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]], dtype="f4"))
    located = replace(prior([]), fields={"latitude": by_latitude})
    assert_allclose(factors(located, "47.3", "-2.5"), [[0.1, 0.1, 0.8], [0.7, 0.2, 0.1]], rtol=1e-5)


def test_the_papers_ensemble_joined_by_photo():
    rows = ("a", "1", "BR"), ("c", "2", "unknown"), ("b", "1", "BR")
    sources = [
        source("large", a=[0.1, 0.2, 0.7], b=[0.5, 0.3, 0.2], c=[0.2, 0.2, 0.6]),
        source("huge", c=[0.6, 0.2, 0.2], b=[0.1, 0.8, 0.1], a=[0.4, 0.4, 0.2]),
    ]
    result = combined(rows, sources, prior(["code"], kind="masks"), {"huge": 3})
    # a: (0.1 + 3 x 0.4) / 4 = 0.325, (0.2 + 3 x 0.4) / 4 = 0.35;  b: 0.2, 0.675;  their sums: 0.525, 1.025
    assert result.table["observation_id"].tolist() == ["1", "2"]
    assert_allclose(result.probabilities, [[0.525 / 1.55, 1.025 / 1.55, 0], [0.5, 0.2, 0.3]], atol=1e-6)


def test_a_members_models_are_averaged_as_logits_and_missing_rows_are_left_out():
    sources = [
        source("folded", a=[16, 1, 1]),
        source("folded", a=[4, 1, 1]),
        source("single", a=[0.2, 0.1, 0.7], b=[0.3, 0.3, 0.4]),
    ]
    result = combined([("a", "1"), ("b", "2"), ("a", "3")], sources, prior([]))
    assert_allclose(result.probabilities, [[0.5, 0.1, 0.4], [0.3, 0.3, 0.4], [0.5, 0.1, 0.4]], rtol=1e-5)
    assert result.table["members"].tolist() == [2, 1, 2]


def test_the_formula_by_hand():
    # Halved logits give odds of 2 : 1 : 1 and 8 : 1 : 1, whose mean is 4 : 1 : 1. Two photos count as 4/3, and
    # with an inverse temperature of 1.5 that is 16 : 1 : 1. The classes have 3, 2 and 1 observations.
    chosen = {"pooling": "logits", "temperatures": {"m": 2}, "correlation": 0.5, "frequency_power": 1}
    chosen["inverse_temperature"] = 1.5
    result = combined([("a", "1"), ("b", "1")], [source("m", a=[4, 1, 1], b=[64, 1, 1])], prior([]), **chosen)
    assert_allclose(result.probabilities, np.array([[48, 2, 1]]) / 51, rtol=1e-5)


def test_an_allowed_class_wins_however_sure_the_model_is_and_no_photo_means_the_prior_alone():
    sure = Source.in_memory("m", ["a"], np.array([[500, 0, -np.inf]], np.float32))
    result = combined([("a", "1", "AU"), ("lost", "2", "BR")], [sure], prior(["code"], kind="masks"))
    assert_allclose(result.probabilities, [[0, 0, 1], [3 / 5, 2 / 5, 0]], atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_scikit_learns(seed):
    targets, predictions = np.random.default_rng(seed).integers(0, 25, (2, 40))
    assert class_scores(targets, predictions)["macro_f1"] == pytest.approx(
        f1_score(targets, predictions, average="macro")
    )
    ours = by_species(pd.DataFrame({"class_id": targets, "answer": predictions}), pd.Series(1, range(25)))
    theirs = precision_recall_fscore_support(targets, predictions, labels=range(25), zero_division=np.nan)
    assert_allclose(ours[["precision", "recall", "f1", "observations"]].T, theirs)


def test_a_resamples_tally_is_scikit_learns_score_of_the_repeated_rows():
    rng = np.random.default_rng(0)
    (targets, predictions), times = rng.integers(0, 25, (2, 40)), rng.integers(0, 3, 40)
    tally, repeated = Tally.of(targets, predictions, times), (targets.repeat(times), predictions.repeat(times))
    assert tally.macro_f1() == pytest.approx(f1_score(*repeated, average="macro"))
    assert tally.accuracy() == pytest.approx(accuracy_score(*repeated))


def test_the_calibration_bins_are_scikit_learns():
    confidence, chance = np.random.default_rng(0).random((2, 300))
    ours = calibration(pd.DataFrame({"class_id": True, "answer": chance < confidence, "confidence": confidence}))
    assert_allclose(ours[["accuracy", "confidence"]].T, calibration_curve(chance < confidence, confidence, n_bins=10))


def test_the_venom_tracks_by_hand():
    # Classes 2 and 3 are venomous. One mistake of each kind among four of each; every class has F1 1/2.
    targets, predictions = np.array([0, 0, 1, 1, 2, 2, 3, 3]), np.array([0, 3, 1, 0, 2, 1, 3, 2])
    scores = venom_scores(targets, predictions, np.array([False, False, True, True]))
    assert scores == {"track1": round((50 + 10 * 75) / 11, 2), "track2": 1 + 2 + 5 + 2}


@pytest.mark.parametrize("seed", range(5))
def test_the_expected_venom_cost_is_the_mean_of_track_2(seed):
    rng = np.random.default_rng(seed)
    probabilities, venomous = rng.dirichlet(np.ones(5)), np.arange(5) < 2
    costs = [[venom_scores(np.r_[true], np.r_[said], venomous)["track2"] for said in range(5)] for true in range(5)]
    assert_allclose(expected_venom_costs(probabilities[None], venomous)[0], probabilities @ costs)


def rule_predictions(probabilities, sizes):
    """Of one test, by the macro-F1 rule, where the probabilities are calibrated to these class sizes."""
    rows = [(str(row), str(row)) for row in range(len(probabilities))]
    seen = source("m", **{path: values for (path, _), values in zip(rows, probabilities, strict=True)})
    trained = Prior(np.log(sizes, dtype=np.float32), {})
    return (
        combined(rows, [seen], trained, macro_f1_rule=True, mix_power=1, mix_uncertainty=0).table["prediction"].tolist()
    )


def test_macro_f1_gives_doubtful_rows_to_a_rare_class_that_the_argmax_would_miss():
    # 9 of the 20 are expected to be rare. Naming all 20 gives F1s of 18/29 and 360/371, and none gives 0 and 382/391.
    probabilities = [*[[0.55, 0.45]] * 20, *[[0.9999, 0.0001]] * 180]
    assert rule_predictions(probabilities, [191, 9]) == [1] * 20 + [0] * 180


def test_a_class_that_the_test_lacks_is_not_predicted_though_it_leads_in_one_row():
    probabilities = [[0.4, 0.05, 0.55], *[[0.98, 0.01, 0.01]] * 44, *[[0.01, 0.98, 0.01]] * 15]
    assert rule_predictions(probabilities, [1, 1, 1]) == [0] * 45 + [1] * 15


def test_the_adapted_probabilities_are_those_of_the_true_mix():
    # Synthetic, with exact posteriors: a model trained on even classes meets a test that lacks half of them.
    rng, mix = np.random.default_rng(0), np.array([0.5, 0.25, 0.125, 0.125, 0, 0, 0, 0])
    labels = rng.choice(8, 3000, p=mix)
    logits = 2 * (2 * np.eye(8)[labels] + rng.normal(size=(3000, 8)))
    candidates = Candidates.of(softmax(logits, 1), np.arange(3000))
    adapted, _ = adapt(candidates, np.full(8, 3000 / 8))
    exact = mix * np.exp(logits)
    exact /= exact.sum(1, keepdims=True)
    assert_allclose(adapted, np.take_along_axis(exact, candidates.classes, 1), atol=0.03)


def test_the_post_processing_of_an_export_of_0_1_0_loads_and_keeps_its_keys():
    stored = {"weights": {"m": 1.0}, "temperatures": {"m": 1.1}, "strengths": {}, "pooling": "logits", "sharpness": 1.2}
    stored |= {"correlation": 0.7, "frequency_power": 0.9, "bar": 0.2, "balance": 1}
    loaded = PostProcessing.from_json(stored)
    assert (loaded.inverse_temperature, loaded.macro_f1_rule) == (1.2, True)
    assert loaded.as_json() == stored | {"mix_power": 1, "mix_uncertainty": 0, "bar": 0}
    assert not PostProcessing.from_json(stored | {"balance": 0}).macro_f1_rule


def test_the_interval_of_an_accuracy_is_the_binomials_and_pairing_narrows_it():
    targets, predictions = np.zeros(400, int), np.arange(400) % 2
    value, low, high = bootstrap(targets, predictions, score=Tally.accuracy)
    assert (value, low, high) == pytest.approx((0.5, 0.451, 0.549), abs=0.012)
    assert bootstrap(targets, predictions, predictions) == (0, 0, 0)


def test_sure_starts_where_the_precision_is_met_and_a_lucky_few_are_not_enough():
    confidence = np.linspace(1, 0.5, 101)
    # The first 50 are right, so 51 / (52 + k) passes 0.9 up to k = 4 wrong ones more.
    assert least_sure_confidence(confidence, np.arange(101) < 50, 0.9) == confidence[53]
    assert least_sure_confidence(confidence, np.arange(101) < 5, 0.9) is None


@pytest.mark.parametrize("group_rows", [1, 7, 12, 31, 100])
def test_scores_are_read_whole_and_in_blocks_of_their_own_size_from_any_row_groups(tmp_path, monkeypatch, group_rows):
    monkeypatch.setattr("snakeclef.tables.scores.BLOCK_CELLS", 20 * 3)
    values, classes = np.random.default_rng(0).random((100, 3), np.float32), pd.Index(["a", "b", "c"])
    table = pd.DataFrame(values, columns=classes).assign(file_path=list(map(str, range(100))))
    table.to_parquet(tmp_path / "scores.parquet", row_group_size=group_rows)
    blocks = [block for _, block in read_scores(tmp_path / "scores.parquet", classes)]
    np.testing.assert_array_equal(np.concatenate(blocks), values)
    assert all(10 <= len(block) <= 30 for block in blocks[:-1])


def test_a_value_in_another_letter_case_is_the_same_value():
    regions = prior(["code", "country"])
    assert_allclose(
        factors(regions, ("BR", "PARÁ"), ("BR", "bahia")), factors(regions, ("BR", "Pará"), ("BR", "Bahia"))
    )
