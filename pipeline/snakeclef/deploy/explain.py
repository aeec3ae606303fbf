"""A sheet for each photo that shows where a trained model looks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from snakeclef import imaging
from snakeclef.config.member import MemberConfig
from snakeclef.console import say
from snakeclef.deploy.bundle import DESCRIPTION, LOCATOR_CLASSES, Bundle
from snakeclef.errors import InputError
from snakeclef.runtime.job import weights_artifact
from snakeclef.vision.data.torch_views import cut_views
from snakeclef.vision.distributed import join_world
from snakeclef.vision.inference.exported import TorchRuntime
from snakeclef.vision.inference.grad_cam import draw_sheet, look
from snakeclef.vision.inference.shared_pass import LocatorPass
from snakeclef.vision.models.building import create_locator, restore_whole
from snakeclef.vision.models.network import Network
from snakeclef.vision.models.weights import load_network, load_weights
from snakeclef.workspace import atomic


def explain(folder: Path, photos: Sequence[Path], out: Path) -> None:
    for path in photos:
        if not (check := imaging.check(path)).digest:
            raise InputError(f"{path} is {check.problem}.")
    for member, config, network, locator, names in _networks(folder):
        for number, path in enumerate(photos, 1):
            photo = imaging.decode(path.read_bytes())
            attention = TorchRuntime(config.locator, LocatorPass([locator])).map_of(photo, "whole") if locator else None
            pixels = cut_views(photo, config, ["zoom" if locator else "centre"], attention)[0, ..., :3]
            seen = look(network, pixels, config.model)
            title = f"{path.name}: {names[seen.label]} ({seen.probability:.0%}, without priors)"
            # Numbered, since photos from several folders may share a name.
            sheet = out / f"{number:03d}-{path.stem}{member and '-'}{member}.png"
            with atomic(sheet) as draft:
                draw_sheet(pixels, seen, title).save(draft, "PNG")
            say(f"{title} -> {sheet}")


def _networks(folder: Path) -> Iterator[tuple[str, MemberConfig, Network, Network | None, list[str]]]:
    """One of each member, with the member's name if there are several, its locator if it zooms, and the classes."""
    device = join_world().device
    if (folder / DESCRIPTION).exists():
        if (bundle := Bundle.open(folder)).is_onnx:
            raise InputError(f"{folder} holds ONNX graphs, and Grad-CAM needs torch. Export it without --onnx.")
        species = bundle.species["name"].tolist()
        members = {name: (config, place) for name, config, place in bundle.networks}
        for name, (config, place) in members.items():
            network, locator = load_network(config, bundle.classes.tolist(), place, device), None
            if _zooms(config):
                locator = load_network(config.locator, LOCATOR_CLASSES, folder / config.tta.locator, device)
            yield name if len(members) > 1 else "", config, network, locator, species
        return
    stored = weights_artifact(folder)
    if stored.state() == "not made":
        raise InputError(f"{folder} holds no trained model. Name an exported folder, or one in runs/models.")
    manifest = stored.manifest()
    config, names = MemberConfig.model_validate(manifest["settings"]), manifest["class_names"]
    weights = load_weights(stored.files[0], list(names))
    locator = create_locator(config, device) if _zooms(config) else None
    yield "", config, restore_whole(config, weights, len(names), device), locator, list(names.values())


def _zooms(config: MemberConfig) -> bool:
    return config.tta.view_names[0].startswith("zoom")
