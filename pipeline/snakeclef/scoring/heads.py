"""From a member's several heads to one row of logits."""

from collections.abc import Sequence

import numpy as np

from snakeclef.scoring.ensemble import softmax


def head_choices(logits: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each head's logits, and the log of the mean softmax of the k most confident and of all.

    logits: [photos, heads, classes] -> for each choice, [photos, classes].
    """
    choices = {name: logits[:, head] for head, name in enumerate(names)}
    if len(names) == 1:
        return choices
    probabilities = softmax(logits.reshape(-1, logits.shape[-1])).reshape(logits.shape)
    surest_first = np.argsort(-probabilities.max(2), axis=1, kind="stable")
    sums = np.take_along_axis(probabilities, surest_first[..., None], 1).cumsum(1)
    choices |= {f"top-{k}": np.log(sums[:, k - 1] / k) for k in range(1, len(names) + 1)}
    return choices | {"all": choices[f"top-{len(names)}"]}
