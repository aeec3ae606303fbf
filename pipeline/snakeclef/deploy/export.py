"""One folder that predicts as the pipeline does, with no network, data or recipe."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import file_digest, fingerprint
from snakeclef.config.recipe import PseudoLabelsConfig
from snakeclef.console import disk, say, some
from snakeclef.deploy.bundle import (
    CARD,
    COSTS,
    COUNTS,
    DESCRIPTION,
    EXPORT_FORMAT,
    GALLERY,
    LOCATOR_CLASSES,
    inference_settings,
)
from snakeclef.deploy.gallery import write_gallery
from snakeclef.errors import InputError
from snakeclef.pipeline import Pipeline
from snakeclef.reporting.pages import model_card
from snakeclef.runtime.job import LOCAL_FOLDER, FoldJob
from snakeclef.scoring.analysis import least_sure_confidence
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import combine
from snakeclef.scoring.observations import Observations
from snakeclef.scoring.priors import subsets, without_folds
from snakeclef.scoring.tuning import draw_sample
from snakeclef.stages.ensemble import EnsembleStage
from snakeclef.stages.submit import SubmitStage
from snakeclef.tables.scores import read_small_table, write_table
from snakeclef.vision.machine import Machine
from snakeclef.vision.models import backbones
from snakeclef.vision.models.building import CPU, create_locator, restore_whole
from snakeclef.vision.models.weights import load_weights, save_network
from snakeclef.workspace import atomic_folder, size_on_disk, write_json, write_text

ONNX_MODULES = "onnx", "onnxruntime", "onnxscript", "torch.onnx.ops"


def export(pipeline: Pipeline, folder: Path, member: str = "", onnx: bool = False) -> None:
    """One `member` alone gets post-processing, a report and a submission of its own."""
    context = pipeline.context
    if onnx and not all(map(find_spec, ONNX_MODULES)):
        raise InputError('--onnx needs onnx, onnxruntime, onnxscript and torch 2.8 or later: pip install ".[onnx]"')
    if member and member not in context.recipe.members:
        raise InputError(f"--member {member}: the members of {context.name} are {some(context.recipe.members, 20)}.")
    wanted = [member] if member else context.recipe.members
    if external := [name for name in wanted if name not in context.recipe.trained_members]:
        raise InputError(f"members.{external[0]} is only a file of scores. Export a recipe without it.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is there, and an export overwrites nothing. Name a new folder, or delete it.")
    pipeline.run(["folds"], quiet=True)
    # Another pipeline is asked, since a stage keeps its first key, and the stages before it have yet to run.
    if _was_last_run_otherwise(Pipeline(replace(context, redo=())).submit):
        raise InputError(f"{context.name} last ran with other settings or data. Give the same flags, or run first.")
    if member:
        if reason := pipeline.left_out.get(member):
            raise InputError(f"--member {member}: it was left out, since {reason}.")
        pipeline = Pipeline(context := replace(context, name=f"{context.name}-{member}", only=member))
    pipeline.run(["submit"], quiet=True)
    with atomic_folder(folder) as draft, context.workspace.locked():  # It adds to the cache of features.
        _write(pipeline, draft, onnx)
    say(f"Exported {context.name} to {folder} ({disk(size_on_disk(folder))}). Try: snakeclef identify {folder} PHOTO")


def _was_last_run_otherwise(stage: SubmitStage) -> bool:
    if not stage.output.is_intact(stage.files["json"]):
        return False
    stored, ours = json.loads(stage.files["json"].read_bytes())["settings"], stage.recipe.model_dump(mode="json")
    stored = {"extra": {}, "pseudo_labels": PseudoLabelsConfig().model_dump()} | stored
    stored["data"] = ours["data"] | stored["data"]
    for name in stored["members"].keys() & ours["members"].keys():  # An older report lacks the newer settings.
        stored["members"][name] = member = ours["members"][name] | stored["members"][name]
        if "pim" in member and "pim" in ours["members"][name]:
            member["pim"] = ours["members"][name]["pim"] | member["pim"]
    return bool(stored | {"hardware": ours["hardware"]} != ours or stage.output.manifest()["data"] != stage.data_name)


def _write(pipeline: Pipeline, folder: Path, onnx: bool) -> None:
    run, report = pipeline.ensemble, json.loads(pipeline.submit.files["json"].read_bytes())
    classes = run.dataset.names.rename_axis("class_id").reset_index(name="name")
    write_table(folder / COUNTS, without_folds(read_small_table(run.counts.files[0])))
    if run.rule.costs is not None:
        np.save(folder / COSTS, run.rule.costs)
    venomous = run.rule.venomous
    test_jobs = [job for job in run.jobs if job.predicts_test]
    jobs = {name: [job for job in test_jobs if job.member == name] for name in run.members}
    machine = Machine.of(run.recipe.hardware, pipeline.context.stop)
    firsts, weights = [theirs[0] for theirs in jobs.values()], report["decisions"]["weights"]
    members = {name: _write_member(theirs, run.dataset.names.tolist(), folder) for name, theirs in jobs.items()}
    description: dict[str, Any] = {
        "format": EXPORT_FORMAT,
        "members": members,
        "passes": _passes(firsts, members),
        "open_set": write_gallery(firsts, weights, machine, folder / GALLERY),
        "columns": run.recipe.data.model_dump(
            include={"photo_column", "observation_column", "photo_size", "positive_class"}
        ),
        "calibrations": _calibrations(run),
        "submission_header": run.dataset.submission.header,
        "submission_cells": run.dataset.submission.cells._asdict(),
        # The folder is for others to have, so it names none of the user's photos or paths.
        "report": {key: report[key] for key in ("recipe", "synthetic", "held_out", "decisions", "added_photos")}
        | {"data": {key: report["data"][key] for key in ("layout", "train", "class_size")}}
        | {"settings": run.recipe.model_dump(mode="json", include={"priors", "decisions"})},
        "classes": (classes if venomous is None else classes.assign(MIVS=venomous)).to_dict("records"),
    }
    if onnx:
        from snakeclef.deploy.graphs import convert

        description["onnx"] = convert(folder, description, run)
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    description["files"] = {name: path.stat().st_size for name, path in paths.items()}
    description["digests"] = {name: file_digest(path) for name, path in paths.items()}
    write_json(folder / DESCRIPTION, description | {"digest": fingerprint(description)})
    write_text(folder / CARD, model_card(description))


def _write_member(jobs: list[FoldJob], class_names: list[str], folder: Path) -> dict[str, Any]:
    """jobs: those that predict the test photos."""
    name, config, classes = jobs[0].member, jobs[0].config, jobs[0].classes.tolist()
    states = [load_weights(job.weights.files[0], classes) for job in jobs]
    if config.is_linear_probe:  # The mean of linear heads gives the mean of their logits, for one pass of the backbone.
        states = [{key: sum((state[key] for state in states[1:]), states[0][key]) / len(states) for key in states[0]}]
    folders = [f"members/{name}/fold{job.fold}" for job in jobs] if len(states) > 1 else [f"members/{name}"]
    for state, place in zip(states, folders, strict=True):
        network = restore_whole(config, state, len(classes), CPU)
        save_network(network, config, classes, class_names, folder / place)
    settings = inference_settings(config.model_dump(mode="json"))
    if config.model.backbone.startswith(LOCAL_FOLDER):
        settings["backbone"] = Path(config.model.backbone).name
    settings["locator"] = _write_locator(jobs[0], folder) if config.tta.needs_locator(config.tta.view_names) else ""
    licence = jobs[0].weights.manifest().get("licence", "not recorded")
    if settings["locator"]:
        licence += f"; its locator: {backbones.licence(config.locator)}"
    return {"settings": settings, "folders": folders, "licence": licence}


def _passes(jobs: list[FoldJob], members: dict[str, Any]) -> list[dict[str, Any]]:
    """Networks on one frozen backbone that see the same views share its pass. jobs: one of each member."""
    passes: dict[object, dict[str, Any]] = {}
    for job in jobs:
        config = job.config
        for folder in members[job.member]["folders"]:
            key = (config.model, config.tta, job.start_digest) if config.steps.frozen else folder
            shared = passes.setdefault(key, {"folders": [], "own_blocks": 0})
            shared["folders"].append(folder)
            shared["own_blocks"] = max(shared["own_blocks"], config.steps.tuned_blocks)
    return list(passes.values())


def _write_locator(job: FoldJob, folder: Path) -> str:
    """Return its place in the folder. Members share it."""
    place = f"locators/{job.locator_key}"
    save_network(create_locator(job.config, CPU), job.config.locator, LOCATOR_CLASSES, LOCATOR_CLASSES, folder / place)
    return place


def _calibrations(stage: EnsembleStage) -> list[dict[str, Any]]:
    """For each choice of metadata, the smallest first. The last is the pipeline's own."""
    counts = read_small_table(stage.counts.files[0])
    drawn, cases = draw_sample(stage.observations(counts)), []
    for fields in subsets(stage.fields):
        variant = replace(stage, fields=list(fields))
        sample = drawn and replace(drawn, priors=variant.priors_by_fold(counts, drawn.photos))
        cases.append({"fields": fields, "fitted": bool(sample) and stage.recipe.tunes, **_calibration(variant, sample)})
    return cases


def _calibration(stage: EnsembleStage, sample: Observations | None) -> dict[str, Any]:
    decisions = stage.post_processing(sample)
    if sample is None:
        return {"decisions": decisions[-1].as_json(), "sure_from": None, "held_out": None}
    table: pd.DataFrame = combine(sample, decisions, Rule("accuracy")).table
    confidence, right = table["confidence"].to_numpy(), (table["prediction"] == table["label"]).to_numpy()
    sure_from = least_sure_confidence(confidence, right, stage.recipe.decisions.precision)
    sure = float(np.mean(confidence >= (sure_from or np.inf)))
    validation = {"observations": len(table), "accuracy": float(right.mean()), "sure": sure}
    return {"decisions": decisions[-1].as_json(), "sure_from": sure_from, "held_out": validation}
