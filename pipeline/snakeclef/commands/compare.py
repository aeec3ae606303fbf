"""The logged experiments side by side, each against the best of those with its data and folds."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from snakeclef.commands.ablate import against_first, gain_text
from snakeclef.config.recipe import LayoutConfig, Recipe
from snakeclef.console import duration, say, some, warn
from snakeclef.errors import InputError
from snakeclef.reporting.experiments import VALIDATION, Experiment, keep_results, read_experiments
from snakeclef.scoring.metrics import class_scores
from snakeclef.tables.scores import read_small_table
from snakeclef.workspace import Workspace

EXTRA_DEFAULTS = LayoutConfig().model_dump(mode="json")


@dataclass(frozen=True)
class Run(Experiment):
    @cached_property
    def validation(self) -> pd.DataFrame | None:
        """fold, class_id and answer, by observation id."""
        try:
            path = self.folder / VALIDATION
            return read_small_table(path).set_index("observation_id") if path.exists() else None
        except InputError as error:
            warn(str(error))
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """By their keys in --set, and `members` for the names of those that ran."""
        settings = self.record["settings"]
        with suppress(ValueError):  # This gives an earlier release's run the settings that came later.
            settings = Recipe.model_validate(settings).model_dump(mode="json")
        members = {
            name: one for name, one in settings["members"].items() if name not in self.record["members_left_out"]
        }
        extra = {
            name: {key: value for key, value in one.items() if value != EXTRA_DEFAULTS.get(key)}
            for name, one in settings.get("extra", {}).items()
        }
        return {"members": sorted(members)} | _flat(settings | {"members": members, "extra": extra})


def compare(workspace: Workspace, numbers: Sequence[int] = ()) -> None:
    if workspace.recipes.is_dir():
        with suppress(InputError), workspace.locked():  # A run that is under way keeps them itself.
            keep_results(workspace)
    runs = [Run(one.number, one.folder, one.record) for one in read_experiments(workspace, name_damaged=True)]
    if not runs:
        raise InputError(f"There is no experiment in {workspace.experiments}. Finish a run, or name its --out.")
    if unknown := set(numbers) - {run.number for run in runs}:
        raise InputError(f"There is no experiment {some(sorted(unknown))}. `snakeclef compare` lists them.")
    runs = [run for run in runs if run.number in numbers or not numbers]
    groups = _comparable_groups([run for run in runs if run.validation is not None])
    for group in groups:
        say(_describe_group(group) + "\n")
    if unscored := [run for run in runs if run.validation is None]:
        rows = [_row(run, {}, unscored[0]) for run in unscored]
        say(f"With no validation predictions, and so not ranked:\n{_as_text(rows)}\n")
    if len(groups) > 1:
        say("The tables differ in their photos, labels or validation folds. Do not compare scores between them.")
    say(f"Times include what a run reused. Each run's submission and report are in {workspace.experiments}")


def _comparable_groups(runs: list[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if all(_have_one_split(run, other) for other in group) and len(_shared([*group, run])):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _have_one_split(one: Run, other: Run) -> bool:
    if one.record["split"] and other.record["split"]:
        return bool(one.record["split"] == other.record["split"])
    # 0.1.0 recorded no split, so the folds that both runs validated on must hold the same rows.
    tables = [run.validation[["fold", "class_id"]].sort_index() for run in (one, other) if run.validation is not None]
    ours, theirs = (table[table["fold"].isin(second["fold"])] for table, second in (tables, tables[::-1]))
    names = {run.record["data"] for run in (one, other)} - {None}
    return len(names) < 2 and one.record["training_photos"] == other.record["training_photos"] and ours.equals(theirs)


def _shared(runs: list[Run]) -> pd.DataFrame:
    """The observations that all of them predicted, with the columns (a run's number, its column)."""
    return pd.concat({run.number: run.validation for run in runs}, axis=1, join="inner")


def _describe_group(runs: list[Run]) -> str:
    shared = _shared(runs)
    labels = [shared[runs[0].number, "class_id"], *(shared[run.number, "answer"] for run in runs)]
    # Sorted, so that the resamples do not depend on which runs are listed.
    targets, *answers = pd.factorize(pd.concat(labels), sort=True)[0].reshape(len(labels), -1)
    ranked = sorted(zip(runs, answers, strict=True), key=lambda pair: -class_scores(targets, pair[1])["macro_f1"])
    best, scores = ranked[0][0], against_first(targets, {str(run.number): answer for run, answer in ranked})
    rows = [_row(run, score, best) for (run, _), score in zip(ranked, scores, strict=True)]

    data = next((run.record["data"] for run in runs if run.record["data"]), "Data of an earlier release")
    folds = some(sorted(shared[best.number, "fold"].unique()), 10)
    lines = [
        f"{data}{' (SYNTHETIC)' if best.record['synthetic'] else ''}, with folds.seed={best.settings['folds.seed']}: "
        f"{len(shared):,} validation observations that these runs share, in fold {folds}",
        _as_text(rows),
    ]
    if varied := sorted({key for run in runs for key in _differences(run, best)}):
        lines.append(f"The best, {best.number}, has {_as_flags(best, varied)}")
    return "\n".join(lines)


def _row(run: Run, scores: dict[str, Any], best: Run) -> dict[str, str]:
    own = run.record["validation"] or {}
    row = {"run": str(run.number), "recipe": run.record["recipe"]}
    row["finished"] = run.record["finished"][:16].replace("T", " ")
    row["time"] = duration(sum(run.record["seconds"].values()))
    if scores:
        row["macro F1"], row["accuracy"] = f"{scores['macro_f1']:.3f}", f"{scores['accuracy']:.3f}"
        row["against the best (95%)"] = gain_text(scores["gain"]) or "the best"
    if own and f"{own['macro_f1']:.3f}" != row.get("macro F1"):
        row["macro F1 on all its rows"] = f"{own['macro_f1']:.3f}"
    row |= {f"its {name}": f"{value:.4g}" for name, value in own.get("metrics", {}).items() if value is not None}
    return row | {"settings": _as_flags(run, _differences(run, best))}


def _differences(run: Run, other: Run) -> list[str]:
    """The settings of a member that only one of them has are left out."""
    ours, theirs = run.settings, other.settings
    keys = [key for key in ours | theirs if (key in ours and key in theirs) or key.startswith("extra.")]
    return [key for key in keys if ours.get(key) != theirs.get(key)]


def _as_flags(run: Run, keys: list[str]) -> str:
    return " ".join(
        f"{key}={json.dumps(run.settings.get(key), ensure_ascii=False, separators=(',', ':'))}" for key in keys
    )


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _as_text(rows: list[dict[str, str]]) -> str:
    """Aligned left, with the settings last. pandas would pad every line to the longest list of settings."""
    table = pd.DataFrame(rows).fillna("")
    settings = table.pop("settings")
    table = table.assign(settings=settings) if settings.any() else table
    lines = [list(table.columns), *table.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
