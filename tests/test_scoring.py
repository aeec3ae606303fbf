"""Priors, the ensemble and the metric, against examples worked by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from snakeclef.scoring.ensemble import TEST, Source, combine
from snakeclef.scoring.metrics import class_scores
from snakeclef.scoring.priors import Prior, count_photos
from snakeclef.settings import Priors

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
)
RANGES = pd.DataFrame({"code": ["NA", "KM"], "class_id": ["20", "100"]})


def prior(fields, without_fold=None, **settings):
    return Prior.fit(count_photos(TRAIN, fields, RANGES), CLASSES, fields, Priors(**settings), without_fold)


def test_masks():
    photos = pd.DataFrame({"code": ["BR", "NA", "KM", "unknown", "FR"]})
    assert prior(["code"], kind="masks").factors(photos).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1], [1] * 3, [1] * 3]
    assert prior(["code"], kind="masks", iso_mapping=False).factors(photos[1:3]).tolist() == [[1, 0, 0], [1, 1, 1]]
    assert prior(["country"], kind="masks").factors(pd.DataFrame({"country": ["Bahia"]})).tolist() == [[0, 1, 0]]


def test_where_masks_veto_every_class_those_that_pass_the_most_remain():
    photos = pd.DataFrame({"code": ["BR", "BR"], "endemic": ["True", "False"], "country": ["Bahia", "Bahia"]})
    assert prior(["code", "endemic"], kind="masks").factors(photos).tolist() == [[1, 1, 1], [1, 1, 0]]
    assert prior(["code", "endemic", "country"], kind="masks").factors(photos).tolist() == [[0, 1, 0], [0, 1, 0]]


def test_smoothed_counts():
    photos = pd.DataFrame({"code": ["BR"]})
    assert_allclose(prior(["code"], smoothing=1).factors(photos), [[3 / 4, 2 / 2, 1 / 2]])
    assert_allclose(prior(["code"], smoothing=1, frequency_power=1).factors(photos), [[9 / 4, 4 / 2, 1 / 2]])


def test_a_class_whose_places_are_withheld_is_not_vetoed():
    # Without fold 0, class 20 has one photo, from nowhere. One of the three placed photos is from BR.
    factors = prior(["code"], without_fold=0, iso_mapping=False).factors(pd.DataFrame({"code": ["BR"]}))
    assert_allclose(factors, [[1.02 / 2.02, 1 / 3, 0.02 / 1.02]], rtol=1e-6)


def test_a_held_out_photo_is_not_counted_in_its_own_prior():
    assert prior(["code"], without_fold=0, kind="masks").factors(pd.DataFrame({"code": ["BR"]})).tolist() == [[1, 0, 0]]


def photos(*rows):
    return pd.DataFrame(rows, columns=["file_path", "observation_id", "code"]).assign(fold=TEST, label=-1)


def source(member, **probabilities):
    blocks = [np.log(np.array([row], np.float32)) + 7 for row in probabilities.values()]
    return Source(member, pd.Index(list(probabilities)), blocks)


def test_the_papers_ensemble_joined_by_photo():
    table = photos(("a", "1", "BR"), ("c", "2", "unknown"), ("b", "1", "BR"))
    sources = [
        source("large", a=[0.1, 0.2, 0.7], b=[0.5, 0.3, 0.2], c=[0.2, 0.2, 0.6]),
        source("huge", c=[0.6, 0.2, 0.2], b=[0.1, 0.8, 0.1], a=[0.4, 0.4, 0.2]),
    ]
    result = combine(table, sources, {"large": 1, "huge": 3}, {TEST: prior(["code"], kind="masks")})
    # a: (0.1 + 3 x 0.4) / 4 = 0.325, (0.2 + 3 x 0.4) / 4 = 0.35;  b: 0.2, 0.675;  their sums: 0.525, 1.025
    assert result.observations["observation_id"].tolist() == ["1", "2"]
    assert_allclose(result.probabilities, [[0.525 / 1.55, 1.025 / 1.55, 0], [0.5, 0.2, 0.3]], rtol=1e-5)


def test_a_members_folds_share_its_weight_and_missing_rows_are_left_out():
    sources = [
        source("folded", a=[0.8, 0.1, 0.1]),
        source("folded", a=[0.4, 0.5, 0.1]),
        source("single", a=[0.2, 0.1, 0.7], b=[0.3, 0.3, 0.4]),
    ]
    table = photos(("a", "1", "FR"), ("b", "2", "FR"), ("a", "3", "FR"))
    result = combine(table, sources, {"folded": 1, "single": 1}, {TEST: prior(["code"])})
    assert_allclose(result.probabilities, [[0.4, 0.2, 0.4], [0.3, 0.3, 0.4], [0.4, 0.2, 0.4]], rtol=1e-5)
    assert result.observations["members"].tolist() == [2, 1, 2]


def test_smoothed_priors_give_a_posterior_for_each_photo():
    result = combine(
        photos(("a", "1", "BR")), [source("m", a=[0.4, 0.3, 0.3])], {"m": 1}, {TEST: prior(["code"], smoothing=1)}
    )
    assert_allclose(result.probabilities, [np.array([0.3, 0.3, 0.15]) / 0.75], rtol=1e-5)


def test_an_allowed_class_wins_however_sure_the_model_is_and_no_photo_means_the_prior_alone():
    sure = Source("m", pd.Index(["a"]), [np.array([[500, 0, -500]], np.float32)])
    table = photos(("a", "1", "AU"), ("lost", "2", "BR"))
    result = combine(table, [sure], {"m": 1}, {TEST: prior(["code"], kind="masks")})
    assert_allclose(result.probabilities, [[0, 0, 1], [3 / 5, 2 / 5, 0]], rtol=1e-5)


def test_macro_f1_is_over_true_and_predicted_classes():
    scores = class_scores(np.array(list("aaab")), np.array(list("aacb")))
    assert scores == pytest.approx({"macro_f1": (0.8 + 1 + 0) / 3, "accuracy": 0.75})
