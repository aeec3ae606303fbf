"""What the flags ask for: which data, which recipe, and where the results go."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.config.recipe import Recipe
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.runtime.default_recipe import DEFAULT_DATA, Choice, default_recipe
from snakeclef.stopping import Stop
from snakeclef.workspace import Location, Workspace

STAGE_NAMES = ("prepare", "folds", "train", "predict", "priors", "ensemble", "submit")
GPU_STAGES = ("train", "predict")
# run_all.sh and our own torchrun pass on when the command began, so that one time limit covers all of it.
STARTED = "SNAKECLEF_STARTED"
ONE_OF_SEVEN = "SNAKECLEF_ONE_OF_SEVEN"  # run_all.sh sets it for each stage


@dataclass(frozen=True)
class Context:
    name: str  # the recipe's
    recipe: Recipe
    data: Path
    workspace: Workspace
    flags: tuple[str, ...]  # give a torchrun rank this same context
    stop: Stop
    redo: tuple[tuple[str, str], ...] = ()  # a stage, and one member or "" for all
    choice: Choice | None = None  # where no recipe was named
    read_only: bool = False
    validation_only: bool = False  # no test photo is predicted
    only: str = ""  # the one member that predicts

    @property
    def is_synthetic(self) -> bool:
        return self.data.resolve() == self.workspace.synthetic.resolve()

    def redoes(self, stage: str, member: str = "") -> bool:
        return (stage, "") in self.redo or (stage, member) in self.redo


def open_context(
    data: Location | None = None, recipe: Location | None = None, out: Location = ".",
    overrides: Sequence[str] = (), redo: Sequence[str] = (),
) -> Context:  # fmt: skip
    folder, workspace = Path(data) if data else None, Workspace(Path(out))
    choice = None if recipe else default_recipe(folder, workspace)
    path = recipe_path(choice.recipe if choice else str(recipe))
    settings = load_recipe(path, overrides)
    flags = [f"--recipe={path}", f"--out={out}", *(f"--set={override}" for override in overrides)]
    if folder:
        flags.append(f"--data={folder}")
    folder = folder or (workspace.synthetic if settings.data.synthetic else DEFAULT_DATA)
    limit = settings.hardware.limit_minutes
    stop = Stop(float(os.environ.get(STARTED, time.time())) + 60 * limit) if limit else Stop()
    to_redo = tuple(_redo(word, settings) for word in redo)
    return Context(path.stem, settings, folder, workspace, tuple(flags), stop, to_redo, choice)


def _redo(word: str, recipe: Recipe) -> tuple[str, str]:
    if word in STAGE_NAMES:
        return word, ""
    stage, _, member = word.rpartition(":")
    if stage not in ("", *GPU_STAGES) or member not in recipe.trained_members:
        raise InputError(
            f"--redo {word}: there is no such stage or member. Name a stage ({some(STAGE_NAMES, 7)}), or "
            f"train:MEMBER or predict:MEMBER for one of {some(recipe.trained_members, 20) or 'the trained members'}."
        )
    return stage or "train", member
