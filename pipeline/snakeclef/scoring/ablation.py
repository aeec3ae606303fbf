"""Tables of predictions for the same observations, each row against the table's first."""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np

from snakeclef.scoring.metrics import Tally, bootstrap, class_scores

CLASS_COUNTS = (10, 50, 100, 500)
EVERY_SUBSET_UP_TO = 4

Row = dict[str, Any]


def subsets(fields: Sequence[str]) -> list[tuple[str, ...]]:
    """Smallest first. Of many fields: none, each alone, all but one, and all."""
    sizes = range(len(fields) + 1) if len(fields) <= EVERY_SUBSET_UP_TO else (0, 1, len(fields) - 1, len(fields))
    return [subset for size in sizes for subset in combinations(fields, size)]


def compare(targets: np.ndarray, choices: Mapping[str, np.ndarray]) -> list[Row]:
    """choices: by name, the predictions [observations]."""
    first, rows = next(iter(choices.values())), list[Row]()
    for name, predictions in choices.items():
        gain = bootstrap(targets, predictions, first)._asdict() if rows else None
        rows.append({"choice": name, **class_scores(targets, predictions), "gain": gain})
    return rows


def head_and_tail(targets: np.ndarray, choices: Mapping[str, np.ndarray], sizes: np.ndarray) -> list[Row]:
    """Accuracy on the most and the least frequent classes. sizes: [classes]."""
    rarest_first, first, rows = np.argsort(sizes, kind="stable"), next(iter(choices.values())), []
    counts = [count for count in CLASS_COUNTS if 2 * count <= len(sizes)] or [len(sizes) // 2]
    for (end, order), count in product([("most", rarest_first[::-1]), ("least", rarest_first)], counts):
        if not (kept := np.isin(targets, order[:count])).any():
            continue
        for place, (name, predictions) in enumerate(choices.items()):
            gain = bootstrap(targets[kept], predictions[kept], first[kept], Tally.accuracy)._asdict() if place else None
            choice, accuracy = f"{count} {end} frequent: {name}", float(np.mean(targets[kept] == predictions[kept]))
            rows.append({"choice": choice, "observations": int(kept.sum()), "accuracy": accuracy, "gain": gain})
    return rows
