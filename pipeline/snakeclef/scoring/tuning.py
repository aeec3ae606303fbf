"""Fit the decisions on held-out observations, with a pull towards the safe ones that fades as rows grow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.config.recipe import Recipe
from snakeclef.scoring.decisions import PostProcessing, effective_photos
from snakeclef.scoring.ensemble import below_top, softmax
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source

SAMPLE_CELLS = 2**25  # of each member's logits. A dozen numbers are fitted, so more rows would change little.
MOST_OBSERVATIONS = 15_000
CANDIDATES = 40
# How far from its safe value each setting is expected to lie. Temperature, sharpness and weight are logarithms.
SPREADS = {"temperature": 0.5, "sharpness": 0.3, "correlation": 0.25, "power": 0.3, "weight": 0.5, "strength": 0.3}
POOLING_EVIDENCE = 3  # the log-likelihood by which pooling probabilities must win
CALIBRATING_ROWS = 200  # with fewer, the power stays near its safe value, and as much in doubt


def draw_sample(observations: Observations) -> Observations | None:
    """Held-out observations that the most members saw whole, with their logits in memory."""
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
    first = ~sample.photos["file_path"].duplicated().to_numpy()
    sources = []
    for member in whole.columns[pattern]:
        logits = np.empty((len(rows), observations.classes), np.float32)
        for places, block in sample.logits(member):
            logits[places] = below_top(block)
        sources.append(
            Source.in_memory(member, sample.photos["file_path"][first], logits if first.all() else logits[first])
        )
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

    start = replace(untuned(members), balance=1) if recipe.names_objective else untuned(members)
    if not recipe.tunes:
        return [start] * (PARTS + 1)
    *parts, test = tune(sample, start, fit_powers=recipe.priors.frequency_power is None)
    if sample is None or recipe.priors.frequency_power is not None:
        return [*parts, test]
    # The fitted power suits the losses of the members that had validation rows. Any other member brings its own.
    assumed = untuned(sample.models).at_training_mix().frequency_power
    others = [name for name in members if name not in sample.models]
    change = sum(test.weights[name] * (untuned([name]).frequency_power - assumed) for name in others)
    return [*parts, replace(test, frequency_power=test.frequency_power + change)]


def tune(sample: Observations | None, safe: PostProcessing, fit_powers: bool = True) -> list[PostProcessing]:
    """For each part, what the other parts chose. The last, for the test, is chosen by all."""
    if sample is None:
        return [safe] * (PARTS + 1)
    # A fixed power is put in afterwards, so that the other values do not bend to undo it.
    start = safe.at_training_mix()
    rows = _Shortlists.of(sample, start)
    parts = sample.table["part"].to_numpy()
    fitted = [_fit(rows.where(parts != part), start) for part in range(PARTS + 1)]
    return fitted if fit_powers else [chosen.at_power(safe.frequency_power) for chosen in fitted]


@dataclass(frozen=True)
class _Shortlists:
    """Each observation's likeliest classes. Where the truth is among them, the odds within them identify the model."""

    classes: np.ndarray  # [observations, candidates]
    truth: np.ndarray  # [observations]
    photos: np.ndarray  # [observations]: how many
    logits: dict[str, np.ndarray]  # by member: [photos, candidates], in the observations' order
    evidence: np.ndarray  # [1 + fields, observations, candidates]: log class size, then each prior

    @classmethod
    def of(cls, sample: Observations, safe: PostProcessing) -> Self:
        count, photos = min(CANDIDATES, sample.classes), np.bincount(sample.of_photo)
        total = np.zeros((len(sample.photos), sample.classes), np.float32)
        for member in sample.models:
            for rows, logits in sample.logits(member):
                total[rows] += logits
        total = _mean_by_observation(total, photos) / np.float32(len(sample.models))
        classes, evidence = [], []
        for part in sample.slices():
            terms = [sample.log_sizes(part), *(sample.log_prior(field, part) for field in sample.fields)]
            informed = total[part] + safe.frequency_power * terms[0] + sum(terms[1:])
            either = np.maximum(below_top(total[part]), below_top(informed))
            classes.append(np.argpartition(either, -count, axis=1)[:, -count:].copy())
            evidence.append([np.take_along_axis(term, classes[-1], 1) for term in terms])
        listed = np.concatenate(classes)
        by_member = {member: np.empty((len(sample.photos), count), np.float32) for member in sample.models}
        for member, kept in by_member.items():
            for rows, logits in sample.logits(member):
                kept[rows] = below_top(np.take_along_axis(logits, listed[sample.of_photo[rows]], 1))
        return cls(listed, sample.table["label"].to_numpy(), photos, by_member, np.concatenate(evidence, 1))

    def where(self, kept: np.ndarray) -> Self:
        logits = {member: theirs[kept.repeat(self.photos)] for member, theirs in self.logits.items()}
        return type(self)(self.classes[kept], self.truth[kept], self.photos[kept], logits, self.evidence[:, kept])

    @property
    def hits(self) -> np.ndarray:
        return np.asarray(self.classes == self.truth[:, None])

    def pooled(self, chosen: PostProcessing) -> np.ndarray:
        """[members, observations, candidates]."""
        cooled = [logits / np.float32(chosen.temperatures[member]) for member, logits in self.logits.items()]
        softened = map(softmax, cooled) if chosen.pooling == "probabilities" else cooled
        return np.stack([_mean_by_observation(theirs, self.photos) for theirs in softened])


def _mean_by_observation(values: np.ndarray, photos: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array

    shares = np.repeat(1 / photos, photos).astype(np.float32)
    return np.asarray(csr_array((shares, np.arange(len(shares)), np.r_[0, photos.cumsum()])) @ values)


def _fit(rows: _Shortlists, safe: PostProcessing) -> PostProcessing:
    listed = rows.where(rows.hits.sum(1) > 0)
    if not len(listed.truth):
        return safe
    # One photo of each observation, since the others repeat it.
    first = listed.photos.cumsum() - listed.photos
    temperatures = {member: _temperature(logits[first], listed.hits) for member, logits in listed.logits.items()}
    start = replace(safe, temperatures=safe.temperatures | temperatures)
    by_logits, loss = _Model(listed, start).fit()
    by_probabilities, other_loss = _Model(listed, replace(start, pooling="probabilities")).fit()
    best = by_probabilities if other_loss < loss - POOLING_EVIDENCE else by_logits
    return replace(best, mix_doubt=0) if len(listed.truth) >= CALIBRATING_ROWS else best


def _temperature(logits: np.ndarray, hits: np.ndarray) -> float:
    def objective(log_temperature: np.ndarray) -> tuple[float, np.ndarray]:
        scores = logits * np.exp(-log_temperature, dtype=np.float32)
        loss, slope = _cross_entropy(scores, hits)
        return loss, np.array([-np.vdot(slope, scores)])

    return float(np.exp(_minimise(objective, [0], [SPREADS["temperature"]], [(-4, 4)], len(logits))[0][0]))


class _Model:
    """The formula of `Decisions` on shortlists, as a function of one vector, with its gradient."""

    def __init__(self, rows: _Shortlists, start: PostProcessing) -> None:
        self.rows, self.start, self.pooled, self.hits = rows, start, rows.pooled(start), rows.hits
        self.members, self.terms = list(rows.logits), len(rows.evidence)
        weights = np.log([start.weights[member] for member in self.members])
        self.vector = np.r_[
            np.log(start.sharpness), start.correlation, start.frequency_power, list(start.strengths.values()), weights
        ]

    def fit(self) -> tuple[PostProcessing, float]:
        start, fields = self.start, self.terms - 1
        kinds = ["sharpness", "correlation", "power", *["strength"] * fields, *["weight"] * len(self.members)]
        power = -1.0, max(2, start.frequency_power + 1)
        bounds = {"sharpness": (-3, 3), "correlation": (0, 1), "power": power, "strength": (0, 3), "weight": (-30, 30)}
        spreads, limits = [SPREADS[kind] for kind in kinds], [bounds[kind] for kind in kinds]
        best, loss = _minimise(self.objective, self.vector.tolist(), spreads, limits, len(self.hits))
        sharpness, correlation, frequency_power, *strengths = best[: 2 + self.terms].tolist()
        # A member that held none of these rows out keeps its share.
        shares = sum(start.weights[member] for member in self.members) * softmax(best[None, 2 + self.terms :])[0]
        fitted = replace(
            start, sharpness=float(np.exp(sharpness)), correlation=correlation, frequency_power=frequency_power,
            strengths=dict(zip(start.strengths, strengths, strict=True)),
            weights=start.weights | dict(zip(self.members, shares.tolist(), strict=True)),
        )  # fmt: skip
        return fitted, loss

    def forward(self, vector: np.ndarray) -> tuple[np.ndarray, ...]:
        """The scores, and what their gradient needs."""
        vector = vector.astype(np.float32)
        weights = softmax(vector[None, 2 + self.terms :])[0]
        worth = np.exp(vector[0]) * effective_photos(self.rows.photos.astype(np.float32), vector[1])[:, None]
        mean = np.tensordot(weights, self.pooled, 1)
        seen = worth * (np.log(mean) if self.start.pooling == "probabilities" else mean)
        return seen + np.tensordot(vector[2 : 2 + self.terms], self.rows.evidence, 1), seen, mean, worth, weights

    def objective(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        scores, seen, mean, worth, weights = self.forward(vector)
        loss, slope = _cross_entropy(scores, self.hits)
        by_scale, others = np.einsum("oc,oc->o", slope, seen), self.rows.photos - 1
        by_mean = slope * worth / mean if self.start.pooling == "probabilities" else slope * worth
        by_weight = np.tensordot(self.pooled, by_mean)
        return loss, np.r_[
            by_scale.sum(),
            -by_scale @ (others / (1 + vector[1] * others)),
            np.tensordot(self.rows.evidence, slope),
            weights * (by_weight - weights @ by_weight),
        ]


def _cross_entropy(scores: np.ndarray, hits: np.ndarray) -> tuple[float, np.ndarray]:
    """The sum over rows, and its gradient by the scores."""
    shifted = scores - scores.max(1, keepdims=True)
    odds = np.exp(np.maximum(shifted, -60))
    mass = odds.sum(1, keepdims=True)
    return float(np.log(mass).sum(dtype=float) - shifted[hits].sum(dtype=float)), odds / mass - hits


def _minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    safe: list[float],
    spreads: list[float],
    bounds: list[tuple[float, float]],
    rows: int,
) -> tuple[np.ndarray, float]:
    """Under a normal prior around `safe`."""
    from scipy.optimize import minimize

    def penalised(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, slope = objective(vector)
        distance = (vector - safe) / spreads
        return (loss + distance @ distance / 2) / rows, (slope + distance / spreads) / rows

    result = minimize(penalised, safe, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-5})
    return result.x, result.fun * rows
