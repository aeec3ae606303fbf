"""A genus loss, an ArcFace head and a nearest-prototype member, against the pipeline's linear head.

Each draw cuts the training photos to a long tail. All four fit on the cached features of `laptop`'s last member, choose
their settings and a logit adjustment by out-of-fold macro F1, and predict the test photos by the mean of their folds.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.runtime.job import FoldJob
from snakeclef.scoring.metrics import RESAMPLES, Tally
from snakeclef.vision.machine import Machine
from snakeclef.vision.training.feature_cache import FeatureCache
from snakeclef.vision.training.linear_probe import ITERATIONS, logistic_regression
from snakeclef.vision.training.losses import elal_shift

MOST, FEWEST, RARE, FOLDS = 30, 2, 5, 5
PENALTIES, GENUS_WEIGHTS = (0.002, 0.01, 0.05, 0.2, 1), (0.3, 1, 3)
SCALES, MARGINS = (4, 8, 16, 32, 64), (0.1, 0.3, 0.5)
PROTOTYPE_WEIGHTS = (1, 3, 10, 30, 100)
POWERS = (-1, -0.5, -0.25, 0, 0.25, 0.5, 1)
BASELINE = "the pipeline's head"

Logits = dict[tuple[str, str], np.ndarray]  # by method and settings


def minimise(loss: Callable[[], Tensor], *parameters: Tensor) -> None:
    optimiser = torch.optim.LBFGS(parameters, max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        (value := loss()).backward()
        return value

    optimiser.step(objective)


def genus_head(x: Tensor, y: Tensor, shift: Tensor, genera: Tensor, share: float, l2: float) -> tuple[Tensor, Tensor]:
    """The pipeline's loss, plus the cross-entropy of the probabilities summed by genus."""
    weight, bias = torch.zeros(len(shift), x.shape[1], requires_grad=True), torch.zeros(len(shift), requires_grad=True)
    other_genus = -1e4 * (genera[y, None] != genera)

    def loss() -> Tensor:
        log_p = F.log_softmax(x @ weight.T + bias + shift, 1)
        genus = -(log_p + other_genus).logsumexp(1).mean()
        return F.nll_loss(log_p, y) + share * genus + l2 / 2 * weight.square().sum() / len(y)

    minimise(loss, weight, bias)
    return weight.detach(), bias.detach()


def arcface_head(x: Tensor, y: Tensor, shift: Tensor, prototypes: Tensor, scale: float, margin: float) -> Tensor:
    """x: of unit length. It starts from the prototypes, and has ELAL's shift as the others do."""
    weight = prototypes.clone().requires_grad_()

    def loss() -> Tensor:
        cosines = x @ F.normalize(weight).T
        angles = cosines.gather(1, y[:, None]).clamp(-1 + 1e-6, 1 - 1e-6).acos()
        return F.cross_entropy(scale * cosines.scatter(1, y[:, None], (angles + margin).cos()) + shift, y)

    minimise(loss, weight)
    return F.normalize(weight.detach())


def fit_every_head(job: FoldJob, queries: Tensor, genera: Tensor) -> Logits:
    """Each [queries, classes]."""
    cache, sizes, logits = FeatureCache.of(job), torch.tensor(job.class_sizes), {}
    x, y = torch.from_numpy(cache.rows(job.train).stacked()), torch.tensor(job.labels(job.train))
    shift = elal_shift(sizes, job.config.criterion.beta, job.config.criterion.tau)
    x, standard = ((rows - x.mean(0)) / (x.std(0, correction=0) * x.shape[1] ** 0.5) for rows in (x, queries))
    prototypes = F.normalize(F.one_hot(y, len(sizes)).float().T @ F.normalize(x))
    cosines = F.normalize(standard) @ prototypes.T
    nearest = F.one_hot(cosines.argmax(1), len(sizes))

    for l2 in PENALTIES:
        head = logistic_regression(cache, l2, x.device)
        logits[BASELINE, f"l2={l2}"] = ours = queries @ head["weight"].T + head["bias"]
        if l2 == job.config.steps.head_penalty:
            logits["the same, at the default head_penalty", ""] = ours
        for share in GENUS_WEIGHTS:
            logits["genus loss", f"l2={l2} weight={share}"] = F.linear(
                standard, *genus_head(x, y, shift, genera, share, l2)
            )
        for share in PROTOTYPE_WEIGHTS:
            logits["prototypes, for every class", f"l2={l2} weight={share}"] = ours + share * cosines
            logits["prototypes, for rare classes", f"l2={l2} weight={share}"] = ours + share / 10 * nearest * (
                sizes <= RARE
            )
    for scale, margin in product(SCALES, MARGINS):
        weight = arcface_head(F.normalize(x), y, shift, prototypes, scale, margin)
        logits["ArcFace", f"scale={scale} margin={margin}"] = scale * F.normalize(standard) @ weight.T
    return {key: values.numpy() for key, values in logits.items()}


def long_tailed_cut(job: FoldJob, seed: int) -> pd.DataFrame:
    """The sizes fall by a constant factor, over the classes in a random order. The folds are stratified."""
    rng = np.random.default_rng(seed)
    sizes = pd.Series(np.geomspace(MOST, FEWEST, len(job.classes)).round(), rng.permutation(job.classes))
    photos = job.labelled.sample(frac=1, random_state=rng).drop_duplicates("original")
    cut = photos[photos.groupby("class_id").cumcount() < photos["class_id"].map(sizes)].sort_values(
        "class_id", kind="stable"
    )
    return cut.assign(fold=np.arange(len(cut)) % FOLDS)


def cross_validate(job: FoldJob, cut: pd.DataFrame, test: pd.DataFrame, genera: Tensor) -> tuple[Logits, Logits]:
    """Out of fold for the cut, and the mean over the folds for the test."""
    queries = torch.from_numpy(FeatureCache.of(job).rows(pd.concat([cut, test])).stacked())
    by_fold = [fit_every_head(replace(job, labelled=cut, fold=fold), queries, genera) for fold in range(FOLDS)]
    stacked = {key: np.stack([logits[key] for logits in by_fold]) for key in by_fold[0]}
    out_of_fold = {key: values[cut["fold"], np.arange(len(cut))] for key, values in stacked.items()}
    return out_of_fold, {key: values[:, len(cut) :].mean(0) for key, values in stacked.items()}


def tuned_predictions(out_of_fold: Logits, test: Logits, labels: np.ndarray, mix: np.ndarray) -> dict[str, np.ndarray]:
    """By method. mix: [classes], the test's class sizes, to which the validation photos are weighted."""
    sizes = np.bincount(labels)
    scores = pd.Series({
        (*key, power): Tally.of(labels, (logits + power * np.log(sizes)).argmax(1), (mix / sizes)[labels]).macro_f1()
        for (key, logits), power in product(out_of_fold.items(), POWERS)
    })  # fmt: skip
    chosen = scores.groupby(level=0, sort=False).idxmax().tolist()
    print(*chosen, sep="\n", flush=True)
    return {method: (test[method, settings] + power * np.log(sizes)).argmax(1) for method, settings, power in chosen}


def gains(draws: list[tuple[dict[str, np.ndarray], np.ndarray]], targets: np.ndarray) -> pd.Series:
    """draws: the predictions, and each test photo's weight. The interval resamples both the draws and the photos."""

    def macro_f1(counts: np.ndarray) -> np.ndarray:
        """[draws, methods], in points."""
        tallies = [[Tally.of(targets, one, counts * weights) for one in theirs.values()] for theirs, weights in draws]
        return 100 * np.array([[tally.macro_f1() for tally in row] for row in tallies])

    rng, rows = np.random.default_rng(0), len(targets)
    scores = macro_f1(np.ones(rows)).mean(0)
    counts = rng.multinomial(rows, np.full(rows, 1 / rows), RESAMPLES)
    resampled = np.array([rng.choice(macro_f1(count), len(draws)).mean(0) for count in counts])
    resampled += scores - resampled.mean(0)
    low, high = np.quantile(resampled - resampled[:, :1], [0.025, 0.975], axis=0)
    texts = ["{:+.1f} ({:+.1f} to {:+.1f})".format(*row) for row in zip(scores - scores[0], low, high, strict=True)]
    return pd.Series([f"{scores[0]:.1f}", *texts[1:]], list(draws[0][0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="that of a `laptop` run, whose features are reused")
    parser.add_argument("--answers", type=Path, help="ids and class ids, where the data has no test labels")
    parser.add_argument("--genus-word", type=int, default=0, help="its place in a name: -1 for Laysan_Albatross")
    parser.add_argument("--draws", type=int, default=5)
    options = parser.parse_args()
    pipeline = Pipeline(context := open_context(options.data, "laptop", options.out))
    pipeline.run(["folds"], quiet=True)
    job = pipeline.jobs[-1]
    test = job.test.assign(class_id=job.test["answer"])
    if options.answers:
        answers = pd.read_csv(options.answers, dtype=str)
        test = test.assign(class_id=test["observation_id"].map(dict(answers.to_numpy()))).dropna(subset="class_id")
    FeatureCache.of(job).fill(pd.concat([job.labelled, test]), Machine.of(context.recipe.hardware, context.stop))
    genera = pd.factorize(pipeline.dataset.names.str.split(r"[ ._]").str[options.genus_word])[0]
    targets, draws = job.labels(test), {"the test as it is": [], "the test weighted to the cut's tail": []}

    for seed in range(options.draws):
        labels = job.labels(cut := long_tailed_cut(job, seed))
        logits = cross_validate(job, cut, test, torch.tensor(genera))
        in_test = np.bincount(targets, minlength=len(job.classes))
        for theirs, mix in zip(draws.values(), (in_test, np.bincount(labels)), strict=True):
            theirs.append((tuned_predictions(*logits, labels, mix), mix[targets] / in_test[targets]))
    print(f"{job.member}: {len(cut)} + {len(test)} photos, {len(genera)} classes in {genera.max() + 1} genera")
    print(pd.DataFrame({mix: gains(theirs, targets) for mix, theirs in draws.items()}).to_string())


if __name__ == "__main__":
    main()
