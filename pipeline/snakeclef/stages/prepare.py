"""Stage 1: find the data, check every photo once, and audit it."""

import os
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.config.member import ExternalMember
from snakeclef.config.recipe import Recipe
from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.runtime.data_names import DataNames
from snakeclef.scoring.decisions import Rule
from snakeclef.tables.audit import audit, describe, list_problems, refuse_too_many_bad_photos
from snakeclef.tables.data_folder import PATHS_TRIED
from snakeclef.tables.dataset import Dataset, table_digest
from snakeclef.tables.extra import AddedPhotos, added_paths
from snakeclef.tables.fields import choose_fields
from snakeclef.tables.layouts import read_dataset
from snakeclef.tables.photo_checks import with_checks, without_checks
from snakeclef.tables.sample import form_for
from snakeclef.tables.species import VENOM, read_costs, read_venom
from snakeclef.tables.submission import write_for_people
from snakeclef.tables.synthetic import write_download
from snakeclef.workspace import Workspace, atomic_folder, write_json


@dataclass(frozen=True)
class PrepareStage:
    recipe_name: str
    recipe: Recipe
    folder: Path
    is_synthetic: bool
    workspace: Workspace
    redo: bool
    read_only: bool

    @cached_property
    def names(self) -> DataNames:
        recipe = self.recipe
        others = [member.scores for member in recipe.members.values() if isinstance(member, ExternalMember)]
        others += filter(None, [recipe.folds.file, *added_paths(recipe, self.folder)])
        listed = read_dataset(self.folder, recipe.data, bool(recipe.trained_members), others)
        form = form_for(listed, recipe.decisions.objective, recipe.data.positive_class)
        return DataNames(self.workspace, replace(listed, submission=form))

    @cached_property
    def settled_recipe(self) -> Recipe:
        """Where the recipe names no objective, a cost matrix or the submission's kind of cell picks it."""
        recipe, usual = self.recipe, self.names.dataset.submission.cells.objective
        objective = "cost" if recipe.data.costs and usual == "macro-f1" else usual
        if recipe.names_objective or objective == recipe.decisions.objective:
            return recipe
        return recipe.model_copy(update={"decisions": recipe.decisions.model_copy(update={"objective": objective})})

    @cached_property
    def dataset(self) -> Dataset:
        """External predictions need no photos. Where there are some, their near-duplicates still shape the folds."""
        listed, needs_photos = self.names.dataset, bool(self.recipe.trained_members)
        sample = listed.train["location"].iloc[:: 1 + len(listed.train) // PATHS_TRIED]
        if not needs_photos and not any(os.path.isfile(listed.folder / path) for path in sample):
            return without_checks(listed)
        may_check = not self.read_only
        checked = with_checks(listed, self.workspace.audits / self.names.name, may_check, may_check and self.redo)
        return checked if needs_photos else replace(checked, photos=checked.photos.assign(usable=True))

    @cached_property
    def added(self) -> AddedPhotos | None:
        if not (self.recipe.extra or self.recipe.pseudo_labels.photos):
            return None
        listed, may_check = AddedPhotos.read(self.recipe, self.dataset, self.prior_fields), not self.read_only
        return listed.checked(self.dataset, self.output.folder, may_check, may_check and self.redo)

    @cached_property
    def unlabelled(self) -> pd.DataFrame:
        """The photos that get pseudo-labels. The test photos are among them only where rounds are asked for."""
        settings, test = self.recipe.pseudo_labels, self.dataset.test
        if self.added and settings.photos:
            return self.added.unlabelled
        if settings.rounds and not test["usable"].any():
            raise InputError("There are no test photos to pseudo-label. Name others: --set pseudo_labels.photos=FOLDER")
        return test[test["usable"]].drop_duplicates("file_path").assign(answer="")[: None if settings.rounds else 0]

    @cached_property
    def prior_fields(self) -> list[str]:
        return choose_fields(self.dataset, self.recipe.priors)

    @cached_property
    def rule(self) -> Rule:
        venom, costs, classes = self.dataset.venom, self.recipe.data.costs, self.dataset.classes
        objective = self.settled_recipe.decisions.objective
        if objective == "venom-cost" and not venom:
            raise InputError(f"The objective venom-cost needs {VENOM} in {self.folder}, or --set data.venom=FILE.")
        if objective == "cost" and not costs:
            raise InputError("The objective cost needs a cost matrix: --set data.costs=FILE.")
        venomous = read_venom(venom, classes) if venom else None
        return Rule(objective, venomous, read_costs(costs, classes) if costs else None)

    @cached_property
    def output(self) -> Artifact:
        dataset, folder = self.dataset, self.workspace.audits / self.names.name
        key = fingerprint(table_digest(dataset.photos), table_digest(dataset.ranges), dataset.notes)
        return Artifact(folder / "audit.manifest.json", key, (folder / "audit.json", folder / "problems.csv"))


def prepare(stage: PrepareStage) -> bool:
    began = time.monotonic()
    if stage.is_synthetic and not stage.folder.exists():
        with atomic_folder(stage.folder) as draft:
            write_download(draft)
    dataset = stage.dataset  # This reads the tables, and decodes each photo that is new or changed.
    stage.names.record(dataset)

    audit_file, problems_file = stage.output.files
    if is_new := stage.redo or not stage.output.is_usable() or stage.output.manifest()["uses"] != dataset.files:
        reading = time.monotonic() - began
        with stage.output.making() as manifest:
            problems = list_problems(dataset)
            facts = audit(dataset, problems) | {"synthetic": stage.is_synthetic}
            write_json(audit_file, facts)
            write_for_people(problems_file, problems)
            manifest |= {"seconds": reading, "uses": dataset.files}
        say(f"Recipe: {stage.recipe_name}")
        if stage.is_synthetic:
            say("The data are SYNTHETIC drawings, made here. For real photos, fill data/ or pass --data.")
        say(describe(facts, dataset, problems, problems_file))

    # A fault that only a late stage would meet is raised now, before the training is paid for.
    refuse_too_many_bad_photos(dataset, stage.recipe.data.max_bad_photos, problems_file)
    _ = stage.prior_fields, stage.rule, dataset.column(stage.recipe.folds.group_by, "folds.group_by")
    for name, member in stage.recipe.members.items():
        if isinstance(member, ExternalMember) and not member.scores.is_file():
            raise InputError(f"members.{name}.scores names {member.scores}, which is not a file.")
    _ = stage.added and stage.added.describe(stage.recipe.data.max_bad_photos), stage.unlabelled
    return is_new
