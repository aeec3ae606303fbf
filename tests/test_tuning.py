"""Tuned post-processing, on synthetic logits whose true settings are known."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import approx_fprime
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from helpers import member_settings
from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.config.recipe import PriorsConfig, Recipe
from snakeclef.scoring import tuning
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.formula import softmax
from snakeclef.scoring.label_shift import Candidates
from snakeclef.scoring.macro_f1 import best_for_macro_f1
from snakeclef.scoring.metrics import Tally, venom_scores
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Prior, count_observations
from snakeclef.vision.training.losses import elal_shift

NO_RANGES = pd.DataFrame({"code": [], "class_id": []})


def simulated(seed, count=3000, classes=20, fields=("place",), values=8, informative=True, scales=(1,)):
    """Logits that are exact log-likelihoods, times each member's scale. A scale of 0 gives a member of noise."""
    rng = np.random.default_rng(seed)
    shares = 1 / (np.arange(classes) + 3)
    labels = rng.choice(classes, count, p=shares / shares.sum())
    table = pd.DataFrame({"observation_id": np.arange(count).astype(str), "label": labels, "class_id": labels})
    for field in fields:
        table[field] = (
            (labels + rng.integers(0, 2, count)) % values if informative else rng.integers(0, values, count)
        ).astype(str)
    table["fold"] = rng.integers(0, 5, count)
    photos = table.loc[table.index.repeat(rng.integers(1, 3, count))].reset_index(drop=True)
    photos["file_path"] = photos.index.astype(str)
    seen = 1.5 * np.eye(classes)[photos["label"]] + rng.normal(size=(len(photos), classes))
    logits = [1.5 * scale * seen if scale else rng.normal(size=seen.shape) for scale in scales]
    sources = [Source.in_memory(f"m{n}", photos["file_path"], values.astype("f4")) for n, values in enumerate(logits)]
    counts = count_observations(photos, fields, NO_RANGES)
    priors = {fold: Prior.fit(counts, pd.RangeIndex(classes), fields, PriorsConfig(), fold) for fold in range(TEST, 5)}
    defaults = PostProcessing.untuned(
        {source.member: ExternalMember(scores="") for source in sources}, fields, PriorsConfig()
    )
    return Observations(photos, sources, priors), defaults


def tuned(observations, defaults):
    return tuning.tune(tuning.draw_sample(observations), defaults)


def post_processing(observations, **priors):
    """As the ensemble stage tunes it."""
    members = {member: ExternalMember(scores="") for member in observations.models}
    recipe = Recipe(members=members, priors=PriorsConfig(**priors))
    return tuning.fit_post_processing(tuning.draw_sample(observations), recipe, members, observations.fields, {})


def macro_f1(observations, by_part):
    table = combine(observations, by_part, Rule()).table
    return Tally.of(table["label"].to_numpy(), table["prediction"].to_numpy()).macro_f1()


def test_tuning_finds_the_true_settings():
    chosen = tuned(*simulated(0, scales=(3, 0)))[-1]
    assert chosen.pooling == "logits"
    assert chosen.weights["m0"] * chosen.inverse_temperature / chosen.temperatures["m0"] == pytest.approx(
        1 / 3, rel=0.1
    )
    assert chosen.weights["m1"] * chosen.inverse_temperature / chosen.temperatures["m1"] < 0.06
    assert chosen.correlation < 0.15  # the photos are independent
    assert (chosen.strengths["place"], chosen.frequency_power) == pytest.approx((1, 1), abs=0.2)


@pytest.mark.parametrize("values", [5, 300])
def test_metadata_of_pure_noise_show_no_gain(values):
    gains = []
    for seed in range(4):
        noisy = simulated(seed, 600, fields=("first", "second"), values=values, informative=False)
        bare = replace(noisy[0], priors={fold: replace(prior, fields={}) for fold, prior in noisy[0].priors.items()})
        gains.append(macro_f1(noisy[0], tuned(*noisy)) - macro_f1(bare, tuned(bare, replace(noisy[1], strengths={}))))
    assert abs(np.mean(gains)) < 0.012


def test_that_test_would_notice_a_prior_that_counted_its_own_rows():
    observations, defaults = simulated(0, 600, values=300, informative=False)
    leaking = replace(observations, priors=dict.fromkeys(observations.priors, observations.priors[TEST]))
    assert macro_f1(leaking, tuned(leaking, defaults)) > macro_f1(observations, tuned(observations, defaults)) + 0.02


def test_no_label_chooses_the_settings_that_score_it():
    observations, defaults = simulated(0, 400)
    in_part = (observations.table["part"] == 2).to_numpy()[observations.of_photo]
    relabelled = replace(
        observations, photos=observations.photos.assign(label=observations.photos["label"].mask(in_part, 0))
    )
    before, after = tuned(observations, defaults), tuned(relabelled, defaults)
    assert [part for part in range(PARTS + 1) if before[part] == after[part]] == [2]


def test_few_rows_stay_near_the_defaults_and_none_gives_them():
    observations, defaults = simulated(0, 6, classes=3, scales=(5, 0))
    chosen = tuned(observations, defaults)[-1]
    assert abs(chosen.weights["m0"] - 0.5) < 0.25
    assert abs(chosen.frequency_power - defaults.at_training_mix().frequency_power) < 0.15
    unlabelled = replace(observations, photos=observations.photos.assign(fold=TEST))
    assert post_processing(unlabelled) == [defaults] * (PARTS + 1)


@pytest.mark.parametrize("pooling", ["logits", "probabilities"])
def test_the_tuner_has_the_ensembles_formula_and_its_gradient(pooling):
    observations, defaults = simulated(1, 200, scales=(2, 0))
    sample = tuning.draw_sample(observations)
    chosen = replace(defaults, pooling=pooling, temperatures={"m0": 2, "m1": 3}, weights={"m0": 3, "m1": 1})
    chosen = replace(chosen, inverse_temperature=0.8)
    rows = tuning._Shortlists.of(sample, defaults)

    def loss_at(vector):
        log_scale, correlation, strength, power, *log_weights = vector.tolist()
        moved = replace(chosen, inverse_temperature=math.exp(log_scale), correlation=correlation, frequency_power=power)
        moved = replace(
            moved, strengths={"place": strength}, weights={f"m{n}": math.exp(log_weights[n]) for n in (0, 1)}
        )
        return tuning._loss(rows, rows.mean_over_photos(moved), moved)[0]

    loss, gradient = tuning._loss(rows, rows.mean_over_photos(chosen), chosen)
    probabilities = combine(sample, [chosen] * (PARTS + 1), Rule()).probabilities
    assert loss == pytest.approx(-np.log(probabilities[range(200), sample.table["label"]]).sum(), rel=1e-4)
    vector = np.array([math.log(0.8), chosen.correlation, 1, chosen.frequency_power, math.log(3), 0])
    np.testing.assert_allclose(gradient, approx_fprime(vector, loss_at, 1e-3), atol=0.3)


def test_temperature_scaling_is_scikit_learns_where_rows_are_many():
    pytest.importorskip("sklearn", minversion="1.8")
    from sklearn.frozen import FrozenEstimator

    rng = np.random.default_rng(0)
    targets = rng.integers(0, 20, 5000)
    features = 1.5 * np.eye(20)[targets] + rng.normal(size=(5000, 20))
    overconfident = LogisticRegression().fit(features, targets)
    overconfident.coef_ *= 3
    theirs = CalibratedClassifierCV(FrozenEstimator(overconfident), method="temperature").fit(features, targets)
    logits = overconfident.decision_function(features).astype(np.float32)
    temperature = tuning._fit_temperature(logits, np.eye(20, dtype=bool)[targets])
    assert temperature == pytest.approx(3, rel=0.05)
    np.testing.assert_allclose(softmax(logits / temperature), theirs.predict_proba(features), atol=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_the_venom_rule_lowers_track_2_on_validation_rows(seed):
    observations, defaults = simulated(seed, fields=())
    by_part, venomous = tuned(observations, defaults), np.arange(20) % 4 == 1
    tables = [combine(observations, by_part, Rule(name, venomous)).table for name in ("venom-cost", "accuracy")]
    careful, plain = (
        venom_scores(rows["label"].to_numpy(), rows["prediction"].to_numpy(), venomous) for rows in tables
    )
    assert careful["track2"] < plain["track2"]


def gain_over_argmax(observations, by_part, kept):
    """In points of macro F1, on a test of the photos that are `kept`."""
    test = replace(observations, photos=observations.photos[kept].assign(fold=TEST))
    result = combine(test, by_part, Rule())
    predictions = result.table["prediction"], result.probabilities.argmax(1)
    ours, argmax = (f1_score(result.table["label"], theirs, average="macro") for theirs in predictions)
    return 100 * (ours - argmax)


@pytest.fixture(scope="module")
def long_tails():
    """For each seed: new photos of 60 classes, with the priors and the settings that other photos gave."""
    cases = []
    for seed in range(4):
        train, defaults = simulated(seed, classes=60)
        test = replace(simulated(10 + seed, classes=60)[0], priors=train.priors)
        untuned = PostProcessing.untuned({"m0": MemberConfig(backbone="none")}, ["place"], PriorsConfig())
        cases.append((test, {"tuned": tuned(train, defaults), "untuned": [untuned] * (PARTS + 1)}))
    return cases


TESTS = {
    "as in training": lambda photos: photos["label"] >= 0,
    "the commonest 30%": lambda photos: photos["label"] < 18,
    "every third class": lambda photos: photos["label"] % 3 == 1,
    "the rarest half": lambda photos: photos["label"] >= 30,
    "two species": lambda photos: photos["label"].isin([2, 10]),
    "one place": lambda photos: photos["place"] == "3",
    "300 rows": lambda photos: photos.index < 300,
}


@pytest.mark.parametrize("settings", ["tuned", "untuned"])
@pytest.mark.parametrize("kind", TESTS)
def test_the_macro_f1_rule_does_not_lose_to_the_argmax(long_tails, kind, settings):
    gains = [gain_over_argmax(test, chosen[settings], TESTS[kind](test.photos)) for test, chosen in long_tails]
    assert np.mean(gains) > -0.5


@pytest.mark.parametrize(("kind", "least"), [("as in training", 0.3), ("the commonest 30%", 5), ("two species", 20)])
def test_the_macro_f1_rule_beats_the_argmax(long_tails, kind, least):
    gains = [gain_over_argmax(test, chosen["tuned"], TESTS[kind](test.photos)) for test, chosen in long_tails]
    assert np.mean(gains) > least


def test_a_rare_class_that_gets_too_much_in_every_row_does_not_take_over():
    rng = np.random.default_rng(0)
    probabilities = np.c_[0.98 * rng.dirichlet(np.ones(9), 1000), np.full(1000, 0.02)]  # 20 rows' worth, for one
    predicted = best_for_macro_f1(Candidates.of(probabilities, np.arange(1000)), np.r_[np.full(9, 111), 1])
    assert (predicted == 9).sum() < 20


def test_a_folds_predictions_depend_on_no_label_of_its_own_and_on_no_test_row():
    observations, defaults = simulated(0, 1000)
    by_part, photos = tuned(observations, defaults), observations.photos
    before = combine(observations, by_part, Rule()).table.query("fold == 0")
    # The test's prior counts fold 0's labels, and the rows of the other folds now make a test of three classes.
    others = photos[(photos["fold"] != 0) & (photos["label"] < 3)].assign(fold=TEST)
    reversed_sizes = replace(observations.priors[TEST], log_sizes=observations.priors[TEST].log_sizes[::-1])
    changed = replace(
        observations,
        photos=pd.concat([photos[photos["fold"] == 0].assign(label=0), others]),
        priors={0: observations.priors[0], TEST: reversed_sizes},
    )
    after = combine(changed, by_part, Rule()).table.query("fold == 0")
    assert after["prediction"].tolist() == before["prediction"].tolist()


@pytest.mark.parametrize("power", [0, 1, 1.5])
def test_a_fixed_frequency_power_fixes_nothing_else(power):
    observations, defaults = simulated(0, classes=60)
    by_part, free = post_processing(observations, frequency_power=power), tuned(observations, defaults)
    test = replace(simulated(1, classes=60)[0], priors=observations.priors)
    assert gain_over_argmax(test, by_part, test.photos["label"] < 18) > 5
    assert [chosen.frequency_power for chosen in by_part] == [power] * (PARTS + 1)
    assert (by_part[-1].inverse_temperature, by_part[-1].strengths) == (
        free[-1].inverse_temperature,
        free[-1].strengths,
    )


def untuned_power(sizes, **settings):
    members = {"m": MemberConfig(backbone="none", **settings)}
    return PostProcessing.untuned(members, [], PriorsConfig(), {"m": np.array(sizes)}).frequency_power


@pytest.mark.parametrize("tau", [0.5, 1, 2])
@pytest.mark.parametrize("beta", [0, 0.5, 0.9, 0.99, 0.999, 1 - 1e-6])
def test_the_untuned_power_gives_back_what_the_loss_took_out(beta, tau):
    rare, common = elal_shift(torch.tensor([5, 400]), beta, tau).tolist()
    assert 80 ** untuned_power([5, 400], beta=beta, tau=tau) == pytest.approx(np.exp(common - rare), rel=1e-3)


def test_the_untuned_power_with_huge_classes_and_with_equal_ones():
    assert untuned_power([3, 40, 200_000]) == 1
    assert untuned_power([1, 1, 1], beta=0.5) == pytest.approx(np.log2(1.5))  # two photos count as 1.5


def test_a_member_with_beta_0_gets_the_power_of_cross_entropy(project):
    project.run("run", *member_settings(beta=0, folds=[], epochs=1))
    assert project.report()["decisions"]["frequency_power"] == 0


def test_a_large_tau_is_not_cut_off_by_tuning():
    observations, _ = simulated(0, 6, classes=3)
    defaults = PostProcessing.untuned({"m0": MemberConfig(backbone="none", tau=3)}, ["place"], PriorsConfig())
    assert tuned(observations, defaults)[-1].frequency_power == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(("named", "predictions"), [((), 3), (("decisions.objective=macro-f1",), 2)])
def test_masks_take_the_argmax_unless_macro_f1_is_named(project, named, predictions):
    """Synthetic external predictions: two classes, and one row where a third leads by a little."""
    test = pd.DataFrame({"observation_id": range(10**6, 10**6 + 200), "endemic": False, "country": "", "code": ""})
    test["file_path"] = test["observation_id"].astype(str) + ".jpg"
    test.to_csv(project.table_path("test"), index=False)
    classes = project.table("train")["class_id"].value_counts().index.astype(str)
    logits = 20 * np.eye(len(classes))[np.arange(200) % 2]
    logits[0, 2] = 20.2
    scores = pd.concat([test["file_path"], pd.DataFrame(logits, columns=classes)], axis=1)
    scores.to_parquet(project.folder / "scores.parquet")
    (project.folder / "tiny.toml").write_text('[members.external]\nscores = "scores.parquet"')
    project.run("run", "--set", "priors.kind=masks", "priors.fields=[]", *named)
    assert project.submission()["class_id"].nunique() == predictions
