"""What each choice is worth, on validation observations. It trains and predicts only what they need."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import FORMAT
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import Context
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.metrics import Tally, bootstrap, class_scores
from snakeclef.scoring.priors import count_observations, subsets
from snakeclef.scoring.tuning import draw_sample
from snakeclef.stages.ensemble import EnsembleStage
from snakeclef.workspace import file_name, set_aside, write_json

PAPERS_FIELDS = ("country", "code", "endemic")
LOSSES = {"cross-entropy": "members.*.loss=cross-entropy", "ELAL": "members.*.loss=elal"}
VIEWS = {"centre": "members.*.views=centre", "ten crops": "members.*.views=ten-crop"}
CLASS_COUNTS = (10, 50, 100, 500)

Row = dict[str, Any]


def ablate(open_with: Callable[[Sequence[str]], Context], variations: Sequence[str] = ()) -> None:
    """`open_with` opens the run with further settings. Each of `variations` is one more, to try on its own."""
    for setting in variations:
        if re.match(r"\s*(folds\.|data\.(?!venom)|(members\.[^.]+|every_member)\.(folds|final_fit)\b)", setting):
            raise InputError(f"--vary {setting} would change which rows are compared. Give it to --set.")
    trained = open_with([]).recipe.trained_members
    shared = [f"members.{name}.folds=[0]" for name, config in trained.items() if not config.folds]
    shared += [f"members.{name}.final_fit=false" for name, config in trained.items() if config.final_fit]
    settings = ["", *([*VIEWS.values(), *LOSSES.values()] if trained else []), *variations]
    contexts = {setting: open_with([*shared, *filter(None, [setting])]) for setting in settings}
    pipelines = {setting: _with_logits(context) for setting, context in contexts.items()}
    runs = {setting: pipeline.ensemble for setting, pipeline in pipelines.items()}
    count, tables = _compare(runs[""], _ablations(runs, variations))

    context, data_name = contexts[""], pipelines[""].prepare.names.name
    path = context.workspace.submissions / f"{context.name}-ablations.json"
    outputs = [output for pipeline in pipelines.values() for output in pipeline.train.outputs]
    folders = {output.folder.relative_to(context.workspace.root).as_posix() for output in outputs}
    facts = {"format": FORMAT, "synthetic": context.is_synthetic, "observations": count, "tables": tables}
    if path.exists() and (earlier := _data_name(path)) != data_name:
        set_aside([path], context.name, earlier)
    write_json(path, facts | {"data": data_name, "models": [{"folder": folder} for folder in sorted(folders)]})
    say(f"\nOn {count:,}{' SYNTHETIC' if context.is_synthetic else ''} validation observations. Gains are over each")
    say("table's first row, with paired 95% intervals, which leave out the chance in training.")
    for title, rows in tables.items():
        say(f"\n{title}\n{_as_text(rows)}")
    say(f"\nThe same tables are in {path}")


def _compare(run: EnsembleStage, predictions: dict[str, dict[str, pd.Series]]) -> tuple[int, dict[str, list[Row]]]:
    """The count of the observations that every variant predicted, and the tables of scores on them."""
    common = pd.concat([row for rows in predictions.values() for row in rows.values()], axis=1, join="inner").index
    if common.empty:
        raise InputError("The members have no validation fold in common. Give them one, such as folds = [0].")
    labels = run.train.drop_duplicates("observation_id").set_index("observation_id")["class_id"]
    targets = run.dataset.classes.get_indexer(pd.Index(labels[common]))
    aligned = {title: {name: rows[name][common].to_numpy() for name in rows} for title, rows in predictions.items()}
    tables = {title: against_first(targets, rows) for title, rows in aligned.items()}
    sizes = run.train["class_id"].value_counts().reindex(run.dataset.classes, fill_value=0).to_numpy()
    contrast = aligned.get("Loss, from the photos alone", aligned["Post-processing"])
    tables["Head and tail classes (the gain is in accuracy)"] = head_and_tail(targets, contrast, sizes)
    return len(common), tables


def _data_name(ablations: Path) -> str:
    try:
        return file_name(json.loads(ablations.read_bytes())["data"])
    except (ValueError, KeyError, TypeError):
        return "earlier"


def _with_logits(context: Context) -> Pipeline:
    pipeline = Pipeline(context)
    pipeline.run(["folds"], quiet=True)
    if not all(job.is_predicted() for job in pipeline.jobs):
        pipeline = Pipeline(replace(context, validation_only=True, flags=(*context.flags, "--validation-only")))
        pipeline.run(["train", "predict"], quiet=True)
    return pipeline


def _ablations(runs: dict[str, EnsembleStage], variations: Sequence[str]) -> dict[str, dict[str, pd.Series]]:
    run = runs[""]
    fields, train = run.fields, run.train
    if run.recipe.priors.fields is None and "code" in fields:
        papers = [field for field in PAPERS_FIELDS if field in train and train[field].nunique() > 1]
        fields = [*papers, *(field for field in fields if field not in PAPERS_FIELDS)]
    tables = {
        "Prior fields": {", ".join(subset) or "none": _predictions(run, subset) for subset in subsets(fields)},
        "Post-processing": {
            "the paper's masks": _predictions(run, kind="masks", frequency_power=None, objective="accuracy"),
            "smoothed, untuned": _predictions(run, tune=False, kind="smoothed"),
            "smoothed, tuned": _predictions(run, tune=True, kind="smoothed"),
        },
    }
    if len(run.members) > 1:
        alone = {f"{name} alone": _predictions(run, only=name) for name in run.members}
        tables["Members"] = {"the ensemble": _predictions(run)} | alone
    compared = {"Views": VIEWS, "Loss": LOSSES} if run.recipe.trained_members else {}
    if any(config.uses_locator for config in run.recipe.trained_members.values()):
        compared["Views"] = VIEWS | {"the recipe's": ""}
    if variations:
        compared["Variations"] = {"the recipe": ""} | {setting: setting for setting in variations}
    for title, rows in compared.items():
        tables[f"{title}, from the photos alone"] = {name: _plain(runs[rows[name]]) for name in rows}
        if title != "Views":
            tables[f"{title}, with post-processing"] = {name: _predictions(runs[rows[name]]) for name in rows}
    return tables


def _plain(run: EnsembleStage) -> pd.Series:
    """The mean of the probabilities. Tuning the power of class frequency would undo what a loss does."""
    return _predictions(run, (), kind="masks", frequency_power=None, objective="accuracy")


def _predictions(run: EnsembleStage, fields: Sequence[str] | None = None, only: str = "", **changes: Any) -> pd.Series:
    """By observation id. `changes` are to [priors] and [decisions]."""
    sections = {"priors": run.recipe.priors, "decisions": run.recipe.decisions}
    recipe = run.recipe.model_copy(update={
        name: section.model_copy(update={key: changes[key] for key in changes.keys() & type(section).model_fields})
        for name, section in sections.items()
    })  # fmt: skip
    run = replace(run, recipe=recipe, fields=run.fields if fields is None else list(fields), validation_only=True)
    if only:
        run = replace(run, members={only: run.members[only]}, jobs=[job for job in run.jobs if job.member == only])
    observations = run.observations(count_observations(run.train, run.fields, run.dataset.ranges))
    if observations.photos.empty:
        return pd.Series(dtype=np.int64)
    post_processing = run.post_processing(draw_sample(observations) if recipe.tunes else None)
    table = combine(observations, post_processing, replace(run.rule, objective=recipe.decisions.objective)).table
    return table[table["members"] == len(run.members)].set_index("observation_id")["prediction"]


def _as_text(rows: list[Row]) -> str:
    if not rows:
        return "none has a validation observation"
    gains = [gain_text(row["gain"]) for row in rows]
    table = pd.DataFrame(rows).assign(gain=gains).set_index("choice").rename_axis(None)
    return table.rename(columns={"macro_f1": "macro F1"}).to_string(float_format="{:.3f}".format)


def gain_text(gain: dict[str, float] | None) -> str:
    return "{value:+.3f} ({low:+.3f} to {high:+.3f})".format(**gain) if gain else ""


def against_first(targets: np.ndarray, choices: Mapping[str, np.ndarray]) -> list[Row]:
    """choices: by name, the predictions [observations]."""
    first, rows = next(iter(choices.values())), list[Row]()
    for name, predictions in choices.items():
        gain = bootstrap(targets, predictions, first)._asdict() if rows else None
        rows.append({"choice": name, **class_scores(targets, predictions), "gain": gain})
    return rows


def head_and_tail(targets: np.ndarray, choices: Mapping[str, np.ndarray], sizes: np.ndarray) -> list[Row]:
    """Accuracy on the most and the least frequent classes. sizes: [classes]."""
    rarest_first, first, rows = np.argsort(sizes, kind="stable"), next(iter(choices.values())), []
    counts = [count for count in CLASS_COUNTS if 2 * count <= len(sizes)] or [len(sizes) // 2]
    for (end, order), count in product([("most", rarest_first[::-1]), ("least", rarest_first)], counts):
        if not (kept := np.isin(targets, order[:count])).any():
            continue
        for place, (name, predictions) in enumerate(choices.items()):
            gain = bootstrap(targets[kept], predictions[kept], first[kept], Tally.accuracy)._asdict() if place else None
            choice, accuracy = f"{count} {end} frequent: {name}", float(np.mean(targets[kept] == predictions[kept]))
            rows.append({"choice": choice, "observations": int(kept.sum()), "accuracy": accuracy, "gain": gain})
    return rows
