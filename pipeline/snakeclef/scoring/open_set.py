"""Open-set recognition: whether a photo shows any of the training classes, judged by its features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# How far each covariance is shrunk towards a multiple of the identity.
TOTAL_SHRINKAGE, WITHIN_SHRINKAGE = 0.15, 0.5
MEASURES = 4
NOTHING_SHOWN = -1000  # every measure of a blank or of noise, whatever a network makes of it
MEASURE_WEIGHTS = np.array([1, 1, 0.5])  # of the first three of `Gallery.measures`, once they are standardised
ROUNDS = 10
ROWS_AT_ONCE = 1024

UNSEEN_ACCEPTED = 0.1  # the largest share of left-out classes' photos that the threshold lets through
# Classes that are easy to tell apart say little of a look-alike, so some known photos are always turned away.
KNOWN_REJECTED, KNOWN_REJECTED_IF_STRICT = 0.32, 0.5
REMOTE_SHARE = 0.1  # a photo that is further from the gallery than all but this share of known ones is unfamiliar
ENOUGH_CLASSES, ENOUGH_PHOTOS, LEAST_PHOTOS = 10, 100, 10
UNKNOWN_PRIOR = 0.5  # the chance of an unknown species before the photo is looked at


@dataclass(frozen=True)
class Gallery:
    """Training photos' features, and the two whitened spaces that a photo is compared with them in."""

    centre: np.ndarray  # [width]
    photos: np.ndarray  # [photos, width]: of unit length, and sorted by class
    starts: np.ndarray  # [classes]: each one's first row in `photos`
    means: np.ndarray  # [classes, width]: centred
    whitening: np.ndarray  # [width, width]: of the total covariance
    discriminant: np.ndarray  # [width, axes]: whitens within the classes, and keeps the span of their means (LDA)

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        order = np.argsort(labels, kind="stable")
        _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
        photos = _unit(features[order])
        centre = photos.mean(0)
        centred = photos - centre
        means = np.add.reduceat(centred, starts) / sizes[:, None].astype(np.float32)
        within = _whitening(centred - means.repeat(sizes, 0), WITHIN_SHRINKAGE)
        span = np.linalg.svd(means @ within, full_matrices=False)[2][: max(1, len(means) - 1)]
        return cls(centre, photos, starts, means, _whitening(centred, TOTAL_SHRINKAGE), within @ span.T)

    def measures(self, features: np.ndarray) -> np.ndarray:
        """features: [photos, width] -> [photos, 4], each higher for a more familiar photo.

        The whitened cosine to the nearest class mean; minus the log of the Mahalanobis distance to that mean; the lead
        of that class's nearest photo over any other class's; and the cosine to the nearest photo.
        """
        whitened_means, measures = _unit(self.means @ self.whitening), [np.empty((0, MEASURES), np.float32)]
        for start in range(0, len(features), ROWS_AT_ONCE):
            queries = _unit(features[start : start + ROWS_AT_ONCE])
            centred = queries - self.centre
            cosines = _unit(centred @ self.whitening) @ whitened_means.T
            rows, nearest = np.arange(len(centred)), cosines.argmax(1)
            distance = np.square((centred - self.means[nearest]) @ self.discriminant).mean(1)
            neighbours = np.maximum.reduceat(queries @ self.photos.T, self.starts, axis=1)
            closest, own = neighbours.max(1), neighbours[rows, nearest]
            neighbours[rows, nearest] = -1
            measures.append(np.c_[cosines.max(1), -np.log(distance + 1e-12), own - neighbours.max(1), closest])
        return np.concatenate(measures)


@dataclass(frozen=True)
class Thresholds:
    weights: list[float]  # of the first three measures; their weighted sum is the score
    least_score: float
    least_cosine: float
    slope: float  # with `intercept`, the log odds that a photo with some score is of a known class
    intercept: float
    # On the photos that chose the thresholds. The first is None with two classes, where none can be left out.
    unseen_accepted: float | None
    known_accepted: float
    is_strict: bool

    @property
    def separation(self) -> float:
        """Youden's index, by which two networks' features are compared."""
        return self.known_accepted - (self.unseen_accepted or 0)

    def judge(self, measures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """measures: [rows, 4] -> whether each row is familiar, and its chance of an unknown species."""
        scores, is_near = measures[:, :3] @ self.weights, measures[:, 3] >= self.least_cosine
        familiar = is_near & (scores >= self.least_score)
        unknown = 1 / (1 + np.exp(np.clip(self.slope * scores + self.intercept, -50, 50)))
        return familiar, np.where(familiar, unknown, np.where(is_near, np.maximum(unknown, UNKNOWN_PRIOR), 1))


def choose_thresholds(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, fine_tuned: bool
) -> Thresholds | None:
    """By leaving classes out. None where there are too few photos. A photo of fold -1 is never a query.

    Features that were fine-tuned on a class set it apart even when it is left out, so their threshold is strict.
    """
    known, unseen = _leave_classes_out(features, labels, folds)
    if (folds >= 0).sum() < LEAST_PHOTOS or len(known) < LEAST_PHOTOS:
        return None
    weights = MEASURE_WEIGHTS / (np.concatenate([known, unseen])[:, :3].std(0) + 1e-6)
    known_scores, unseen_scores = known[:, :3] @ weights, unseen[:, :3] @ weights
    is_strict = bool(fine_tuned or len(np.unique(labels)) < ENOUGH_CLASSES or (folds >= 0).sum() < ENOUGH_PHOTOS)
    least_score = np.quantile(known_scores, KNOWN_REJECTED_IF_STRICT if is_strict else KNOWN_REJECTED)
    least_cosine = np.quantile(known[:, 3], REMOTE_SHARE)
    slope, intercept, unseen_accepted = 0.0, 0.0, None
    if len(unseen):
        least_score = max(least_score, np.quantile(unseen_scores, 1 - UNSEEN_ACCEPTED))
        slope, intercept = _log_odds(known_scores, unseen_scores)
        unseen_accepted = float(np.mean((unseen_scores >= least_score) & (unseen[:, 3] >= least_cosine)))
    known_accepted = float(np.mean((known_scores >= least_score) & (known[:, 3] >= least_cosine)))
    return Thresholds(
        weights.tolist(), float(least_score), float(least_cosine), slope, intercept,
        unseen_accepted, known_accepted, is_strict,
    )  # fmt: skip


def _leave_classes_out(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The measures of known and of unseen photos. Each round's gallery lacks one fold and a tenth of the classes."""
    classes, query_folds = np.random.default_rng(0).permutation(np.unique(labels)), np.unique(folds[folds >= 0])
    known, unseen = [np.empty((0, MEASURES))], [np.empty((0, MEASURES))]
    for turn in range(ROUNDS if len(query_folds) else 0):
        left_out = np.isin(labels, classes[turn::ROUNDS] if len(classes) > 2 else [])
        in_gallery = ~left_out & (folds != query_folds[turn % len(query_folds)])
        if len(np.unique(labels[in_gallery])) < 2:
            continue
        gallery = Gallery.fit(features[in_gallery], labels[in_gallery])
        known.append(gallery.measures(features[~in_gallery & np.isin(labels, labels[in_gallery])]))
        unseen.append(gallery.measures(features[left_out & (folds >= 0)]))
    return np.concatenate(known), np.concatenate(unseen)


def _log_odds(known: np.ndarray, unseen: np.ndarray) -> tuple[float, float]:
    """Platt scaling, with known and unseen photos weighted alike, as UNKNOWN_PRIOR has them."""
    from sklearn.linear_model import LogisticRegression

    is_known = np.repeat([True, False], [len(known), len(unseen)])
    fitted = LogisticRegression(class_weight="balanced").fit(np.concatenate([known, unseen])[:, None], is_known)
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])


def _whitening(centred: np.ndarray, shrinkage: float) -> np.ndarray:
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    shrunk = (1 - shrinkage) * variances.clip(min=0) + shrinkage * variances.mean()
    return np.asarray(axes / np.sqrt(shrunk + 1e-12), np.float32)


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12), np.float32)
