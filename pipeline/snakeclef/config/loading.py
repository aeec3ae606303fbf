"""Defaults, then a recipe, then `--set`."""

import difflib
import json
import tomllib
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from snakeclef.config.base import Config
from snakeclef.config.member import ExternalMember, MemberConfig, Phase
from snakeclef.config.pim import PimConfig
from snakeclef.config.recipe import ExtraConfig, Recipe
from snakeclef.errors import InputError

BUILT_IN = Path(__file__).parents[1] / "recipes"
FILE_SETTINGS = ("file", "weights", "scores", "venom", "costs", "path", "photos")
# What other libraries call our settings.
SYNONYMS = {
    "lr": "base_lr", "learning_rate": "base_lr", "wd": "weight_decay", "batch_size": "batch", "bs": "batch",
    "img_size": "size", "image_size": "size", "model": "backbone", "arch": "backbone", "ema": "averaging",
    "tta": "views", "augmentation": "transforms", "num_workers": "workers", "n_splits": "count",
}  # fmt: skip


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def recipe_path(name: str) -> Path:
    if name in built_in_names():
        return BUILT_IN / f"{name}.toml"
    if Path(name).is_file():
        return Path(name)
    raise InputError(
        f"There is no recipe {name!r}.{_suggestion(name, built_in_names())} "
        f"Name a TOML file, or one of {', '.join(built_in_names())}."
    )


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the recipe {path} as UTF-8 TOML: {error}.") from None
    _anchor_files(tree, path.parent)
    _share_settings(tree)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"--set {override}: write KEY=VALUE, such as priors.kind=masks.")
        keys, value = key.strip().split("."), _value(text.strip())
        is_a_path = keys[-1] in FILE_SETTINGS and type(value) in (int, float)  # A folder may be called 2022.
        _override(tree, keys, text.strip() if is_a_path else value, override)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(f"Recipe {path.name}: {_explain(faults[0], tree)}") from None


def as_overrides(settings: Mapping[str, object] | Sequence[str]) -> list[str]:
    """Python's values as `--set` takes them, since torchrun's ranks get them as flags."""
    if not isinstance(settings, Mapping):
        return [settings] if isinstance(settings, str) else list(settings)
    return [f"{key}={_as_toml(value)}" for key, value in settings.items()]


def _as_toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


def _anchor_files(table: dict[str, Any], folder: Path) -> None:
    """A path in a recipe is relative to the recipe."""
    for key, value in table.items():
        if isinstance(value, dict):
            _anchor_files(value, folder)
        elif key in FILE_SETTINGS and isinstance(value, str):
            table[key] = str(folder / Path(value).expanduser())


def _share_settings(tree: dict[str, Any]) -> None:
    """`[every_member]` holds what the trained members have in common."""
    shared, members = tree.get("every_member"), tree.get("members")
    if isinstance(shared, dict) and isinstance(members, dict):
        del tree["every_member"]
        for name, member in members.items():
            if isinstance(member, dict) and "scores" not in member:
                members[name] = deepcopy(shared) | member


def _value(text: str) -> Any:
    if text == "null":  # TOML has no way to unset
        return None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # The shell has eaten the quotes.
        if text.startswith("[") and text.endswith("]"):
            return [_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def _override(tree: dict[str, Any], keys: list[str], value: Any, override: str) -> None:
    members = tree["members"] if isinstance(tree.get("members"), dict) else {}
    if keys[0] == "members" and len(keys) == 2 and value is None:
        if members.pop(keys[1], None) is None:
            raise InputError(f"--set {override}: there is no such member to drop.{_suggestion(keys[1], members)}")
    elif (keys[0] == "every_member" and keys[1:]) or (keys[:2] == ["members", "*"] and keys[2:]):
        below = keys[1:] if keys[0] == "every_member" else keys[2:]
        suits_external = keys[0] == "members" and below[0] in ExternalMember.model_fields
        for member in members.values():
            if not isinstance(member, dict) or "scores" not in member or suits_external:
                _set(member, below, value, override)
    else:
        _set(tree, keys, value, override)


def _set(table: Any, keys: list[str], value: Any, override: str) -> None:
    if not isinstance(table, dict):
        parent = ".".join(override.partition("=")[0].split(".")[: -len(keys)])
        raise InputError(f"--set {override}: there are no settings below {parent}.")
    if len(keys) == 1:
        table[keys[0]] = deepcopy(value)
    else:
        _set(table.setdefault(keys[0], {}), keys[1:], value, override)


def _explain(fault: ErrorDetails, tree: dict[str, Any]) -> str:
    # Pydantic's location also has our groups and the branches of unions, which a recipe does not.
    parts = list(map(str, fault["loc"]))
    keys = [part for place, part in enumerate(parts) if place < 2 or part.isidentifier()]
    if fault["type"] == "extra_forbidden" and keys[-1] != parts[-1]:
        keys.append(parts[-1])
    key = ".".join(keys)
    if fault["type"] == "extra_forbidden":
        known = list(MemberConfig.model_validate({"backbone": ""}).model_dump())
        if len(keys) == 1 and (name := SYNONYMS.get(key, key)) in known:
            return f"unknown key {key}. It is a member's setting: members.NAME.{name}, or members.*.{name} for all."
        inner: dict[str, type[Config]] = {"(external)": ExternalMember, "pim": PimConfig, "phases": Phase}
        if keys[0] == "extra" and keys[1:]:
            known = list(ExtraConfig.model_fields)
        elif keys[0] != "members":
            section: Any = Recipe.model_fields[keys[0]].annotation if keys[1:] else Recipe
            known = list(section.model_fields)
        elif sections := [inner[part] for part in parts[2:-1] if part in inner]:
            known = list(sections[0].model_fields)
        return f"unknown key {key}.{_suggestion(keys[-1], known) or ' See docs/recipes.md.'}"
    if fault["type"] == "missing":
        others = [name for name in tree.get("members", {}) if name not in keys]
        return f"{key} is missing.{_suggestion(keys[1], others) if len(keys) > 1 else ' Add a [members.NAME] table.'}"
    message = fault["msg"].removeprefix("Value error, ")
    if not key:
        return f"{message}."
    return f"{key}: {message}." if isinstance(fault["input"], dict) else f"{key} = {fault['input']!r}: {message}."


def _suggestion(word: str, known: Collection[str]) -> str:
    synonym = SYNONYMS.get(word.lower())
    nearest = [synonym] if synonym in known else difflib.get_close_matches(word.lower(), known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
