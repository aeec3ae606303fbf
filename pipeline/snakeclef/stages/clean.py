"""Free disk space. Folds, submissions and the data are never touched."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from snakeclef.console import disk, say
from snakeclef.workspace import Workspace, size_on_disk


def clean(workspace: Workspace, unused: bool = False, everything: bool = False) -> None:
    if not workspace.runs.is_dir():
        say(f"There is no {workspace.runs} to clean.")
        return
    with workspace.locked():
        used = {
            name for path in workspace.recipes.glob("*/recipe.json") for name in json.loads(path.read_bytes())["models"]
        }
        for path in workspace.submissions.glob("*.json"):
            with suppress(ValueError, KeyError, TypeError):  # not a report of ours
                used |= {Path(model["folder"]).name for model in json.loads(path.read_bytes())["models"]}
        orphans = [folder for folder in sorted(workspace.models.glob("*")) if folder.name not in used]
        doomed = [workspace.cache, *(orphans if unused else [])]
        if everything:
            doomed = [workspace.cache, workspace.models, workspace.recipes, workspace.audits, workspace.synthetic]
        doomed = [folder for folder in doomed if folder.is_dir()]
        for folder in doomed:
            say(f"Deleting {folder} ({disk(size_on_disk(folder))})")
            shutil.rmtree(folder)
        if not doomed:
            say("Nothing to delete.")
        if orphans and not (unused or everything):
            size = disk(sum(map(size_on_disk, orphans)))
            say(f"Kept {len(orphans)} models ({size}) that no report or latest run uses. clean --unused deletes them.")
