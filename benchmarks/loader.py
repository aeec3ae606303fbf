"""One core, from 1024 px JPEGs to augmented 384 px batches. Both sides leave erasing and mixing to the device."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image

import stock
from measure import Row
from snakeclef import imaging
from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.runtime.job import FoldJob
from snakeclef.stopping import Stop
from snakeclef.tables.data_folder import list_photos
from snakeclef.vision.data.datasets import augmented_photos
from snakeclef.vision.data.photos import ShrunkPhotos
from snakeclef.workspace import Workspace

BATCH, ROUNDS = 32, 30
TARGETS = {"paper": 2, "fast": 4}


def write_synthetic(folder: Path) -> Path:
    """Noise at every scale, which takes about as long to decode as a photo."""
    rng = np.random.default_rng(0)
    for number in range(8):
        layers = [Image.fromarray(rng.integers(0, 255, (side, side, 3), np.uint8)) for side in (8, 32, 128, 768)]
        pixels = np.mean([np.asarray(layer.resize((1024, 768))) for layer in layers], 0)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=95)
    return folder


def rows(photos: Path | None) -> list[Row]:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)  # as in a loader's worker
    with tempfile.TemporaryDirectory() as temporary:
        folder = photos or write_synthetic(Path(temporary))
        locations = list_photos(folder)[:256]
        table = pd.DataFrame([imaging.check(folder / location) for location in locations])
        table = table.assign(location=locations, usable=True, class_id="0", fold=0)
        models = {name: load_recipe(recipe_path(name)).trained_members["vit-l-384"] for name in TARGETS}
        transform = stock.training_transform(models["paper"], on_device=True)
        baseline = stock.Photos([folder / location for location in locations], [0] * len(table), transform)
        loaders, seconds = {"timm": lambda _, index: baseline[index]}, dict.fromkeys(["timm", *TARGETS], 0.0)
        for name, model in models.items():
            workspace = Workspace(Path(temporary))
            job = FoldJob(name, model.replace(phases=()), None, pd.Index(["0"]), table, table, folder, workspace)
            began = time.process_time()
            if pack := ShrunkPhotos.plan(workspace.cache, table, model):
                pack.write(folder, Stop())  # once, for all the recipe's epochs
                members = load_recipe(recipe_path(name)).trained_members.values()
                epochs = sum(member.training.epochs for member in members)
                seconds[name] = (time.process_time() - began) / len(table) / epochs * BATCH * ROUNDS
            items = augmented_photos(job, (124, 116, 104), pack)
            loaders[name] = lambda epoch, index, items=items: items[epoch, index, 1]
        # Each pair of epoch and photo has one draw, so there must be enough pairs.
        epochs = models["fast"].training.epochs
        pairs = [(number // len(table) % epochs, number % len(table)) for number in range(BATCH * ROUNDS)]
        for start in range(0, len(pairs), BATCH):
            for name, load in loaders.items():
                began = time.process_time()
                torch.utils.data.default_collate([load(*pair) for pair in pairs[start : start + BATCH]])
                seconds[name] += time.process_time() - began
    milliseconds = {name: 1000 * spent / len(pairs) for name, spent in seconds.items()}
    details = {"ms a photo": milliseconds, "photos": f"{len(table)} {'real' if photos else 'synthetic'}"}
    return [
        Row(f"{name}'s loader", seconds["timm"] / seconds[name], "x", target, details=details)
        for name, target in TARGETS.items()
    ]
