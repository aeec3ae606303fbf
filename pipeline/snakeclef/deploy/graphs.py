"""`export --onnx`: ONNX graphs take the place of an export's torch networks, in int8 where the predictions agree."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.deploy.agreement import predictions, validation_sample
from snakeclef.deploy.bundle import GRAPH, Bundle
from snakeclef.deploy.onnx_runtime import OnnxRuntime, read_views
from snakeclef.deploy.predictor import ExportedNetwork, exported_networks
from snakeclef.errors import RunError
from snakeclef.stages.ensemble import EnsembleStage
from snakeclef.stopping import Stop
from snakeclef.vision.inference.shared_pass import load_pass
from snakeclef.vision.onnx_export.graph import outputs_of, write_graph
from snakeclef.vision.onnx_export.int8 import quantise

LEAST_AGREEMENT = 0.98
CALIBRATION_PHOTOS, CHECKED_PHOTOS = 16, 3
TOLERANCE = 1e-3  # of a float graph's outputs, as a share of torch's
# The drafts of the members and of the locators, fastest first. A locator's errors move its box by a pixel or two,
# which changes more predictions than a member's own errors do.
CHOICES = {
    "int8": {"members": "int8", "locators": "int8"},
    "int8, with a float locator": {"members": "int8", "locators": "half"},
    "float32": {"members": "float32", "locators": "float32"},
}


def convert(folder: Path, description: dict[str, Any], stage: EnsembleStage) -> dict[str, Any]:
    """Return what model.json records."""
    description, drafts = description | {"open_set": None}, folder / "drafts"
    in_torch = exported_networks(Bundle(folder, description))
    locators = {entry.locator.folders[0]: entry.locator for entry in in_torch if entry.locator}
    sample, train = validation_sample(stage), stage.jobs[0].labelled
    others = train[~train["digest"].isin(sample.photos["digest"] if sample else [])]
    photos = (others if len(others) else train).sample(frac=1, random_state=0)[:CALIBRATION_PHOTOS]

    int8_layers = 0
    for entry in [*locators.values(), *in_torch]:
        say(f"Writing the graph of {entry.name}")
        views = np.concatenate(list(_first_views(entry, stage.jobs[0].data, photos)))
        int8_layers += _write(entry, views, drafts, entry.folders[0].relative_to(folder), tries_int8=bool(sample))

    def networks(choice: str) -> list[ExportedNetwork]:
        members, theirs = (
            exported_networks(Bundle(drafts / draft, description | {"onnx": {}})) for draft in CHOICES[choice].values()
        )
        return [replace(entry, locator=other.locator) for entry, other in zip(members, theirs, strict=True)]

    precision, found = "float32", None
    reason = "no layer takes int8" if sample else "there are too few validation photos to check int8"
    if sample and int8_layers:
        expected = predictions(stage, sample, description, networks("float32"))
        for choice in list(CHOICES)[: 2 if locators else 1]:
            alone, share = (predictions(stage, sample, description, networks(choice)) == expected).mean(1).tolist()
            found = {"observations": len(sample.table), "with_priors": share, "photos_alone": alone}
            reason = f"int8 agrees with float32 on {share:.1%} of {len(sample.table)} validation predictions"
            if share >= LEAST_AGREEMENT:
                precision = choice
                break
    for name, draft in CHOICES[precision].items():
        if (folder / name).exists():
            shutil.rmtree(folder / name)
            (drafts / draft / name).rename(folder / name)
    shutil.rmtree(drafts)
    say(f"The graphs are {precision}: {reason}.")
    return {"precision": precision, "agreement": found, "reason": reason}


def _first_views(entry: ExportedNetwork, data: Path, photos: pd.DataFrame) -> Iterator[np.ndarray]:
    view = entry.config.tta.view_names[0] if entry.members else "whole"
    attention = entry.locator.locate(data, photos, Stop()) if entry.locator else [None] * len(photos)
    for location, theirs in zip(photos["location"], attention, strict=True):
        yield read_views(data / location, entry.config, [view], theirs)


def _write(entry: ExportedNetwork, views: np.ndarray, drafts: Path, place: Path, tries_int8: bool) -> int:
    """Return the count of int8 layers."""
    load = partial(load_pass, entry.config, entry.classes, entry.folders, entry.own_blocks, locates=not entry.members)
    expected = outputs_of(module := load(), views[:CHECKED_PHOTOS])
    write_graph(module, views[0], list(expected), path := drafts / "float32" / place / GRAPH)
    check_graph(OnnxRuntime.load(entry.config, path), views[:CHECKED_PHOTOS], expected, entry.name)
    if not tries_int8:
        return 0
    layers = quantise(module, views)
    write_graph(module, views[0], list(expected), drafts / "int8" / place / GRAPH)
    if not entry.members:
        quantise(module := load(), None)
        write_graph(module, views[0], list(expected), drafts / "half" / place / GRAPH)
    return layers


def check_graph(graph: OnnxRuntime, views: np.ndarray, expected: dict[str, np.ndarray], name: str) -> None:
    """By the median photo, since a near tie among patches may fall either way in one."""
    for output, theirs in expected.items():
        ours, theirs = graph.predict(views, output).reshape(len(views), -1), theirs.reshape(len(views), -1)
        error = np.median(np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-12))
        if not error <= TOLERANCE:
            raise RunError(f"The graph of {name} differs from torch by {error:.1%}. Export it without --onnx.")
