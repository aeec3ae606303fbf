"""`export --onnx`: ONNX graphs take the place of an export's torch networks, in int8 where the predictions agree."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.deploy.agreement import agreement, validation_sample
from snakeclef.deploy.bundle import GRAPH, Bundle
from snakeclef.deploy.onnx_runtime import OnnxRuntime, read_views
from snakeclef.deploy.predictor import ExportedNetwork, exported_networks
from snakeclef.errors import RunError
from snakeclef.stages.ensemble import EnsembleStage
from snakeclef.stopping import Stop
from snakeclef.vision.models.int8 import quantise
from snakeclef.vision.models.onnx_graph import outputs_of, write_graph
from snakeclef.vision.models.shared_pass import load_pass

LEAST_AGREEMENT = 0.98
CALIBRATION_PHOTOS, CHECKED_PHOTOS = 16, 3
TOLERANCE = 1e-3  # of a float graph's outputs, as a share of torch's


def convert(folder: Path, description: dict[str, Any], stage: EnsembleStage) -> dict[str, Any]:
    """Return what model.json records."""
    description = description | {"open_set": None}
    in_torch = exported_networks(Bundle(folder, description))
    locators = {entry.locator.folders[0]: entry.locator for entry in in_torch if entry.locator}
    sample, train = validation_sample(stage), stage.jobs[0].labelled
    others = train[~train["digest"].isin(sample.photos["digest"] if sample else [])]
    photos = (others if len(others) else train).sample(frac=1, random_state=0)[:CALIBRATION_PHOTOS]

    drafts, int8_layers = {precision: folder / precision for precision in ("float32", "int8")}, 0
    for entry in [*locators.values(), *in_torch]:
        say(f"Writing the graph of {entry.name}")
        paths = [draft / entry.folders[0].relative_to(folder) / GRAPH for draft in drafts.values()]
        views = np.concatenate(list(_first_views(entry, stage.jobs[0].data, photos)))
        int8_layers += _write(entry, views, paths[0], paths[1] if sample else None)

    found = None
    if sample and int8_layers:
        networks = (exported_networks(Bundle(draft, description | {"onnx": {}})) for draft in drafts.values())
        found = agreement(stage, sample, description, *networks)
    precision = "int8" if found and found["with_priors"] >= LEAST_AGREEMENT else "float32"
    for name in ("members", "locators"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
            (drafts[precision] / name).rename(folder / name)
    for draft in filter(Path.exists, drafts.values()):
        shutil.rmtree(draft)

    if found:
        share, count = found["with_priors"], found["observations"]
        reason = f"int8 agrees with float32 on {share:.1%} of {count} validation predictions"
    else:
        reason = "no layer takes int8" if sample else "there are too few validation photos to check int8"
    say(f"The graphs are {precision}: {reason}.")
    return {"precision": precision, "agreement": found, "reason": reason}


def _first_views(entry: ExportedNetwork, data: Path, photos: pd.DataFrame) -> Iterator[np.ndarray]:
    view = entry.config.tta.view_names[0] if entry.members else "whole"
    attention = entry.locator.locate(data, photos, Stop()) if entry.locator else [None] * len(photos)
    for location, theirs in zip(photos["location"], attention, strict=True):
        yield read_views(data / location, entry.config, [view], theirs)


def _write(entry: ExportedNetwork, views: np.ndarray, in_float: Path, in_int8: Path | None) -> int:
    """Return the count of int8 layers."""
    module = load_pass(entry.config, entry.classes, entry.folders, entry.own_blocks, locates=not entry.members)
    expected = outputs_of(module, views[:CHECKED_PHOTOS])
    write_graph(module, views[0], list(expected), in_float)
    check_graph(OnnxRuntime.load(entry.config, in_float), views[:CHECKED_PHOTOS], expected, entry.name)
    if not in_int8:
        return 0
    layers = quantise(module, views)
    write_graph(module, views[0], list(expected), in_int8)
    return layers


def check_graph(graph: OnnxRuntime, views: np.ndarray, expected: dict[str, np.ndarray], name: str) -> None:
    """By the median photo, since a near tie among patches may fall either way in one."""
    for output, theirs in expected.items():
        ours, theirs = graph.predict(views, output).reshape(len(views), -1), theirs.reshape(len(views), -1)
        error = np.median(np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-12))
        if not error <= TOLERANCE:
            raise RunError(f"The graph of {name} differs from torch by {error:.1%}. Export it without --onnx.")
