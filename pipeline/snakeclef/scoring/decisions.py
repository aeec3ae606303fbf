"""The post-processing's settings and their untuned defaults, and the rule that turns probabilities into a class."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from snakeclef.config.member import ExternalMember, LossConfig, MemberConfig
from snakeclef.config.recipe import PriorsConfig
from snakeclef.scoring.metrics import VENOM_COSTS
from snakeclef.tables.sightings import PLACE, SEASON

# The power of class size that makes a member's logits a posterior. ELAL's follows from its settings.
POWER_BY_LOSS = {"cross-entropy": 0.0, "seesaw": 0.5, "unknown": 0.5}
# How far that power may be off before it is tuned. Even with a known loss, an untuned temperature has that effect.
UNCERTAINTY_BY_LOSS = {"elal": 0.25, "cross-entropy": 0.25, "seesaw": 0.5, "unknown": 0.5}
# From ELAL's default β upwards, the loss is taken as logit adjustment.
ADJUSTMENT_BETA: float = LossConfig().beta
# Any other field starts at 1. Places and months also tell where and when people went to look.
STRENGTHS = {PLACE: 0.5, SEASON: 0.3}


@dataclass(frozen=True)
class PostProcessing:
    """The settings of `formula.py`, and of the macro-F1 rule."""

    weights: dict[str, float]  # by member
    temperatures: dict[str, float]  # by member
    strengths: dict[str, float]  # of the priors, by field
    pooling: Literal["logits", "probabilities"] = "logits"  # what is averaged over members and photos
    inverse_temperature: float = 1  # of the ensemble
    correlation: float = 0.7  # between an observation's photos
    frequency_power: float = 0  # the exponent on class size
    # The probabilities assume a class mix of size^mix_power, give or take mix_uncertainty in the power.
    mix_power: float = 1
    mix_uncertainty: float = 0
    macro_f1_rule: bool = True  # Without it, the objective macro-f1 takes the argmax.

    @classmethod
    def untuned(
        cls,
        members: Mapping[str, MemberConfig | ExternalMember],
        fields: Sequence[str],
        priors: PriorsConfig,
        class_sizes: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        """The defaults, which tuning shrinks towards. With masks, they are the paper's.

        class_sizes: by member, [classes], its training photos. ELAL needs them where β is below its default.
        """
        sizes = class_sizes or {}
        total = sum(member.weight for member in members.values())
        weights = {name: member.weight / total for name, member in members.items()}
        strengths = {field: 1.0 if priors.kind == "masks" else STRENGTHS.get(field, 1.0) for field in fields}
        ones = weights, dict.fromkeys(members, 1.0), strengths
        power = sum(weights[name] * _posterior_power(member, sizes.get(name)) for name, member in members.items())
        uncertainty = sum(weights[name] * UNCERTAINTY_BY_LOSS[_loss(member)] for name, member in members.items())
        defaults = cls(*ones, frequency_power=power, mix_uncertainty=uncertainty)
        if priors.kind == "masks":
            papers = replace(defaults, pooling="probabilities", correlation=1, macro_f1_rule=False)
            return papers.at_power(priors.frequency_power or 0)
        if priors.frequency_power is not None:
            return defaults.at_power(priors.frequency_power)
        # Until tuning says otherwise, external predictions are taken as they are: alone, they give their own argmax.
        external = sum(weights[name] for name, member in members.items() if isinstance(member, ExternalMember))
        return defaults.at_power(power - external * POWER_BY_LOSS["unknown"])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        same = {key: value for key, value in stored.items() if key not in ("sharpness", "balance", "bar")}
        return cls(**same, inverse_temperature=stored["sharpness"], macro_f1_rule=stored["balance"] > 0)

    def as_json(self) -> dict[str, Any]:
        """Reports and exports keep the keys of 0.1.0, of which `bar` is unused."""
        fields = asdict(self)
        renamed = {"sharpness": fields.pop("inverse_temperature"), "balance": int(fields.pop("macro_f1_rule"))}
        return fields | renamed | {"bar": 0}

    def at_power(self, power: float) -> Self:
        """With another frequency power, which moves the class mix that the probabilities assume."""
        return replace(self, frequency_power=power, mix_power=self.mix_power + power - self.frequency_power)

    def at_training_mix(self) -> Self:
        return replace(self, frequency_power=self.frequency_power + (1 - self.mix_power), mix_power=1)


def _loss(member: MemberConfig | ExternalMember) -> str:
    return "unknown" if isinstance(member, ExternalMember) else member.criterion.loss


def _posterior_power(member: MemberConfig | ExternalMember, class_sizes: np.ndarray | None) -> float:
    """ELAL takes τ · log(1 - β^size) out of the logits. The power is the slope of that against log size."""
    if isinstance(member, ExternalMember) or member.criterion.loss != "elal":
        return POWER_BY_LOSS[_loss(member)]
    if member.criterion.beta >= ADJUSTMENT_BETA:
        return member.criterion.tau
    assert class_sizes is not None
    sizes = class_sizes.clip(min=1).astype(float)
    if sizes.min() == sizes.max():  # A slope needs two sizes.
        sizes = sizes[0] + np.arange(2)
    return member.criterion.tau * float(np.polyfit(np.log(sizes), np.log1p(-(member.criterion.beta**sizes)), 1)[0])


@dataclass(frozen=True)
class Rule:
    objective: str = "macro-f1"
    venomous: np.ndarray | None = None  # [classes]
    costs: np.ndarray | None = None  # [true class, predicted class]

    def predict(self, probabilities: np.ndarray, log_mix: np.ndarray) -> np.ndarray:
        """Each row's prediction from that row alone.

        probabilities: [observations, classes]. log_mix: [classes], the class mix that they assume.
        """
        if self.objective == "balanced-accuracy":
            return np.asarray((probabilities * np.exp(log_mix.min() - log_mix)).argmax(1))
        if self.objective == "cost":
            assert self.costs is not None
            return np.asarray((probabilities @ self.costs).argmin(1))
        if self.objective == "venom-cost":
            assert self.venomous is not None
            return np.asarray(expected_venom_costs(probabilities, self.venomous).argmin(1))
        return np.asarray(probabilities.argmax(1))


def expected_venom_costs(probabilities: np.ndarray, venomous: np.ndarray) -> np.ndarray:
    """Of each prediction: [observations, classes]. It pays for every target but itself."""
    kinds = venomous.astype(int)
    by_kind = probabilities @ np.eye(2)[kinds] @ VENOM_COSTS
    return np.asarray(by_kind[:, kinds] - probabilities * VENOM_COSTS.diagonal()[kinds])
