"""What each choice is worth, on held-out observations. It trains and predicts what is missing, and no test photo."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import FORMAT
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.scoring.ablation import Row, compare, head_and_tail, subsets
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.priors import count_observations
from snakeclef.scoring.tuning import draw_sample
from snakeclef.stages.evidence import decide, gather
from snakeclef.stages.run import Run
from snakeclef.stages.sequence import run_stages
from snakeclef.workspace import file_name, set_aside, write_json

PAPERS_FIELDS = ("country", "code", "endemic")
LOSSES = {"cross-entropy": "members.*.loss=cross-entropy", "ELAL": "members.*.loss=elal"}
VIEWS = {"centre": "members.*.views=centre", "ten crops": "members.*.views=ten-crop"}


def ablate(open_with: Callable[[Sequence[str]], Run], variations: Sequence[str] = ()) -> None:
    """`open_with` opens the run with further settings. Each of `variations` is one more, to try on its own."""
    for setting in variations:
        if re.match(r"\s*(folds\.|data\.(?!venom)|members\.[^.]+\.(folds|final_fit)\b)", setting):
            raise InputError(f"--vary {setting} would change which rows are compared. Give it to --set.")
    models = open_with([]).recipe.models
    shared = [f"members.{name}.folds=[0]" for name, model in models.items() if not model.folds]
    shared += [f"members.{name}.final_fit=false" for name, model in models.items() if model.final_fit]
    settings = ["", *([*VIEWS.values(), *LOSSES.values()] if models else []), *variations]
    runs = {setting: open_with([*shared, *filter(None, [setting])]) for setting in settings}
    runs = {setting: _with_logits(run) for setting, run in runs.items()}
    run = runs[""]
    answers = _ablations(runs, variations)

    common = pd.concat([guess for table in answers.values() for guess in table.values()], axis=1, join="inner").index
    if common.empty:
        raise InputError("No observation is held out by every member. Give them a fold in common, such as folds = [0].")
    labels = run.train.drop_duplicates("observation_id").set_index("observation_id")["class_id"]
    truth = run.dataset.classes.get_indexer(pd.Index(labels[common]))
    aligned = {
        title: {name: guess[common].to_numpy() for name, guess in rows.items()} for title, rows in answers.items()
    }
    tables = {title: compare(truth, rows) for title, rows in aligned.items()}
    sizes = run.train["class_id"].value_counts().reindex(run.dataset.classes, fill_value=0).to_numpy()
    contrast = aligned["Loss, from the photos alone" if models else "Decisions"]
    tables["Head and tail classes (the gain is in accuracy)"] = head_and_tail(truth, contrast, sizes)

    path = run.workspace.submissions / f"{run.name}-ablations.json"
    folders = {str(job.folder.relative_to(run.workspace.root)) for variant in runs.values() for job in variant.jobs}
    facts = {"format": FORMAT, "synthetic": run.is_synthetic, "observations": len(common), "tables": tables}
    if path.exists() and (earlier := _data_name(path)) != run.data_name:
        set_aside([path], run.name, earlier)
    write_json(path, facts | {"data": run.data_name, "models": [{"folder": folder} for folder in sorted(folders)]})
    say(f"\nOn {len(common):,} held-out{' SYNTHETIC' * run.is_synthetic} observations. Gains are over each table's")
    say("first row, with paired 95% intervals, which leave out the chance in training.")
    for title, rows in tables.items():
        say(f"\n{title}\n{_as_text(rows)}")
    say(f"\nThe same tables are in {path}")


def _data_name(ablations: Path) -> str:
    try:
        return file_name(json.loads(ablations.read_bytes())["data"])
    except (ValueError, KeyError, TypeError):
        return "earlier"


def _with_logits(run: Run) -> Run:
    run_stages(run, ["folds"], quiet=True)
    if not all(job.is_trained() and job.scores.is_usable() for job in run.jobs):
        run = replace(run, held_out_only=True, flags=[*run.flags, "--held-out-only"])
        run_stages(run, ["train", "predict"], quiet=True)
    return run


def _ablations(runs: dict[str, Run], variations: Sequence[str]) -> dict[str, dict[str, pd.Series]]:
    run = runs[""]
    fields, train = run.prior_fields, run.train
    if run.recipe.priors.fields is None and "code" in fields:
        fields = [field for field in PAPERS_FIELDS if field in train and train[field].nunique() > 1]
    whole = _answers(run)
    tables = {
        "Prior fields": {", ".join(subset) or "none": _answers(run, subset) for subset in subsets(fields)},
        "Decisions": {
            "the paper's masks": _answers(run, kind="masks", frequency_power=None, objective="accuracy"),
            "smoothed, safe values": _answers(run, tune=False, kind="smoothed"),
            "smoothed, fitted": _answers(run, tune=True, kind="smoothed"),
        },
    }
    if len(run.members) > 1:
        tables["Members"] = {"the ensemble": whole} | {
            f"{name} alone": _answers(run, only=name) for name in run.members
        }
    if run.recipe.models:
        tables["Views, from the photos alone"] = {name: _plain(runs[setting]) for name, setting in VIEWS.items()}
        tables["Loss, from the photos alone"] = {name: _plain(runs[setting]) for name, setting in LOSSES.items()}
        tables["Loss, with priors and decisions"] = {name: _answers(runs[setting]) for name, setting in LOSSES.items()}
    if variations:
        varied = {"the recipe": run} | {setting: runs[setting] for setting in variations}
        tables["Variations, from the photos alone"] = {name: _plain(other) for name, other in varied.items()}
        tables["Variations, with priors and decisions"] = {name: _answers(other) for name, other in varied.items()}
    return tables


def _plain(run: Run) -> pd.Series:
    """The mean of the probabilities. Tuning the power of class frequency would undo what a loss does."""
    return _answers(run, (), kind="masks", frequency_power=None, objective="accuracy")


def _answers(run: Run, fields: Sequence[str] | None = None, only: str = "", **changes: Any) -> pd.Series:
    """By observation id. `changes` are to [priors] and [decisions]."""
    fields = run.prior_fields if fields is None else fields
    jobs, run = run.jobs, copy.copy(run)
    run.held_out_only = True
    sections = {"priors": run.recipe.priors, "decisions": run.recipe.decisions}
    run.recipe = run.recipe.model_copy(update={
        name: section.model_copy(update={key: changes[key] for key in changes.keys() & type(section).model_fields})
        for name, section in sections.items()
    })  # fmt: skip
    if only:
        run.members, run.jobs = {only: run.members[only]}, [job for job in jobs if job.member == only]
    observations = gather(run, count_observations(run.train, fields, run.dataset.ranges), fields)
    if observations.photos.empty:
        return pd.Series(dtype=np.int64)
    decisions = decide(run, draw_sample(observations) if run.recipe.tunes else None, fields)
    table = combine(observations, decisions, Rule(run.recipe.decisions.objective, run.venomous)).table
    return table[table["members"] == len(run.members)].set_index("observation_id")["guess"]


def _as_text(rows: list[Row]) -> str:
    if not rows:
        return "none is held out"
    gains = ["{value:+.3f} ({low:+.3f} to {high:+.3f})".format(**row["gain"]) if row["gain"] else "" for row in rows]
    table = pd.DataFrame(rows).assign(gain=gains).set_index("choice").rename_axis(None)
    return table.rename(columns={"macro_f1": "macro F1"}).to_string(float_format="{:.3f}".format)
