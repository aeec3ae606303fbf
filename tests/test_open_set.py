"""An export is sure only of photos like its training photos."""

import json
import re
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

import snakeclef
from helpers import member_settings, photos
from snakeclef.cli import main
from snakeclef.scoring.open_set import Gallery, choose_thresholds
from snakeclef.tables.synthetic import draw_snake
from snakeclef.views.cutting import shows_nothing


def clusters(seed, classes, each, spread=1.0):
    """Synthetic features: one seed gives the same class centres every time, and new photos."""
    centres = 3 + np.random.default_rng(seed).normal(size=(60, 32))[classes]
    labels = np.repeat(np.arange(len(centres)), each)
    noise = np.random.default_rng([seed, each]).normal(size=(len(labels), 32))
    return (centres[labels] + spread * noise).astype(np.float32), labels


def shares_familiar(seed, classes, each, spread, fine_tuned=False):
    features, labels = clusters(seed, slice(classes), each, spread)
    thresholds = choose_thresholds(features, labels, np.arange(len(labels)) % 5, fine_tuned)
    gallery = Gallery.fit(features, labels)
    asked = [clusters(seed, theirs, 40, spread)[0] for theirs in (slice(classes), slice(30, 60))]
    asked.append(np.random.default_rng(seed).normal(size=(200, 32)).astype(np.float32))
    return [thresholds.judge(gallery.measures(rows))[0].mean() for rows in asked]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("spread", "least_known"), [(0.5, 0.6), (1, 0.6), (2, 0.2)])
def test_few_unseen_classes_pass_however_hard_the_data(seed, spread, least_known):
    known, unseen, remote = shares_familiar(seed, 30, 30, spread)
    assert known > least_known
    assert unseen < 0.13
    assert remote == 0


@pytest.mark.parametrize(("classes", "each", "fine_tuned"), [(2, 100, False), (4, 100, False), (30, 30, True)])
def test_few_classes_or_fine_tuned_features_are_judged_strictly(classes, each, fine_tuned):
    known, unseen, remote = np.mean([shares_familiar(seed, classes, each, 0.7, fine_tuned) for seed in range(4)], 0)
    assert 0.3 < known < 0.6
    assert unseen < 0.03
    assert remote == 0


def test_too_few_photos_give_no_threshold():
    features, labels = clusters(0, slice(3), 3)
    assert choose_thresholds(features, labels, np.arange(9) % 5, False) is None
    features, labels = clusters(0, slice(20), 20)
    assert choose_thresholds(features, labels, np.full(400, -1), False) is None


def test_the_neighbour_measures_are_scipys():
    (features, labels), (asked, theirs) = clusters(0, slice(6), 9, 0.3), clusters(0, slice(6), 2, 0.3)
    order = np.random.default_rng(0).permutation(len(labels))
    measures = Gallery.fit(features[order], labels[order]).measures(asked)
    cosines, is_own = 1 - cdist(asked, features, "cosine"), theirs[:, None] == labels
    lead = cosines.max(1, where=is_own, initial=-1) - cosines.max(1, where=~is_own, initial=-1)
    np.testing.assert_allclose(measures[:, 2:], np.c_[lead, cosines.max(1)], atol=1e-5)


def test_an_unseen_species_a_blank_and_noise_are_not_sure_and_raise_the_alarm(own):
    for label in (0, 2, 4):
        photos(own.data / f"kind{label}", [f"{label}-{number}.jpg" for number in range(60)], label)
    (own.data / "venomous_status_list.csv").write_text("class_id,MIVS\nkind0,0\nkind2,0\nkind4,1\n")
    flags = member_settings(backbone="test_resnet", epochs=12, base_lr=0.04, crop_area=0.8)
    own.run("run", *flags)
    own.run("export", str(model := own.folder / "model"), *flags)
    asked, rng = own.folder / "asked", np.random.default_rng(0)
    photos(asked / "known", [f"new{number}.jpg" for number in range(40)], 0)
    photos(asked / "unseen", [f"new{number}.jpg" for number in range(40)], 22)
    for name, pixels in {
        "white": 255,
        "black": 0,
        "green": (0, 200, 0),
        "noise": rng.random((64, 64, 3)) * 255,
    }.items():
        (asked / "blank").mkdir(exist_ok=True)
        Image.fromarray(np.full((64, 64, 3), pixels).astype(np.uint8)).save(asked / f"blank/{name}.png")

    for number, colour in enumerate(product((0, 85, 170, 255), repeat=3)):
        Image.new("RGB", (64, 64), colour).save(asked / f"blank/{number}.png")

    named = snakeclef.load(model).identify(asked).set_index("observation_id")
    by_kind = named.groupby(named.index.str.split("/").str[0])
    assert by_kind["sure"].mean()["known"] > 0.25
    assert by_kind["sure"].mean()["unseen"] <= 0.1
    assert not by_kind["sure"].any()["blank"]
    assert (named["medically_important"] >= named["unknown_probability"]).all()
    assert (named.loc[~named["familiar"], "medically_important"] >= 0.5).all()

    def printed(photo, *flags):
        assert main(["identify", str(model), str(asked / photo), *flags]) == 0
        return own.capsys.readouterr().out

    assert "may be none of the 3 species" in printed("blank/white.png")
    assert "medically important or unknown species: over 99%" in printed("blank/white.png")
    assert json.loads(printed("blank/white.png", "--json"))["familiar"] is False
    assert named["medically_important"].min() < 0.5
    (line,) = re.findall(".*medically.*", printed(named["medically_important"].idxmin()))
    assert line == "A medically important species is not ruled out."

    # A photo's result is its own, whatever else the folder holds.
    alone = pd.DataFrame([snakeclef.load(model).identify(asked / photo).iloc[0] for photo in named.index[68:108:4]])
    assert alone["class_id"].tolist() == named["class_id"].iloc[68:108:4].tolist()


def test_flat_colours_and_noise_show_nothing_and_a_drawing_does():
    rng = np.random.default_rng(0)
    for side in (32, 224):
        assert shows_nothing(np.full((side, side, 3), (0, 170, 170), np.uint8))
        assert shows_nothing(rng.integers(0, 256, (side, side, 3), np.uint8))
        assert not any(shows_nothing(np.asarray(draw_snake(label, side, rng))) for label in range(24))
