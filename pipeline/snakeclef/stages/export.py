"""One folder that answers as the pipeline does, with no network, data or recipe."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import file_digest, fingerprint
from snakeclef.console import disk, say
from snakeclef.errors import InputError
from snakeclef.members import Outside
from snakeclef.pages.card import model_card
from snakeclef.scoring.ablation import subsets
from snakeclef.scoring.analysis import least_sure_confidence
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.observations import Observations
from snakeclef.scoring.tuning import draw_sample
from snakeclef.settings import Recipe
from snakeclef.stages.evidence import decide, gather, priors_by_fold
from snakeclef.stages.exported import CARD, COUNTS, DESCRIPTION, EXPORT_FORMAT, GALLERY
from snakeclef.stages.familiarity import write_gallery
from snakeclef.stages.job import LOCAL_FOLDER, Job
from snakeclef.stages.run import Run
from snakeclef.stages.sequence import run_stages
from snakeclef.tables.scores import read_small_table
from snakeclef.vision.building import CPU, restore_whole
from snakeclef.vision.exporting import save_network
from snakeclef.vision.weights import load_weights
from snakeclef.workspace import make_folder, size_on_disk, write_json, write_text


def export(run: Run, folder: Path) -> None:
    for name, member in run.recipe.members.items():
        if isinstance(member, Outside):
            raise InputError(
                f"members.{name} is only scores, and cannot answer new photos. Export a recipe without it."
            )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is there already, and an export overwrites nothing. Name a new folder, or delete it."
        )
    run_stages(run, ["folds"], quiet=True)
    if _was_last_run_otherwise(run):
        raise InputError(
            f"{run.name} was last run with other settings or data. Give export the same flags, or run first."
        )
    run_stages(run, ["submit"], quiet=True)
    draft = folder.resolve().with_name(f".{folder.resolve().name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    make_folder(draft)
    try:
        with run.workspace.locked():  # It adds to the cache of features.
            _write(run, draft)
        draft.rename(folder.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    say(f"Exported {run.name} to {folder} ({disk(size_on_disk(folder))}). Try: snakeclef identify {folder} PHOTO")


def _was_last_run_otherwise(run: Run) -> bool:
    if not run.submission.is_intact(run.report_files["json"]):
        return False
    settings = Recipe.model_validate(json.loads(run.report_files["json"].read_bytes())["settings"])
    earlier, ours = (recipe.model_dump(exclude={"hardware"}) for recipe in (settings, run.recipe))
    return earlier != ours or run.submission.manifest()["data"] != run.data_name


def _write(run: Run, folder: Path) -> None:
    report = json.loads(run.report_files["json"].read_bytes())
    classes = run.dataset.names.rename_axis("class_id").reset_index(name="name")
    shutil.copyfile(run.priors.files[0], folder / COUNTS)
    members = {name: _write_member(run, name, folder) for name in run.members}
    firsts = {name: (_test_jobs(run, name)[0], folder / member["folders"][0]) for name, member in members.items()}
    description = {
        "format": EXPORT_FORMAT,
        "members": members,
        "open_set": write_gallery(run, firsts, folder / GALLERY),
        "columns": run.recipe.data.model_dump(include={"photo_column", "observation_column"}),
        "calibrations": _calibrations(run),
        "submission_header": run.dataset.submission.header,
        # The folder is for others to have, so it names none of the user's photos or paths.
        "report": {key: report[key] for key in ("recipe", "synthetic", "held_out", "decisions")}
        | {"data": {key: report["data"][key] for key in ("layout", "train", "class_size")}}
        | {"settings": run.recipe.model_dump(mode="json", include={"priors", "decisions"})},
        "classes": (classes if run.venomous is None else classes.assign(MIVS=run.venomous)).to_dict("records"),
    }
    paths = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    digests = {name: file_digest(path) for name, path in paths.items()}
    description |= {"files": sizes, "digests": digests}
    write_json(folder / DESCRIPTION, description | {"digest": fingerprint(description)})
    write_text(folder / CARD, model_card(description))


def _test_jobs(run: Run, name: str) -> list[Job]:
    """The member's models that predict the test photos."""
    return [job for job in run.jobs if job.member == name and not (job.model.final_fit and job.fold is not None)]


def _write_member(run: Run, name: str, folder: Path) -> dict[str, Any]:
    model, classes = run.recipe.models[name], run.dataset.classes.tolist()
    jobs = _test_jobs(run, name)
    states = [load_weights(job.weights.files[0], classes) for job in jobs]
    if model.fits_head_only:  # The mean of linear heads gives the mean of their logits, for one pass of the backbone.
        states = [{key: sum((state[key] for state in states[1:]), states[0][key]) / len(states) for key in states[0]}]
    folders = [f"members/{name}" + f"/fold{job.fold}" * (len(states) > 1) for job in jobs[: len(states)]]
    for state, place in zip(states, folders, strict=True):
        network = restore_whole(model, state, len(classes), CPU)
        save_network(network, model, classes, run.dataset.names.tolist(), folder / place)
    settings = model.model_dump(mode="json") | {"weights": model.weights and model.weights.name}
    if model.backbone.startswith(LOCAL_FOLDER):
        settings["backbone"] = Path(model.backbone).name
    return {
        "settings": settings,
        "folders": folders,
        "licence": jobs[0].weights.manifest().get("licence", "not recorded"),
    }


def _calibrations(run: Run) -> list[dict[str, Any]]:
    """For each choice of metadata, the smallest first. The last is the pipeline's own."""
    counts = read_small_table(run.priors.files[0])
    drawn, cases = draw_sample(gather(run, counts, run.prior_fields)), []
    for fields in subsets(run.prior_fields):
        sample = drawn and replace(drawn, priors=priors_by_fold(run, counts, fields, drawn.photos))
        cases.append(
            {"fields": fields, "fitted": bool(sample) and run.recipe.tunes, **_calibration(run, sample, list(fields))}
        )
    return cases


def _calibration(run: Run, sample: Observations | None, fields: list[str]) -> dict[str, Any]:
    decisions = decide(run, sample, fields)
    if sample is None:
        return {"decisions": asdict(decisions[-1]), "sure_from": None, "held_out": None}
    table: pd.DataFrame = combine(sample, decisions, Rule("accuracy")).table
    confidence, right = table["confidence"].to_numpy(), (table["guess"] == table["label"]).to_numpy()
    sure_from = least_sure_confidence(confidence, right, run.recipe.decisions.precision)
    sure = float(np.mean(confidence >= (sure_from or np.inf)))
    held_out = {"observations": len(table), "accuracy": float(right.mean()), "sure": sure}
    return {"decisions": asdict(decisions[-1]), "sure_from": sure_from, "held_out": held_out}
