"""A stock timm model, with its weights loaded strictly."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import timm
from safetensors import SafetensorError
from torch import Tensor, nn

from snakeclef.config.member import MemberConfig
from snakeclef.console import some
from snakeclef.errors import InputError

HEAD_STD = 2e-5
SHAPING = ("img_size", "global_pool")
# What a checkpoint may have and we do not use: its classifier, its last norm, and MAE's decoder.
SPARE_KEYS = ("head", "fc.", "classifier", "norm.", "fc_norm.", "attn_pool.", "decoder", "mask_token")


def create_backbone(config: MemberConfig, classes: int, load: bool) -> Any:
    """With `load`, the published or local weights, at `model.size`. The classifier always starts near zero."""
    _check_name(config.model.backbone)
    options: dict[str, Any] = {
        "num_classes": classes,
        "pretrained": load and (config.start.pretrained or bool(config.start.weights)),
    }
    if config.model.pool == "mean":
        options["global_pool"] = "avg"
    if config.training.drop_path:
        options["drop_path_rate"] = config.training.drop_path
    if config.start.weights:
        # As an overlay, the file takes the hub's route through timm, which resizes the position embedding.
        options["pretrained_cfg_overlay"] = {
            "file": str(config.start.weights),
            "custom_load": config.start.weights.suffix == ".npz",
        }

    source = config.start.weights or config.model.backbone
    try:
        with _watching_loads() as (missing, unexpected):
            backbone = _create(config, options)
    except TypeError as error:
        raise InputError(f"{config.model.backbone} does not take this member's settings: {error}.") from None
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        cause = (
            " ".join(str(error).split())[:200]
            if config.start.weights or isinstance(error, RuntimeError)
            else "no download"
        )
        if config.start.weights:
            raise InputError(f"Cannot load {source} into {config.model.backbone}: {cause}") from None
        raise InputError(
            f"Cannot get the weights of {source} ({cause}). Check the network and the name, "
            "or fetch them elsewhere and give the member weights = FILE."
        ) from None

    classifiers = classifier_layers(backbone)
    fresh = tuple(f"{name}." for name, module in backbone.named_modules() if module in classifiers)
    fresh += ("fc_norm.",) * (config.model.pool == "mean")
    if absent := [key for key in missing if not key.startswith(fresh)]:
        raise InputError(
            f"{source} lacks weights that {config.model.backbone} needs: {some(absent, 3)}. Check the file."
        )
    if config.start.weights and (extra := [key for key in unexpected if not key.startswith(SPARE_KEYS)]):
        raise InputError(f"{source} is for another model than {config.model.backbone}: it also has {some(extra, 3)}.")
    for classifier in classifiers:
        if isinstance(classifier, nn.Linear | nn.Conv2d):
            nn.init.normal_(classifier.weight, std=HEAD_STD)
            if classifier.bias is not None:
                nn.init.zeros_(classifier.bias)
    return backbone


def licence(config: MemberConfig) -> str:
    """Of the weights that the member starts from, as timm records it."""
    if config.start.weights:
        return f"that of {config.start.weights.name}"
    if not config.start.pretrained:
        return "none needed: trained from scratch"
    known = timm.get_pretrained_cfg(config.model.backbone) if timm.is_model(config.model.backbone) else None
    return str((known and known.license) or "not recorded by timm")


def classifier_layers(backbone: Any) -> list[nn.Module]:
    found = backbone.get_classifier()  # a distilled model has two
    return [
        module for classifier in (found if isinstance(found, tuple) else [found]) for module in classifier.modules()
    ]


def _create(config: MemberConfig, options: dict[str, Any]) -> Any:
    sizes: dict[str, Any] = {"img_size": config.model.size}
    if config.training.phases:
        sizes["dynamic_img_size"] = True
    try:
        backbone: Any = timm.create_model(config.model.backbone, **sizes, **options)
    except TypeError as error:
        if "img_size" not in str(error):
            raise
        backbone, sizes = timm.create_model(config.model.backbone, **options), {}  # a ConvNet takes any size
    # What an export must tell timm, to get these shapes again.
    backbone.shaping_arguments = {key: value for key, value in (sizes | options).items() if key in SHAPING}
    return backbone


def _check_name(name: str) -> None:
    if ":" not in name and not timm.is_model(name):
        import difflib

        nearest = difflib.get_close_matches(name.split(".")[0], timm.list_models(), n=1)
        raise InputError(f"timm has no backbone {name!r}." + "".join(f" Did you mean {near}?" for near in nearest))


@contextmanager
def _watching_loads() -> Iterator[tuple[list[str], list[str]]]:
    """With a new head timm loads loosely, and tells only its log. This collects what it missed and what it left."""
    missing: list[str] = []
    unexpected: list[str] = []
    load = nn.Module.load_state_dict

    def watched(module: nn.Module, state: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        result = load(module, state, strict=False, assign=assign)
        missing.extend(result.missing_keys)
        unexpected.extend(result.unexpected_keys)
        return result

    quiet = mock.patch.object(logging.getLogger("timm.models._builder"), "disabled", True)
    with mock.patch.object(nn.Module, "load_state_dict", watched), quiet:
        yield missing, unexpected
