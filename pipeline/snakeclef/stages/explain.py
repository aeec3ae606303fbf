"""A sheet for each photo that shows where a trained model looks."""

from collections.abc import Sequence
from pathlib import Path

from snakeclef import imaging
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.scoring.heads import head_choices
from snakeclef.settings import Model
from snakeclef.stages.job import weights_artifact
from snakeclef.vision.building import restore_whole
from snakeclef.vision.explain import look
from snakeclef.vision.sheet import draw_sheet
from snakeclef.vision.views import cut_views
from snakeclef.vision.weights import load_weights
from snakeclef.vision.world import join_world
from snakeclef.workspace import atomic


def explain(folder: Path, photos: Sequence[Path], out: Path) -> None:
    stored = weights_artifact(folder)
    if stored.state() == "not made":
        raise InputError(f"{folder} holds no trained model. Name a folder in runs/models; the report lists them.")
    for path in photos:
        if not (check := imaging.check(path)).digest:
            raise InputError(f"{path} is {check.problem}.")
    manifest = stored.manifest()
    model, names = Model.model_validate(manifest["settings"]), manifest["class_names"]
    weights = load_weights(stored.files[0], list(names))
    network = restore_whole(model, weights, len(names), join_world().device)
    for number, path in enumerate(photos, 1):
        pixels = cut_views(imaging.decode(path.read_bytes()), model, ("centre",))[0]
        seen = look(network, pixels, lambda heads: head_choices(heads[None], model.head_names)[model.answering_head][0])
        title = f"{path.name}: {list(names.values())[seen.label]} ({seen.probability:.0%}, without priors)"
        # Numbered, since photos from several folders may share a name.
        sheet = out / f"{number:03d}-{path.stem}.png"
        with atomic(sheet) as draft:
            draw_sheet(pixels, seen, title).save(draft, "PNG")
        say(f"{title} -> {sheet}")
