"""Tune the post-processing by maximum likelihood on validation observations, and cross-validate it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.config.recipe import Recipe
from snakeclef.scoring import formula
from snakeclef.scoring.decisions import PostProcessing
from snakeclef.scoring.ensemble import pool
from snakeclef.scoring.observations import OWNER, PARTS, TEST, Observations, Source

SAMPLE_CELLS = 2**25  # of each member's logits. A dozen numbers are tuned, so more rows would change little.
MOST_OBSERVATIONS = 15_000
CANDIDATES = 40
OWNERS_ROWS, OWNERS_SHARE = 100, 0.02  # One observer gives the tuning at most the larger of these.
POOLING_EVIDENCE = 3  # the log-likelihood by which pooling probabilities must win
CALIBRATING_ROWS = 200  # With fewer, the frequency power stays near its default, and as uncertain.


def draw_sample(observations: Observations) -> Observations | None:
    """Validation observations that the most members saw whole, with their logits in memory."""
    table, of_photo = observations.table, observations.of_photo
    whole = pd.DataFrame({name: np.bincount(of_photo, count == 0) == 0 for name, count in observations.models.items()})
    patterns = whole[(table["fold"] != TEST) & whole.any(axis=1)].value_counts()
    if patterns.empty:
        return None
    pattern = np.array(max(patterns.index, key=sum))
    chosen = np.flatnonzero((table["fold"] != TEST) & (whole == pattern).all(axis=1))
    chosen = np.random.default_rng(0).permutation(chosen)[:MOST_OBSERVATIONS]
    chosen = chosen[np.bincount(of_photo)[chosen].cumsum() <= SAMPLE_CELLS / observations.classes]
    rows = np.flatnonzero(np.isin(of_photo, chosen))
    sample = replace(observations, photos=observations.photos.iloc[rows[np.argsort(of_photo[rows], kind="stable")]])
    sources = []
    for member in whole.columns[pattern]:
        logits = np.empty((len(rows), observations.classes), np.float32)
        for places, batch in sample.logits(member):
            logits[places] = formula.subtract_max(batch)
        sources.append(Source.in_memory(member, sample.photos["file_path"], logits))
    return replace(sample, sources=sources) if len(rows) else None


def fit_post_processing(
    sample: Observations | None,
    recipe: Recipe,
    members: Mapping[str, MemberConfig | ExternalMember],
    fields: Sequence[str],
    class_sizes: Mapping[str, np.ndarray],
) -> list[PostProcessing]:
    """For each part of the validation observations, and last for the test."""

    def untuned(names: Iterable[str]) -> PostProcessing:
        return PostProcessing.untuned({name: members[name] for name in names}, fields, recipe.priors, class_sizes)

    defaults = replace(untuned(members), macro_f1_rule=True) if recipe.names_objective else untuned(members)
    if sample is None or not recipe.tunes:
        return [defaults] * (PARTS + 1)
    *parts, test = tune(sample, defaults)
    # A fixed power is put in after tuning, so that the other values do not bend to undo it.
    if recipe.priors.frequency_power is not None:
        return [tuned.at_power(recipe.priors.frequency_power) for tuned in (*parts, test)]
    # The tuned power suits the losses of the members that had validation rows. Any other member brings its own.
    assumed = untuned(sample.models).at_training_mix().frequency_power
    others = [name for name in members if name not in sample.models]
    change = sum(test.weights[name] * (untuned([name]).frequency_power - assumed) for name in others)
    return [*parts, replace(test, frequency_power=test.frequency_power + change)]


def tune(sample: Observations, defaults: PostProcessing) -> list[PostProcessing]:
    """Each part's settings are tuned on the other parts. The last, for the test, are tuned on all."""
    start, parts = defaults.at_training_mix(), sample.table["part"].to_numpy()
    rows = _Shortlists.of(sample, start)
    if OWNER not in sample.table:
        return [_tune_on(rows.where((parts != part) & rows.is_target.any(1)), start) for part in range(PARTS + 1)]
    # A museum with half of the rows would otherwise have the settings fitted to its own collection.
    shuffled, tuned = sample.table.sample(frac=1, random_state=0), []
    is_kept = shuffled.groupby(OWNER).cumcount().sort_index().to_numpy() < max(OWNERS_ROWS, OWNERS_SHARE * len(parts))
    for kept in (is_kept & (parts != part) for part in range(PARTS + 1)):
        mix_power = _fit_mix_power(sample.priors[TEST].log_sizes, sample.table["label"].to_numpy()[kept])
        tuned.append(replace(_tune_on(rows.where(kept & rows.is_target.any(1)), start), mix_power=mix_power))
    return tuned


def _fit_mix_power(log_sizes: np.ndarray, labels: np.ndarray) -> float:
    """The power of class size that these labels follow. Probabilities that are tuned on them assume that mix."""

    def objective(power: np.ndarray) -> tuple[float, np.ndarray]:
        shares = formula.softmax(power * log_sizes[None])[0]
        return -np.log(shares[labels]).sum(), np.array([len(labels) * shares @ log_sizes - log_sizes[labels].sum()])

    return float(_minimise(objective, [_Parameter(1, 0.3, (0, 2))], max(1, len(labels)))[0][0])


@dataclass(frozen=True)
class _Shortlists:
    """Each observation's likeliest classes. Where the target is among them, their odds are enough to tune on."""

    is_target: np.ndarray  # [observations, candidates]
    photos: np.ndarray  # [observations]: how many
    logits: dict[str, np.ndarray]  # by member: [photos, candidates], in the observations' order
    log_priors: np.ndarray  # [fields + 1, observations, candidates]

    @classmethod
    def of(cls, sample: Observations, defaults: PostProcessing) -> Self:
        plain_mean = replace(defaults, weights=dict.fromkeys(sample.models, 1), pooling="logits")
        pooled, photos, *_ = pool(sample, [plain_mean] * PARTS)
        count = min(CANDIDATES, sample.classes)
        classes = np.empty((len(photos), count), int)
        listed = np.empty((len(sample.fields) + 1, len(photos), count), np.float32)
        for rows, _, log_priors in sample.batches(sample.table.index):
            with_priors = sum(formula.prior_scores(log_priors, defaults), pooled[rows])
            either = np.maximum(formula.subtract_max(pooled[rows]), formula.subtract_max(with_priors))
            classes[rows] = np.argpartition(either, -count, axis=1)[:, -count:]
            listed[:, rows] = [np.take_along_axis(np.atleast_2d(term), classes[rows], 1) for term in log_priors]
        by_member = {member: np.empty((len(sample.photos), count), np.float32) for member in sample.models}
        for member, kept in by_member.items():
            for rows, logits in sample.logits(member):
                kept[rows] = formula.subtract_max(np.take_along_axis(logits, classes[sample.of_photo[rows]], 1))
        return cls(classes == sample.table[["label"]].to_numpy(), photos.astype(int), by_member, listed)

    def where(self, kept: np.ndarray) -> Self:
        logits = {member: theirs[kept.repeat(self.photos)] for member, theirs in self.logits.items()}
        return type(self)(self.is_target[kept], self.photos[kept], logits, self.log_priors[:, kept])

    def mean_over_photos(self, settings: PostProcessing) -> np.ndarray:
        """[members, observations, candidates]."""
        from scipy.sparse import csr_array

        shares = np.repeat(1 / self.photos, self.photos).astype(np.float32)
        mean = csr_array((shares, np.arange(len(shares)), np.r_[0, self.photos.cumsum()]))
        return np.stack([mean @ formula.temperature_scale(self.logits[name], name, settings) for name in self.logits])


class _Parameter(NamedTuple):
    """A normal prior holds it near its default while rows are few."""

    default: float
    deviation: float
    bounds: tuple[float, float]


def _tune_on(rows: _Shortlists, defaults: PostProcessing) -> PostProcessing:
    if not len(rows.photos):
        return defaults
    first = rows.photos.cumsum() - rows.photos  # An observation's other photos would repeat its first.
    temperatures = {member: _fit_temperature(logits[first], rows.is_target) for member, logits in rows.logits.items()}
    start = replace(defaults, temperatures=defaults.temperatures | temperatures)
    by_logits, loss = _fit_formula(rows, start)
    by_probabilities, other_loss = _fit_formula(rows, replace(start, pooling="probabilities"))
    best = by_probabilities if other_loss < loss - POOLING_EVIDENCE else by_logits
    return replace(best, mix_uncertainty=0) if len(rows.photos) >= CALIBRATING_ROWS else best


def _fit_temperature(logits: np.ndarray, is_target: np.ndarray) -> float:
    """Temperature scaling. scikit-learn's has no prior for few rows, and takes 1.8 s on 12,500 x 1,572 logits, where
    this takes 0.01 s on their shortlists."""

    def objective(log_temperature: np.ndarray) -> tuple[float, np.ndarray]:
        scores = logits * np.exp(-log_temperature, dtype=np.float32)
        loss, by_score = _cross_entropy(scores, is_target)
        return loss, np.array([-np.vdot(by_score, scores)])

    (log_temperature,), _ = _minimise(objective, [_Parameter(0, 0.5, (-4, 4))], len(logits))
    return float(np.exp(log_temperature))


def _fit_formula(rows: _Shortlists, start: PostProcessing) -> tuple[PostProcessing, float]:
    """Everything but the temperatures and the pooling, and the loss."""
    members, means = list(rows.logits), rows.mean_over_photos(start)
    parameters = [
        _Parameter(np.log(start.inverse_temperature), 0.3, (-3, 3)),
        _Parameter(start.correlation, 0.25, (0, 1)),
        *(_Parameter(strength, 0.3, (0, 3)) for strength in start.strengths.values()),
        _Parameter(start.frequency_power, 0.3, (-1, max(2, start.frequency_power + 1))),
        *(_Parameter(np.log(start.weights[member]), 0.5, (-30, 30)) for member in members),
    ]

    def settings(vector: np.ndarray) -> PostProcessing:
        log_scale, correlation, *strengths, power = vector[: -len(members)].tolist()
        # A member with no prediction for these rows keeps its share.
        shares = sum(start.weights[member] for member in members) * formula.softmax(vector[None, -len(members) :])[0]
        return replace(
            start,
            inverse_temperature=float(np.exp(log_scale)),
            correlation=correlation,
            strengths=dict(zip(start.strengths, strengths, strict=True)),
            frequency_power=power,
            weights=start.weights | dict(zip(members, shares.tolist(), strict=True)),
        )

    best, loss = _minimise(lambda vector: _loss(rows, means, settings(vector)), parameters, len(rows.photos))
    return settings(best), loss


def _loss(rows: _Shortlists, means: np.ndarray, settings: PostProcessing) -> tuple[float, np.ndarray]:
    """The cross-entropy, and its gradient by `_fit_formula`'s parameters. `means` are from `mean_over_photos`."""
    weights = np.array([settings.weights[member] for member in rows.logits], np.float32)
    weights /= weights.sum()
    pooled = np.tensordot(weights, means, 1)
    from_photos = formula.photo_scores(pooled, rows.photos, settings)
    loss, by_score = _cross_entropy(sum(formula.prior_scores(rows.log_priors, settings), from_photos), rows.is_target)

    by_log_scale, other_photos = np.einsum("oc,oc->o", by_score, from_photos), rows.photos - 1
    by_correlation = -by_log_scale @ (other_photos / (1 + settings.correlation * other_photos))
    by_log = by_score * settings.inverse_temperature * formula.effective_sample_size(rows.photos, settings.correlation)
    by_weight = np.tensordot(means, by_log / pooled if settings.pooling == "probabilities" else by_log)
    by_log_weight = weights * (by_weight - weights @ by_weight)
    return loss, np.r_[by_log_scale.sum(), by_correlation, np.tensordot(rows.log_priors, by_score), by_log_weight]


def _cross_entropy(scores: np.ndarray, is_target: np.ndarray) -> tuple[float, np.ndarray]:
    """[rows, candidates] each -> the sum over rows, and its gradient by the scores."""
    shifted = scores - scores.max(1, keepdims=True)
    odds = np.exp(shifted.clip(-formula.LOGIT_RANGE, 0))
    mass = odds.sum(1, keepdims=True)
    return float(np.log(mass).sum(dtype=float) - shifted[is_target].sum(dtype=float)), odds / mass - is_target


def _minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], parameters: list[_Parameter], rows: int
) -> tuple[np.ndarray, float]:
    from scipy.optimize import minimize

    defaults, deviations, bounds = zip(*parameters, strict=True)

    def penalised(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(vector)
        distance = (vector - defaults) / deviations
        return (loss + distance @ distance / 2) / rows, (gradient + distance / deviations) / rows

    result = minimize(penalised, defaults, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-5})
    return result.x, result.fun * rows
