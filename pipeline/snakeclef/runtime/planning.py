"""From a recipe's members to the jobs that this data and this machine get."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from snakeclef.config.member import MemberConfig
from snakeclef.config.recipe import Recipe
from snakeclef.errors import InputError
from snakeclef.runtime.context import Context
from snakeclef.runtime.host import has_apple_gpu, has_bf16_cpu, visible_gpus
from snakeclef.runtime.job import FoldJob
from snakeclef.runtime.teacher import Teacher
from snakeclef.tables.dataset import Dataset

PriorsKey = Callable[[int | None], str]  # by the fold that the priors leave out


def left_out_members(recipe: Recipe, dataset: Dataset, added: int) -> dict[str, str]:
    """With the reason for each. added: the count of extra and unlabelled photos."""
    reasons: dict[str, str] = {}
    side = int(dataset.train["short_side"].median())
    for name, config in recipe.trained_members.items():
        if config.min_side and side < config.min_side:
            reasons[name] = f"it is for photos of {config.min_side} px or more (its min_side), and these have {side}"
        elif config.max_side and side > config.max_side:
            reasons[name] = f"it is for photos of up to {config.max_side} px (its max_side), and these have {side}"
        elif config.max_photos and len(dataset.photos) + added > config.max_photos:
            reasons[name] = f"the data has more than {config.max_photos:,} photos (its max_photos)"
        elif config.needs_bf16 and not (has_bf16_cpu() or visible_gpus() or has_apple_gpu()):
            reasons[name] = "it would be three times as slow on this CPU (to run it anyway, set its needs_bf16=false)"
        elif config.start.start_from in reasons:
            reasons[name] = f"it starts from {config.start.start_from}"
    if len(reasons) == len(recipe.members):
        raise InputError(f"Every member is left out: {'; '.join(reasons.values())}.")
    return reasons


def plan_jobs(
    context: Context, dataset: Dataset, labelled: pd.DataFrame, left_out: Collection[str], folds_file: Path
) -> list[FoldJob]:
    """A job for each fold of each trained member, as yet without a teacher."""
    usable = dataset.test[dataset.test["usable"]]
    job = partial(FoldJob, classes=dataset.classes, data=context.data, workspace=context.workspace)
    jobs: dict[tuple[str | None, int | None], FoldJob] = {}
    for name, config in context.recipe.trained_members.items():
        if name in left_out:
            continue
        for fold in _folds_to_train(name, config, labelled["fold"], folds_file):
            start = jobs.get((config.start.start_from, fold))
            jobs[name, fold] = job(name, config, fold, labelled=labelled, test=usable, start=start)
            if context.validation_only or not jobs[name, fold].predicts_test:
                jobs[name, fold] = replace(jobs[name, fold], test=usable[:0])
    return list(jobs.values())


def plan_rounds(
    first: list[FoldJob], rounds: int, unlabelled: pd.DataFrame, priors_key: PriorsKey
) -> list[list[FoldJob]]:
    """The jobs in the order of training: as they are, each round of pseudo-labels, and last the distilled members."""
    planned = [[job for job in first if not job.config.distil]]
    for number in range(1, rounds + 1):
        planned.append(_as_students(planned[0], planned[-1], f"round {number}", unlabelled, priors_key))
    if distilled := [job for job in first if job.config.distil]:
        planned.append(_as_students(distilled, planned[-1], "distilled", unlabelled, priors_key))
    return planned


def _as_students(
    jobs: list[FoldJob], earlier: list[FoldJob], lesson: str, unlabelled: pd.DataFrame, priors_key: PriorsKey
) -> list[FoldJob]:
    """A fold's students learn only from that fold's models, since every other model has seen its labels."""
    teachers: dict[int | None, Teacher] = {}
    students = {(job.member, job.fold): job for job in earlier}
    for job in jobs:
        if (fold := job.fold) not in teachers:
            models = [model for model in earlier if (model.predicts_test if fold is None else model.fold == fold)]
            if not models:
                raise InputError(
                    f"No member can teach {job.name}: each has trained on its validation photos, or is left out. "
                    f"Give members.{job.member}.folds only folds that another member has."
                )
            labelled = job.train[: None if job.config.distil else 0]
            models = [replace(model, test=pd.concat([labelled, unlabelled])) for model in models]
            teachers[fold] = Teacher(lesson, fold, models, labelled, unlabelled, priors_key(fold))
        start = students[job.start.member, fold] if job.start else None
        students[job.member, fold] = replace(job, teacher=teachers[fold], start=start)
    return [students[job.member, job.fold] for job in jobs]


def _folds_to_train(name: str, config: MemberConfig, folds: pd.Series, folds_file: Path) -> list[int | None]:
    """The validation fold of each of the member's models. None trains on all the data."""
    present = sorted(fold for fold in folds.unique().tolist() if fold >= 0)
    wanted = present if config.folds == "all" else sorted(set(config.folds))
    for fold in wanted:
        if fold not in present or (folds == fold).all():
            fault = "has no photos in" if fold not in present else "has no photos outside"
            raise InputError(
                f"members.{name} is validated on fold {fold}, but {folds_file} {fault} it. Its folds are {present}. "
                f"To split anew: --redo folds. To train on everything: --set 'members.{name}.folds=[]'"
            )
    return [*wanted, None] if config.final_fit or not wanted else [*wanted]
