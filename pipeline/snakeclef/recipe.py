"""Defaults, then a recipe, then `--set`."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from snakeclef.errors import InputError
from snakeclef.members import Model, Outside
from snakeclef.settings import Recipe

BUILT_IN = Path(__file__).with_name("recipes")
FILE_SETTINGS = ("file", "weights", "scores", "venom")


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
        _set(tree, key.strip().split("."), _value(text.strip()), override)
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
                members[name] = shared | member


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


def _set(table: Any, keys: list[str], value: Any, override: str) -> None:
    if not isinstance(table, dict):
        raise InputError(
            f"--set {override}: there are no settings below {'.'.join(override.split('.')[: -len(keys)])}."
        )
    if len(keys) == 1:
        table[keys[0]] = value
    elif keys[0] == "*":
        for member in table.values():
            if not isinstance(member, dict) or "scores" not in member or keys[1] in Outside.model_fields:
                _set(member, keys[1:], value, override)
    else:
        _set(table.setdefault(keys[0], {}), keys[1:], value, override)


def _explain(fault: ErrorDetails, tree: dict[str, Any]) -> str:
    section: type[BaseModel] = Recipe
    keys: list[str] = []
    for part in map(str, fault["loc"]):
        if len(keys) == 2 and keys[0] == "members" and section is Recipe:
            section = Outside if part == "Outside" else Model
            continue
        inner = section.model_fields[part].annotation if part in section.model_fields else None
        if part.isidentifier() or keys == ["members"] or fault["type"] == "extra_forbidden":
            keys.append(part)
        if isinstance(inner, type) and issubclass(inner, BaseModel) and keys != ["members", part]:
            section = inner
    key = ".".join(keys)
    if fault["type"] == "extra_forbidden":
        if section is Recipe and keys[-1] in Model.model_fields:
            return f"unknown key {key}. It is a member's setting: members.NAME.{key}, or members.*.{key} for all."
        return f"unknown key {key}.{_suggestion(keys[-1], section.model_fields) or ' See docs/recipes.md.'}"
    if fault["type"] == "missing":
        others = [name for name in tree.get("members", {}) if name not in keys]
        return f"{key} is missing.{_suggestion(keys[1], others) if len(keys) > 1 else ' Add a [members.NAME] table.'}"
    message = fault["msg"].removeprefix("Value error, ")
    if not key:
        return f"{message}."
    return f"{key}: {message}." if isinstance(fault["input"], dict) else f"{key} = {fault['input']!r}: {message}."


def _suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
