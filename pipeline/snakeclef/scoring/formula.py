"""The ensemble's formula, which prediction and tuning share:

    pooled        = the weighted mean, over members and photos, of temperature_scale(logits)
    probabilities = softmax(photo_scores(pooled) + sum(prior_scores(log priors)))

Arrays are float32. For tuning, `classes` is a shortlist.
"""

from collections.abc import Iterable

import numpy as np

from snakeclef.scoring.decisions import PostProcessing

LOGIT_RANGE = 60  # exp(-60) is above zero in float32, so no member can veto a class.


def subtract_max(logits: np.ndarray) -> np.ndarray:
    """[rows, classes] -> the same, from -LOGIT_RANGE to 0."""
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted.clip(-LOGIT_RANGE, 0, out=shifted))


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = subtract_max(logits)
    np.exp(odds, out=odds)
    odds /= odds.sum(1, keepdims=True)
    return odds


def temperature_scale(logits: np.ndarray, member: str, settings: PostProcessing) -> np.ndarray:
    """One member's logits: [photos, classes] -> the logits or probabilities that are averaged."""
    if settings.temperatures[member] != 1:
        logits = logits / settings.temperatures[member]
    return softmax(logits) if settings.pooling == "probabilities" else subtract_max(logits)


def effective_sample_size(photos: np.ndarray, correlation: float) -> np.ndarray:
    """photos: [observations], the count of each one's correlated photos -> [observations, 1]."""
    return np.asarray(photos / (1 + correlation * (np.maximum(photos, 1) - 1)), np.float32)[:, None]


def photo_scores(pooled: np.ndarray, photos: np.ndarray, settings: PostProcessing) -> np.ndarray:
    """pooled: [observations, classes], photos: [observations] -> [observations, classes]."""
    logits = np.log(pooled) if settings.pooling == "probabilities" else pooled
    return np.asarray(settings.inverse_temperature * effective_sample_size(photos, settings.correlation) * logits)


def prior_scores(log_priors: Iterable[np.ndarray], settings: PostProcessing) -> list[np.ndarray]:
    """log_priors: [observations, classes] for each field, and last the log class sizes -> each times its strength."""
    strengths = *settings.strengths.values(), settings.frequency_power
    return [strength * log_prior for strength, log_prior in zip(strengths, log_priors, strict=True)]
