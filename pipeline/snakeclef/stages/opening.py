"""From the flags to a run: which data, and which recipe."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from snakeclef.recipe import load_recipe, recipe_path
from snakeclef.stages.host import visible_gpus
from snakeclef.stages.run import Run
from snakeclef.stopping import Stop
from snakeclef.tables.finding import holds_anything, survey
from snakeclef.tables.snakeclef import is_full_download
from snakeclef.workspace import Workspace

DEFAULT_DATA = Path("data")
# run_all.sh and our own torchrun pass on when the command began, so that one time limit covers all of it.
STARTED = "SNAKECLEF_STARTED"


def open_run(
    data: Path | None = None, recipe: str | None = None, out: Path = Path(),
    overrides: Sequence[str] = (), redo: Sequence[str] = (),
) -> Run:  # fmt: skip
    path = recipe_path(recipe or default_recipe(data))
    settings = load_recipe(path, overrides)
    workspace = Workspace(out)
    flags = [f"--recipe={path}", f"--out={out}", *(f"--set={override}" for override in overrides)]
    flags += [f"--data={data}"] * (data is not None)
    data = data or (workspace.synthetic if settings.data.synthetic else DEFAULT_DATA)
    limit = settings.hardware.limit_minutes
    stop = Stop(float(os.environ.get(STARTED, time.time())) + 60 * limit) if limit else Stop()
    return Run(path.stem, settings, data, workspace, flags, set(redo), stop)


def default_recipe(data: Path | None) -> str:
    if data is None and not holds_anything(DEFAULT_DATA):
        return "demo"
    if not visible_gpus():
        return "laptop"
    return "paper" if is_full_download(survey(data or DEFAULT_DATA)) else "one-gpu"
