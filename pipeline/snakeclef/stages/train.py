"""Stage 3: train every member on its folds."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from snakeclef.artifacts import FORMAT, Artifact
from snakeclef.config.member import ExternalMember
from snakeclef.config.recipe import Recipe
from snakeclef.console import say
from snakeclef.runtime import migration
from snakeclef.runtime.job import FoldJob
from snakeclef.runtime.replaced_pim import say_what_is_replaced
from snakeclef.runtime.teacher import teachers_of
from snakeclef.scoring.sources import open_external
from snakeclef.stages.predict import PredictStage, predict
from snakeclef.stages.pseudo_labels import TeacherPriors, write_targets
from snakeclef.stopping import Stop
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.extra import AddedPhotos
from snakeclef.workspace import write_json

if TYPE_CHECKING:
    from snakeclef.vision.machine import Machine


@dataclass(frozen=True)
class TrainStage:
    rounds: list[list[FoldJob]]  # The jobs after the first round are students of those before.
    priors: TeacherPriors
    added: AddedPhotos | None
    left_out: dict[str, str]
    recipe: Recipe
    dataset: Dataset
    record: Path | None
    stop: Stop

    @property
    def jobs(self) -> list[FoldJob]:
        return [job for jobs in self.rounds for job in jobs]

    @property
    def pending(self) -> list[FoldJob]:
        return [job for job in self.jobs if not job.is_trained()]

    @property
    def outputs(self) -> list[Artifact]:
        """Every round's weights and soft targets."""
        weights = [output for job in self.jobs for output in job.outputs.values()]
        return weights + [teacher.output for teacher in teachers_of(self.jobs)]

    def check_inputs(self) -> None:
        """A fault in external predictions is better met before the training than after."""
        for name, member in self.recipe.members.items() if self.pending else ():
            if isinstance(member, ExternalMember):
                open_external(name, member.scores, self.dataset, self.recipe.data.max_bad_photos)

    def record_models(self) -> None:
        """What each model starts from, and which models and files `clean` must keep."""
        folders = {output.folder: job for job in self.jobs for output in job.outputs.values()}
        for folder, job in folders.items():
            if job.start_files:
                migration.record_start(folder, job.start_digest)
        members = self.recipe.members.values()
        files = [member.scores if isinstance(member, ExternalMember) else member.start.weights for member in members]
        names = list(dict.fromkeys(output.folder.name for output in self.outputs))
        used = {"models": names, "files": [str(path.resolve()) for path in files if path]}
        if self.record:
            write_json(self.record, {"format": FORMAT, "settings": self.recipe.model_dump(mode="json"), **used})


def train(stage: TrainStage) -> None:
    # Imported here, so that a run with nothing to train never waits for torch.
    from snakeclef.vision.machine import Machine

    machine = Machine.of(stage.recipe.hardware, stage.stop)
    for line in stage.added.describe(stage.recipe.data.max_bad_photos) if stage.added else ():
        say(line)
    for member, reason in stage.left_out.items():
        say(f"Left out {member}: {reason}.")
    if len(stage.rounds) > 1:
        say(f"Training has {len(stage.rounds)} passes, each taught by the one before. Each says its own cost.")
    for jobs in stage.rounds:
        # For pseudo-labels and distillation: the models of the round before predict, and that gives soft targets.
        for teacher in teachers_of(jobs):
            predict(PredictStage(teacher.models, stage.recipe.hardware, stage.stop))
            if not machine.world.rank and not teacher.output.is_usable():
                write_targets(teacher, stage.priors)
            machine.world.barrier()
        if pending := [job for job in jobs if job.pending_steps()]:
            _train_jobs(pending, machine)


def _train_jobs(jobs: list[FoldJob], machine: "Machine") -> None:
    from snakeclef.vision.training import cost, dry_run, fine_tune, linear_probe, pim_warm_up, results

    # Each job's steps are those of `MemberConfig.training_steps` that are not done yet.
    plan = [(job, job.pending_steps()) for job in jobs]
    # A dry run of each member finds the micro-batch that fits, and how long everything will take.
    dry_runs = dry_run.of_each_member(plan, machine)
    for job in jobs:
        say_what_is_replaced(job)
    disk_needed = cost.say_cost(plan, dry_runs, machine)

    with machine.stop.listening():
        for job, steps in plan:
            began = time.monotonic()
            for step in steps:
                machine.stop_if_due()
                if step == "cache features":  # One pass of the pretrained backbone serves every fold and member.
                    linear_probe.cache_features(job, machine)
                    continue
                if step == "fit head" and job.config.model.head == "pim":  # The module alone, on a frozen backbone.
                    result: results.StepResult | None = pim_warm_up.warm_up(job, dry_runs[job.member], machine)
                elif step == "fit head":  # Logistic regression on those features.
                    result = linear_probe.fit_head(job, machine)
                elif step == "fine-tune":  # The training loop.
                    result = fine_tune.fine_tune(job, dry_runs[job.member], machine, disk_needed)
                else:  # Logistic regression on the fine-tuned features.
                    result = linear_probe.retrain_classifier(job, machine)
                results.store(result, job, step, time.monotonic() - began, machine)
                del result
                if not job.config.is_linear_probe:  # It has no network to free, and is as quick as a collection.
                    machine.free_memory()
                began = time.monotonic()
