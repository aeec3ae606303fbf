"""Free disk space. A folder is deleted only if we wrote every file in it, in a format that we read."""

import json
import re
import shutil
from pathlib import Path

from snakeclef.artifacts import FORMAT
from snakeclef.console import disk, say, some
from snakeclef.errors import InputError
from snakeclef.reporting.experiments import keep_results
from snakeclef.workspace import Workspace, size_on_disk

KEY = "[0-9a-f]{16}"
MODEL_NAME = r"\w[\w-]*-(?:all|fold\d+)-[0-9a-f]{10}"
MODEL, MANIFEST = f"models/{MODEL_NAME}", r"manifest\.(json|redo)"
# The paths of our files below runs/, one level of folders down.
OUR_FILES = (
    rf"cache/(features-{KEY}/({KEY}\.npy|time\.json)|shrunk-\d+-{KEY}/\d+\.arrow|digests/{KEY})",
    rf"{MODEL}/((weights|first-head)\.(safetensors|{MANIFEST})|checkpoint\.pt|metrics\.jsonl)",
    rf"{MODEL}/(targets\.(parquet|{MANIFEST})|start\.digest|features/{KEY}\.npy|out-of-memory/{KEY})",
    rf"{MODEL}/events\.out\.tfevents\.\d+",
    rf"{MODEL}/scores-\w+/(logits[\w-]*|guesses|\.?views[\w-]*/\d+)\.(parquet|{MANIFEST})",
    rf"recipes/[^/]+/(recipe\.json|\w+\.{MANIFEST}|(priors|test|held_out|suspects)\.parquet)",
    rf"audits/[^/]+/(audit(\.manifest)?\.json|problems\.csv|\w+-{KEY}\.parquet)",
    r"synthetic/(SnakeCLEF2022-.+|answers\.csv)",
    r".+/\.([^/]+\.(partial|digest)|DS_Store)",
)


def clean(workspace: Workspace, unused: bool = False, everything: bool = False) -> None:
    if not workspace.runs.is_dir():
        say(f"There is no {workspace.runs} to clean.")
        return
    with workspace.locked():
        models = sorted(workspace.models.glob("*"))
        used, damaged = _used_models(workspace)
        if damaged and unused and not everything:
            raise InputError(
                f"{damaged[0]} is damaged, so the models that it uses are not known, and nothing is deleted. "
                "Run its recipe again, or delete the file."
            )
        orphans = [folder for folder in models if folder.name not in used]
        chosen = sorted(workspace.cache.glob("*"))
        if everything:
            keep_results(workspace)  # An earlier release's validation predictions are only in runs/.
            chosen += [*models, *workspace.recipes.glob("*"), *workspace.audits.glob("*"), workspace.synthetic]
        elif unused:
            chosen += orphans
        doomed = [folder for folder in chosen if _is_ours(folder, workspace)]
        for folder in doomed:
            say(f"Deleting {folder} ({disk(size_on_disk(folder))})")
            shutil.rmtree(folder)
        if not doomed:
            say("Nothing to delete.")
        if strangers := [path for path in chosen if path.exists()]:
            say(f"Kept what this snakeclef did not write, or cannot read, with its folder: {some(strangers)}")
        if not (unused or everything or damaged) and orphans:
            size = disk(sum(map(size_on_disk, orphans)))
            say(f"Kept {len(orphans)} models ({size}) that no report or recipe uses. clean --unused deletes them.")


def _used_models(workspace: Workspace) -> tuple[set[str], list[Path]]:
    """The model folders that a latest run, a report or a recipe file names, and the records that cannot be read."""
    reports = sorted(workspace.submissions.glob("*.json"))
    runs = sorted(workspace.recipes.glob("*/recipe.json"))
    patterns = "*.toml", "*/*.toml"
    recipes = [path for folder in (workspace.root, Path()) for pattern in patterns for path in folder.glob(pattern)]
    texts = [path.read_text(errors="replace") for path in (*runs, *reports, *recipes) if path.is_file()]
    ours = [*runs, *(path for path in reports if path.with_suffix(".html").exists())]
    used = {name for text in texts for name in re.findall(MODEL_NAME, text)}
    return used, [path for path in ours if _format(path) is None]


def _is_ours(folder: Path, workspace: Workspace) -> bool:
    if not folder.is_dir() or folder.is_symlink():
        return False
    files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    if not all(re.fullmatch("|".join(OUR_FILES), path.relative_to(workspace.runs).as_posix()) for path in files):
        return False
    formats = {_format(path) for path in files if path.name.endswith((".manifest.json", "recipe.json"))}
    return formats <= {FORMAT, None} and _has_readable_checkpoint(folder)


def _format(path: Path) -> object:
    """None for a damaged file."""
    try:
        return json.loads(path.read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        return None


def _has_readable_checkpoint(folder: Path) -> bool:
    """An unfinished model has no manifest, so only its checkpoint tells its format. True where there is none."""
    if not (folder / "checkpoint.pt").exists():
        return True
    from snakeclef.vision.training.checkpoint import load_checkpoint

    try:
        load_checkpoint(folder / "checkpoint.pt")
    except InputError:
        return False
    return True
