"""Tables of answers to the same observations, each against the table's first."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from snakeclef.scoring.metrics import Tally, bootstrap

CLASS_COUNTS = (10, 50, 100, 500)
EVERY_SUBSET_UP_TO = 4

Row = dict[str, Any]


def subsets(fields: Sequence[str]) -> list[tuple[str, ...]]:
    """Smallest first. Of many fields: none, each alone, all but one, and all."""
    sizes = range(len(fields) + 1) if len(fields) <= EVERY_SUBSET_UP_TO else (0, 1, len(fields) - 1, len(fields))
    return [subset for size in sizes for subset in combinations(fields, size)]


def compare(truth: np.ndarray, answers: Mapping[str, np.ndarray]) -> list[Row]:
    first, rows = next(iter(answers.values())), list[Row]()
    for name, guess in answers.items():
        tally, gain = Tally.of(truth, guess), bootstrap(truth, guess, first)._asdict() if rows else None
        rows.append({"choice": name, "macro_f1": tally.macro_f1(), "accuracy": tally.accuracy(), "gain": gain})
    return rows


def head_and_tail(truth: np.ndarray, answers: Mapping[str, np.ndarray], sizes: np.ndarray) -> list[Row]:
    """Accuracy on the most and the least frequent classes. sizes: [classes]."""
    rarest_first, first, rows = np.argsort(sizes, kind="stable"), next(iter(answers.values())), []
    counts = [count for count in CLASS_COUNTS if 2 * count <= len(sizes)] or [len(sizes) // 2]
    for end, order in (("most", rarest_first[::-1]), ("least", rarest_first)):
        for count in counts:
            if not (theirs := np.isin(truth, order[:count])).any():
                continue
            for place, (name, guess) in enumerate(answers.items()):
                gain = bootstrap(truth[theirs], guess[theirs], first[theirs], Tally.accuracy) if place else None
                rows.append({
                    "choice": f"{count} {end} frequent: {name}", "observations": int(theirs.sum()),
                    "accuracy": float(np.mean(truth[theirs] == guess[theirs])), "gain": gain and gain._asdict(),
                })  # fmt: skip
    return rows
