"""Weights on disk: safetensors, with the class map that they were trained on."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from snakeclef.artifacts import FORMAT, check_format
from snakeclef.errors import InputError
from snakeclef.workspace import atomic

Weights = Mapping[str, Tensor]


def save_weights(path: Path, weights: Weights, classes: Sequence[str]) -> None:
    # One entry: safetensors writes several in a random order, and equal weights should be equal bytes.
    metadata = {"snakeclef": json.dumps({"format": FORMAT, "classes": list(classes)})}
    with atomic(path) as draft:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}, draft, metadata)


def load_weights(path: Path, classes: Sequence[str]) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        facts = json.loads(file.metadata()["snakeclef"])
    check_format(facts["format"], path)
    if facts["classes"] != list(classes):
        raise InputError(f"{path} was trained on other classes than this data has.")
    return load_file(path)
