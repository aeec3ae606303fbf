"""The seven stages, wired together. A stage's fields are its inputs, and it reruns when its output's key changes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.console import is_first_rank, say
from snakeclef.launch import begin, run_on_every_gpu, wait_for_all_ranks
from snakeclef.reporting.experiments import keep_results
from snakeclef.runtime.context import GPU_STAGES, STAGE_NAMES, Context
from snakeclef.runtime.job import FoldJob
from snakeclef.runtime.planning import left_out_members, plan_jobs, plan_rounds
from snakeclef.runtime.teacher import teachers_of
from snakeclef.scoring.observers import with_parts
from snakeclef.stages.ensemble import EnsembleStage, ensemble
from snakeclef.stages.folds import FoldsStage, folds
from snakeclef.stages.predict import PredictStage, predict
from snakeclef.stages.prepare import PrepareStage, prepare
from snakeclef.stages.priors import PriorsStage, priors
from snakeclef.stages.pseudo_labels import TeacherPriors
from snakeclef.stages.submit import SubmitStage, submit
from snakeclef.stages.train import TrainStage, train
from snakeclef.tables.dataset import Dataset

METHODS: dict[str, Callable[[Any], Any]] = {
    method.__name__: method for method in (prepare, folds, train, predict, priors, ensemble, submit)
}


@dataclass(frozen=True)
class Pipeline:
    """Each stage is put together when it is first asked for, since it reads what the stages before it stored."""

    context: Context

    def run(self, wanted: Sequence[str] = STAGE_NAMES, lock_is_held: bool = False, quiet: bool = False) -> None:
        """A cheap stage before the wanted ones is brought up to date too. Training and prediction never are."""
        context, last = self.context, max(map(STAGE_NAMES.index, wanted))
        with context.workspace.locked() if is_first_rank() and not lock_is_held else nullcontext():
            if not quiet:
                begin(wanted, context)
            for name in STAGE_NAMES[: last + 1]:
                wait_for_all_ranks()
                worked = (name in wanted or name not in GPU_STAGES) and self.run_stage(name)
                if name in wanted and not worked and not quiet:
                    say(f"{name}: nothing to do")
            wait_for_all_ranks()

    def run_stage(self, name: str) -> bool:
        """Return whether it had anything to do."""
        if name == "train" and is_first_rank():
            self.train.record_models()
        if name in GPU_STAGES:
            return run_on_every_gpu(METHODS[name], getattr(self, name), self.context)
        if not is_first_rank() or (name == "folds" and self.context.recipe.folds.file):
            return False
        if name == "prepare":  # Its key is known only once it has checked the photos.
            return prepare(self.prepare)
        if name == "ensemble":
            self.ensemble.check_inputs()
            keep_results(self.context.workspace)  # before their validation predictions are replaced
        if is_stale := self.context.redoes(name) or not getattr(self, name).output.is_usable():
            METHODS[name](getattr(self, name))
        return is_stale

    @cached_property
    def prepare(self) -> PrepareStage:
        context = self.context
        return PrepareStage(
            context.name, context.recipe, context.data, context.is_synthetic, context.workspace,
            redo=context.redoes("prepare") and is_first_rank(), read_only=context.read_only,
        )  # fmt: skip

    @cached_property
    def folds(self) -> FoldsStage:
        return FoldsStage(self.dataset, self.context.recipe.folds, self.prepare.names, self.context.redoes("folds"))

    @cached_property
    def train(self) -> TrainStage:
        record = None if self.context.validation_only else self.results / "recipe.json"
        return TrainStage(
            self.rounds, self.teacher_priors, self.prepare.added, self.left_out, self.context.recipe, self.dataset,
            record, self.context.stop,
        )  # fmt: skip

    @cached_property
    def predict(self) -> PredictStage:
        return PredictStage(self.jobs, self.context.recipe.hardware, self.context.stop)

    @cached_property
    def priors(self) -> PriorsStage:
        dataset, fields = self.dataset, self.prepare.prior_fields
        return PriorsStage(with_parts(self.folds.train, fields), dataset.photos, fields, dataset.ranges, self.results)

    @cached_property
    def ensemble(self) -> EnsembleStage:
        return EnsembleStage(
            self.prepare.settled_recipe, self.members, self.jobs, self.dataset, self.prepare.output.key,
            self.priors.train, self.priors.fields, self.priors.output, self.prepare.rule, self.results,
            self.context.validation_only,
        )  # fmt: skip

    @cached_property
    def submit(self) -> SubmitStage:
        context, predicted = self.context, {job.scores.key for job in self.jobs}
        teaching = (job.scores for teacher in teachers_of(self.train.jobs) for job in teacher.models)
        taught = {scores.key: scores for scores in teaching if scores.key not in predicted}
        outputs = {
            "prepare": [self.prepare.output],
            "folds": [] if context.recipe.folds.file else [self.folds.output],
            "train": [*self.train.outputs, *taught.values()],
            "predict": [job.scores for job in self.jobs],
            "priors": [self.priors.output],
            "ensemble": [self.ensemble.output],
        }
        return SubmitStage(
            context.name, self.prepare.settled_recipe, context.is_synthetic, self.dataset, self.folds.train, self.jobs,
            self.not_predicting, outputs, self.prepare.names.name, context.workspace, self.results,
        )  # fmt: skip

    @property
    def dataset(self) -> Dataset:
        return self.prepare.dataset

    @property
    def results(self) -> Path:
        return self.context.workspace.recipes / self.context.name

    @cached_property
    def left_out(self) -> dict[str, str]:
        added = self.prepare.added
        return left_out_members(self.context.recipe, self.dataset, len(added.photos) if added else 0)

    @property
    def not_predicting(self) -> dict[str, str]:
        """The members outside the ensemble, with the reason for each."""
        only, members = self.context.only, self.context.recipe.members
        return {name: f"only {only} was asked for" for name in members if only and name != only} | self.left_out

    @property
    def members(self) -> dict[str, MemberConfig | ExternalMember]:
        return {name: member for name, member in self.context.recipe.members.items() if name not in self.not_predicting}

    @cached_property
    def jobs(self) -> list[FoldJob]:
        """Those of the ensemble: each member's last."""
        last = {(job.member, job.fold): job for jobs in self.rounds for job in jobs}
        return [job for name in self.members for job in last.values() if job.member == name]

    @cached_property
    def rounds(self) -> list[list[FoldJob]]:
        context, labelled = self.context, self.folds.train
        if added := self.prepare.added:
            labelled = pd.concat([labelled, added.labelled])
        jobs = plan_jobs(context, self.dataset, labelled, self.left_out, self.folds.file)
        rounds = context.recipe.pseudo_labels.rounds
        # A fold's key counts the whole training table, and is the same in every round.
        return plan_rounds(jobs, rounds, self.prepare.unlabelled, cache(self.teacher_priors.key))

    @cached_property
    def teacher_priors(self) -> TeacherPriors:
        prepare, settings = self.prepare, self.context.recipe.priors
        return TeacherPriors(self.folds.train, prepare.unlabelled, prepare.prior_fields, self.dataset.ranges, settings)
