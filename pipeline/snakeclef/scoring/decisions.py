"""What is chosen after the logits, and the rule that turns probabilities into an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from snakeclef.members import Model, Outside
from snakeclef.scoring.metrics import VENOM_COSTS
from snakeclef.settings import Objective, Priors

Column = float | np.ndarray  # one value, or [observations, 1]
# The power of class size that makes a member's logits a posterior. Another's loss is not known.
POWER_BY_LOSS = {"elal": 1.0, "cross-entropy": 0.0, "seesaw": 0.5, "unknown": 0.5}
SAFE_BAR, SAFE_BALANCE = 0.2, 1.0
LEAST_PROBABILITY = 0.03  # of an answer that is not the likeliest class
LEAST_COUNT = 0.3
LEAST_VARIETY = 0.8


@dataclass(frozen=True)
class Decisions:
    """log p = sharpness · effective photos · pooled evidence + Σ strength · prior + frequency_power · log size."""

    weights: dict[str, float]  # by member
    temperatures: dict[str, float]
    strengths: dict[str, float]  # by field
    pooling: Literal["logits", "probabilities"] = "logits"  # what is averaged over members and photos
    sharpness: float = 1
    correlation: float = 0.7  # how far an observation's photos say the same thing
    frequency_power: float = 0
    bar: float = 0  # these two are of `best_for_macro_f1`, which at zero is the argmax
    balance: float = 0

    @classmethod
    def safe(cls, members: Mapping[str, Model | Outside], fields: Sequence[str], priors: Priors) -> Self:
        """What holds with no held-out rows, and what tuning shrinks towards. With masks, the paper's."""
        total = sum(member.weight for member in members.values())
        weights = {name: member.weight / total for name, member in members.items()}
        ones = weights, dict.fromkeys(members, 1.0), dict.fromkeys(fields, 1.0)
        if priors.kind == "masks":
            return cls(*ones, "probabilities", correlation=1, frequency_power=priors.frequency_power or 0)
        if priors.frequency_power is not None:
            return cls(*ones, frequency_power=priors.frequency_power)
        power = sum(weights[name] * _posterior_power(member) for name, member in members.items())
        return cls(*ones, frequency_power=power, bar=SAFE_BAR, balance=SAFE_BALANCE)


def _posterior_power(member: Model | Outside) -> float:
    if isinstance(member, Outside):
        return POWER_BY_LOSS["unknown"]
    return POWER_BY_LOSS[member.loss] * (member.tau if member.loss == "elal" else 1)


def effective_photos(photos: np.ndarray, correlation: Column) -> np.ndarray:
    """How many independent photos these are worth."""
    return np.asarray(photos / (1 + correlation * (np.maximum(photos, 1) - 1)))


@dataclass(frozen=True)
class Rule:
    objective: Objective = "macro-f1"
    venomous: np.ndarray | None = None  # [classes]

    def answers(self, probabilities: np.ndarray, expected: np.ndarray, bar: Column, balance: Column) -> np.ndarray:
        """probabilities: [observations, classes]."""
        if self.objective == "venom-cost":
            assert self.venomous is not None
            return np.asarray(expected_venom_costs(probabilities, self.venomous).argmin(1))
        if self.objective == "macro-f1" and np.any(balance):
            return best_for_macro_f1(probabilities, expected, bar, balance)
        return np.asarray(probabilities.argmax(1))


def best_for_macro_f1(probabilities: np.ndarray, expected: np.ndarray, bar: Column, balance: Column) -> np.ndarray:
    """`expected`: each class's probabilities, summed over all the observations that are scored together.

    One more answer raises a class's F1 by about (p - F1 / 2) / its count, and the bar stands for F1 / 2.
    """
    gains = (probabilities - bar) * np.exp(-balance * np.log(expected + LEAST_COUNT, dtype=np.float32))
    is_plausible = probabilities >= np.minimum(LEAST_PROBABILITY, probabilities.max(1, keepdims=True))
    return np.asarray(np.where(is_plausible, gains, -np.inf).argmax(1))


def spans_the_classes(expected: np.ndarray, log_sizes: np.ndarray) -> bool:
    """Whether the observations are about as varied as the training set. If not, as with a folder of one species,
    a class that is seldom expected is absent rather than rare, and macro F1's rule would chase it."""

    def effective_classes(counts: np.ndarray) -> float:
        shares = counts[counts > 0] / counts.sum()
        return float(np.exp(-shares @ np.log(shares.clip(min=1e-30))))

    return effective_classes(expected) >= LEAST_VARIETY * effective_classes(np.exp(log_sizes))


def expected_venom_costs(probabilities: np.ndarray, venomous: np.ndarray) -> np.ndarray:
    """Of each answer: [observations, classes]. It pays for every true class but itself."""
    kinds = venomous.astype(int)
    by_kind = probabilities @ np.eye(2)[kinds] @ VENOM_COSTS
    return np.asarray(by_kind[:, kinds] - probabilities * VENOM_COSTS.diagonal()[kinds])
