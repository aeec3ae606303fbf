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
from snakeclef.runtime.host import visible_gpus
from snakeclef.stopping import Stop
from snakeclef.tables.data_folder import holds_anything, survey
from snakeclef.tables.layouts.snakeclef import is_full_download
from snakeclef.workspace import Location, Workspace

DEFAULT_DATA = Path("data")
STAGE_NAMES = ("prepare", "folds", "train", "predict", "priors", "ensemble", "submit")
GPU_STAGES = ("train", "predict")
# run_all.sh and our own torchrun pass on when the command began, so that one time limit covers all of it.
STARTED = "SNAKECLEF_STARTED"


@dataclass(frozen=True)
class Context:
    name: str  # the recipe's
    recipe: Recipe
    data: Path
    workspace: Workspace
    flags: tuple[str, ...]  # give a torchrun rank this same context
    stop: Stop
    redo: tuple[tuple[str, str], ...] = ()  # a stage, and one member or "" for all
    read_only: bool = False
    validation_only: bool = False  # no test photo is predicted

    @property
    def is_synthetic(self) -> bool:
        return self.data.resolve() == self.workspace.synthetic.resolve()

    def redoes(self, stage: str, member: str = "") -> bool:
        return (stage, "") in self.redo or (stage, member) in self.redo


def open_context(
    data: Location | None = None, recipe: Location | None = None, out: Location = ".",
    overrides: Sequence[str] = (), redo: Sequence[str] = (),
) -> Context:  # fmt: skip
    folder = Path(data) if data else None
    path = recipe_path(str(recipe or default_recipe(folder)))
    settings, workspace = load_recipe(path, overrides), Workspace(Path(out))
    flags = [f"--recipe={path}", f"--out={out}", *(f"--set={override}" for override in overrides)]
    if folder:
        flags.append(f"--data={folder}")
    folder = folder or (workspace.synthetic if settings.data.synthetic else DEFAULT_DATA)
    limit = settings.hardware.limit_minutes
    stop = Stop(float(os.environ.get(STARTED, time.time())) + 60 * limit) if limit else Stop()
    to_redo = tuple(_redo(word, settings) for word in redo)
    return Context(path.stem, settings, folder, workspace, tuple(flags), stop, to_redo)


def default_recipe(data: Path | None) -> str:
    if data is None and not holds_anything(DEFAULT_DATA):
        return "demo"
    if not visible_gpus():
        return "laptop"
    return "paper" if is_full_download(survey(data or DEFAULT_DATA)) else "one-gpu"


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
