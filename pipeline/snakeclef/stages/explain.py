"""A sheet for each photo that shows where a trained model looks."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from snakeclef import imaging
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.members import Model
from snakeclef.scoring.heads import head_choices
from snakeclef.stages.exported import DESCRIPTION, Exported
from snakeclef.stages.job import weights_artifact
from snakeclef.stages.looking import viewers
from snakeclef.vision.building import restore_whole
from snakeclef.vision.explain import look
from snakeclef.vision.network import Network
from snakeclef.vision.sheet import draw_sheet
from snakeclef.vision.views import cut_views
from snakeclef.vision.weights import load_weights
from snakeclef.vision.world import join_world
from snakeclef.workspace import atomic


def explain(folder: Path, photos: Sequence[Path], out: Path) -> None:
    for path in photos:
        if not (check := imaging.check(path)).digest:
            raise InputError(f"{path} is {check.problem}.")
    for member, model, network, names in _networks(folder):
        for number, path in enumerate(photos, 1):
            pixels = cut_views(imaging.decode(path.read_bytes()), model, ("centre",))[0]
            seen = look(network, pixels, partial(_members_logits, model))
            title = f"{path.name}: {names[seen.label]} ({seen.probability:.0%}, without priors)"
            # Numbered, since photos from several folders may share a name.
            sheet = out / f"{number:03d}-{path.stem}{member and '-'}{member}.png"
            with atomic(sheet) as draft:
                draw_sheet(pixels, seen, title).save(draft, "PNG")
            say(f"{title} -> {sheet}")


def _networks(folder: Path) -> Iterator[tuple[str, Model, Network, list[str]]]:
    """One of each member, with the member's name if there are several, and the classes' names."""
    if (folder / DESCRIPTION).exists():
        exported = Exported.open(folder)
        members = {viewer.member: viewer for viewer in viewers(exported)}
        for name, viewer in members.items():
            yield name * (len(members) > 1), viewer.model, viewer.network, exported.species["name"].tolist()
        return
    stored = weights_artifact(folder)
    if stored.state() == "not made":
        raise InputError(f"{folder} holds no trained model. Name an exported folder, or one in runs/models.")
    manifest = stored.manifest()
    model, names = Model.model_validate(manifest["settings"]), manifest["class_names"]
    weights = load_weights(stored.files[0], list(names))
    yield "", model, restore_whole(model, weights, len(names), join_world().device), list(names.values())


def _members_logits(model: Model, heads: np.ndarray) -> np.ndarray:
    return np.asarray(head_choices(heads[None], model.head_names)[model.answering_head][0])
