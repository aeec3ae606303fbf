"""Fitted decisions, on synthetic logits whose true settings are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime

from snakeclef.members import Outside
from snakeclef.scoring import tuning
from snakeclef.scoring.decisions import Decisions, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.metrics import Tally, venom_scores
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Prior, count_observations
from snakeclef.settings import Priors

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
    priors = {fold: Prior.fit(counts, pd.RangeIndex(classes), fields, Priors(), fold) for fold in range(TEST, 5)}
    safe = Decisions.safe({source.member: Outside(scores="") for source in sources}, fields, Priors())
    return Observations(photos, sources, priors), safe


def tuned(observations, safe):
    return tuning.tune(tuning.draw_sample(observations), safe)


def macro_f1(observations, decisions):
    table = combine(observations, decisions, Rule()).table
    return Tally.of(table["label"].to_numpy(), table["guess"].to_numpy()).macro_f1()


def test_tuning_finds_the_true_settings():
    chosen = tuned(*simulated(0, scales=(3, 0)))[-1]
    assert chosen.pooling == "logits"
    assert chosen.weights["m0"] * chosen.sharpness / chosen.temperatures["m0"] == pytest.approx(1 / 3, rel=0.1)
    assert chosen.weights["m1"] * chosen.sharpness / chosen.temperatures["m1"] < 0.06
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
    observations, safe = simulated(0, 600, values=300, informative=False)
    leaking = replace(observations, priors=dict.fromkeys(observations.priors, observations.priors[TEST]))
    assert macro_f1(leaking, tuned(leaking, safe)) > macro_f1(observations, tuned(observations, safe)) + 0.02


def test_no_label_chooses_the_settings_that_score_it():
    observations, safe = simulated(0, 400)
    in_part = (observations.table["part"] == 2).to_numpy()[observations.of_photo]
    relabelled = replace(
        observations, photos=observations.photos.assign(label=observations.photos["label"].mask(in_part, 0))
    )
    before, after = tuned(observations, safe), tuned(relabelled, safe)
    assert [part for part in range(PARTS + 1) if before[part] == after[part]] == [2]


def test_few_rows_stay_near_the_safe_values_and_none_gives_them():
    observations, safe = simulated(0, 6, classes=3, scales=(5, 0))
    chosen = tuned(observations, safe)[-1]
    assert abs(chosen.weights["m0"] - 0.5) < 0.25
    assert abs(chosen.frequency_power - safe.frequency_power) < 0.15
    unlabelled = replace(observations, photos=observations.photos.assign(fold=TEST))
    assert tuned(unlabelled, safe) == [safe] * (PARTS + 1)


@pytest.mark.parametrize("pooling", ["logits", "probabilities"])
def test_the_tuner_has_the_ensembles_formula_and_its_gradient(pooling):
    observations, safe = simulated(1, 200, scales=(2, 0))
    sample = tuning.draw_sample(observations)
    chosen = replace(safe, pooling=pooling, sharpness=0.8, temperatures={"m0": 2, "m1": 3}, weights={"m0": 3, "m1": 1})
    model = tuning._Model(tuning._Shortlists.of(sample, safe), chosen)
    loss, slope = model.objective(model.vector)
    probabilities = combine(sample, [chosen] * (PARTS + 1), Rule()).probabilities
    assert loss == pytest.approx(-np.log(probabilities[range(200), sample.table["label"]]).sum(), rel=1e-4)
    np.testing.assert_allclose(slope, approx_fprime(model.vector, lambda at: model.objective(at)[0], 1e-3), atol=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_the_venom_rule_lowers_track_2_on_held_out_rows(seed):
    observations, safe = simulated(seed, fields=())
    decisions, venomous = tuned(observations, safe), np.arange(20) % 4 == 1
    tables = [combine(observations, decisions, Rule(name, venomous)).table for name in ("venom-cost", "accuracy")]
    careful, plain = (venom_scores(rows["label"].to_numpy(), rows["guess"].to_numpy(), venomous) for rows in tables)
    assert careful["track2"] < plain["track2"]
