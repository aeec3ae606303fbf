"""A sheet for each photo that shows where a trained model looks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from snakeclef import imaging
from snakeclef.config.member import MemberConfig
from snakeclef.console import say
from snakeclef.deploy.bundle import DESCRIPTION, Bundle
from snakeclef.deploy.predictor import exported_networks
from snakeclef.errors import InputError
from snakeclef.runtime.job import weights_artifact
from snakeclef.vision.data.views import cut_views
from snakeclef.vision.distributed import join_world
from snakeclef.vision.inference.exported import TorchRuntime
from snakeclef.vision.inference.grad_cam import draw_sheet, look
from snakeclef.vision.models.building import create_locator, restore_whole
from snakeclef.vision.models.network import Network
from snakeclef.vision.models.shared_pass import LocatorPass
from snakeclef.vision.models.weights import load_network, load_weights
from snakeclef.workspace import atomic


def explain(folder: Path, photos: Sequence[Path], out: Path) -> None:
    for path in photos:
        if not (check := imaging.check(path)).digest:
            raise InputError(f"{path} is {check.problem}.")
    for member, config, network, locator, names in _networks(folder):
        for number, path in enumerate(photos, 1):
            photo = imaging.decode(path.read_bytes())
            attention = locator.map_of(photo, "whole") if locator else None
            pixels = cut_views(photo, config, ["zoom" if locator else "centre"], attention)[0, ..., :3]
            seen = look(network, pixels, config.model)
            title = f"{path.name}: {names[seen.label]} ({seen.probability:.0%}, without priors)"
            # Numbered, since photos from several folders may share a name.
            sheet = out / f"{number:03d}-{path.stem}{member and '-'}{member}.png"
            with atomic(sheet) as draft:
                draw_sheet(pixels, seen, title).save(draft, "PNG")
            say(f"{title} -> {sheet}")


def _networks(folder: Path) -> Iterator[tuple[str, MemberConfig, Network, TorchRuntime | None, list[str]]]:
    """One of each member, with the member's name if there are several, its locator if it zooms, and the classes."""
    if (folder / DESCRIPTION).exists():
        bundle = Bundle.open(folder)
        species = bundle.species["name"].tolist()
        members = {name: (config, place) for name, config, place in bundle.networks}
        locators = {entry.config.tta.locator: entry.locator for entry in exported_networks(bundle)}
        for name, (config, place) in members.items():
            network = load_network(config, bundle.classes.tolist(), place, join_world().device)
            entry = locators[config.tta.locator] if _zooms(config) else None
            yield name if len(members) > 1 else "", config, network, entry.runtime if entry else None, species
        return
    stored = weights_artifact(folder)
    if stored.state() == "not made":
        raise InputError(f"{folder} holds no trained model. Name an exported folder, or one in runs/models.")
    manifest = stored.manifest()
    config, names = MemberConfig.model_validate(manifest["settings"]), manifest["class_names"]
    weights = load_weights(stored.files[0], list(names))
    device = join_world().device
    locator = TorchRuntime(config.locator, LocatorPass([create_locator(config, device)])) if _zooms(config) else None
    yield "", config, restore_whole(config, weights, len(names), device), locator, list(names.values())


def _zooms(config: MemberConfig) -> bool:
    return config.tta.view_names[0].startswith("zoom")
