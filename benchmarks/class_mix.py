"""The macro-F1 rule against the argmax, on synthetic tests whose class mix differs from the training set's.

Each cell is the rule's gain in points of macro F1: the mean over seeds and tests, with its standard error over seeds.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.config.recipe import PriorsConfig
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.metrics import class_scores
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Prior, count_observations
from snakeclef.scoring.tuning import draw_sample, tune

WIDTH, PLACES, TRAINING_ROWS, TEST_ROWS = 16, 12, 4000, 1000
NO_RANGES = pd.DataFrame({"code": [], "class_id": []})


@dataclass(frozen=True)
class Setup:
    noise: float  # of a photo's features
    validation_rows: int
    fields: tuple[str, ...] = ()
    scale: float = 1  # of the logits; at 1 they are about the log-likelihoods
    external: bool = False  # the pipeline does not know the loss, so its untuned frequency power is wrong
    beta: float = 0  # above 0, rare classes get too much, as from ELAL with this β; no frequency power removes that


SETUPS = {
    "strong": Setup(0.7, TRAINING_ROWS),
    "weak": Setup(1.4, TRAINING_ROWS),
    "weak, prior": Setup(1.4, TRAINING_ROWS, fields=("place",)),
    "weak, biased": Setup(1.4, TRAINING_ROWS, beta=0.95),
    "untuned strong": Setup(0.7, 0, fields=("place",)),
    "untuned weak": Setup(1.4, 0),
    "overconfident": Setup(1.0, 0, scale=2),
    "underconfident": Setup(1.0, 0, scale=0.6),
    "external": Setup(1.0, 0, external=True),
    "external, 250 rows": Setup(1.0, 250, external=True),
}


class World:
    """Classes in genera of four that look alike. Each lives in a few places, and rare ones are learnt worse."""

    def __init__(self, shares: np.ndarray, setup: Setup, seed: int) -> None:
        self.shares, self.setup, self.rng = shares, setup, np.random.default_rng(seed)
        classes = len(shares)
        genera = self.rng.normal(size=(classes, WIDTH))[self.rng.permutation(classes) // 4]
        self.looks = 0.8 * genera + 0.6 * self.rng.normal(size=(classes, WIDTH))
        error = self.rng.normal(size=self.looks.shape) / np.sqrt(1 + TRAINING_ROWS * shares)[:, None]
        self.learnt, self.home = self.looks + 0.5 * error, self.rng.integers(0, PLACES, classes)
        labels = np.r_[np.arange(classes), self.rng.choice(classes, TRAINING_ROWS, p=shares)]
        train, source = self._photos(labels, self.rng.integers(0, 5, len(labels)))
        counts, names = count_observations(train, setup.fields, NO_RANGES), pd.RangeIndex(classes)
        self.priors = {fold: Prior.fit(counts, names, setup.fields, PriorsConfig(), fold) for fold in range(TEST, 5)}
        member = ExternalMember(scores="") if setup.external else MemberConfig(backbone="synthetic")
        validation = Observations(train.tail(setup.validation_rows), [source], self.priors)
        defaults = PostProcessing.untuned({"m": member}, setup.fields, PriorsConfig())
        self.by_part = tune(draw_sample(validation), defaults) if setup.validation_rows else [defaults] * (PARTS + 1)

    def _photos(self, labels: np.ndarray, fold: np.ndarray | int) -> tuple[pd.DataFrame, Source]:
        ids = np.arange(len(labels)).astype(str)
        place = ((self.home[labels] + self.rng.integers(0, 4, len(labels))) % PLACES).astype(str)
        photos = pd.DataFrame({"file_path": ids, "observation_id": ids, "label": labels, "place": place, "fold": fold})
        seen = self.looks[labels] + self.setup.noise * self.rng.normal(size=(len(labels), WIDTH))
        logits = self.setup.scale * (seen @ self.learnt.T - (self.learnt**2).sum(1) / 2) / self.setup.noise**2
        if self.setup.beta:
            sizes = 1 + TRAINING_ROWS * self.shares
            logits -= np.log1p(-(self.setup.beta**sizes))
        return photos.assign(class_id=labels), Source.in_memory("m", photos["file_path"], logits.astype(np.float32))

    def gain(self, labels: np.ndarray, one_place: bool = False) -> float:
        photos, source = self._photos(labels, TEST)
        if one_place:
            photos = photos[photos["place"] == photos["place"][0]].reset_index(drop=True)
        result = combine(Observations(photos, [source], {TEST: self.priors[TEST]}), self.by_part, Rule())
        predictions = result.table["prediction"].to_numpy(), result.probabilities.argmax(1)
        ours, argmax = (class_scores(photos["label"].to_numpy(), theirs)["macro_f1"] for theirs in predictions)
        return 100 * (ours - argmax)


def tests(shares: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Each kind's name and labels. shares: [classes], the commonest first. Small tests come several times."""
    classes, rank = len(shares), np.arange(len(shares))

    def draw(mix: np.ndarray, rows: int = TEST_ROWS) -> np.ndarray:
        return rng.choice(classes, rows, p=mix / mix.sum())

    def some(count: int) -> np.ndarray:
        return np.asarray(rng.permutation(classes) < count)

    yield "as in training", draw(shares)
    yield "balanced", draw(np.ones(classes))
    yield "reversed", draw(shares[::-1])
    if classes >= 10:
        yield "every class", np.r_[rank, draw(shares, TEST_ROWS // 2)]
        yield "commonest 30%", draw(shares * (rank < 0.3 * classes))
        yield "commonest 70%", draw(shares * (rank < 0.7 * classes))
        yield "random 30%", draw(shares * some(round(0.3 * classes)))
        yield "rarest 30%", draw(shares * (rank >= 0.7 * classes))
    for _ in range(4):
        yield "one species, 40 rows", draw(some(1), 40)
        yield "two species, 45 and 15", rng.permutation(classes)[:2].repeat([45, 15])
        yield "the commonest two, 45 and 15", rank[:2].repeat([45, 15])
        yield "as in training, 200 rows", draw(shares, 200)
    for _ in range(8):
        yield "as in training, 1 to 10 rows", draw(shares, int(rng.integers(1, 11)))
        yield "as in training, 11 to 60 rows", draw(shares, int(rng.integers(11, 61)))
        yield "balanced, 1 to 60 rows", draw(np.ones(classes), int(rng.integers(1, 61)))


def problems() -> dict[str, tuple[np.ndarray, float]]:
    """The training shares, and a factor on the noise, since few classes are easier to tell apart."""
    tail = 1 / (np.arange(100) + 3) ** 1.2
    return {
        "100 classes": (tail / tail.sum(), 1),
        "3 classes": (np.array([0.8, 0.15, 0.05]), 1.5),
        "2 classes": (np.array([0.9, 0.1]), 1.5),
    }


def gains(shares: np.ndarray, hardness: float, seeds: range) -> pd.DataFrame:
    rows = []
    for name, setup in SETUPS.items():
        for seed in seeds:
            world = World(shares, replace(setup, noise=hardness * setup.noise), seed)
            rows += [(kind, name, seed, world.gain(labels)) for kind, labels in tests(shares, world.rng)]
            labels = world.rng.choice(len(shares), 4 * TEST_ROWS, p=shares)
            rows.append(("one place", name, seed, world.gain(labels, one_place=True)))
    return pd.DataFrame(rows, columns=["test", "model", "seed", "gain"])


def summary(results: pd.DataFrame) -> pd.DataFrame:
    by_seed = results.groupby(["test", "model", "seed"], sort=False)["gain"].mean()
    cells = by_seed.groupby(["test", "model"], sort=False).agg(lambda gain: f"{gain.mean():+.1f} ±{gain.sem():.1f}")
    return cells.unstack(sort=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100, help="the rule was chosen on seeds below 100")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name, (shares, hardness) in problems().items():
        results = gains(shares, hardness, range(options.first_seed, options.first_seed + options.seeds))
        print(f"\nSynthetic, {name}\n{summary(results).to_string()}")


if __name__ == "__main__":
    main()
