"""Find tables and photo roots wherever a download put them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from snakeclef.errors import InputError

ARCHIVES = (".zip", ".gz", ".tgz", ".tar")
DEPTH = 5
PATHS_TRIED = 200
SIZE_PREFERENCE = {
    "large": ("large", "medium", "small"),
    "medium": ("medium", "large", "small"),
    "small": ("small", "medium", "large"),
}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def holds_anything(folder: Path) -> bool:
    return folder.is_dir() and any(not is_clutter(name) for name in os.listdir(folder))


@dataclass(frozen=True)
class Survey:
    """The upper levels of a data folder, nearest first."""

    folder: Path
    folders: list[Path]
    files: list[Path]  # tables and archives

    def table(self, name: str) -> Path | None:
        return next((file for file in self.files if file.name.lower() == name.lower()), None)

    def unpack_hint(self) -> str:
        archives = [file for file in self.files if file.suffix.lower() in ARCHIVES]
        return (
            f"Unpack {archives[0].name} first." if archives else "Finish the download, or name its folder with --data."
        )

    def photo_root(self, paths: pd.Series, photo_size: str) -> Path | None:
        """The folder under which the table's paths exist. Of several whole sizes, the one nearest `photo_size`."""
        tried = paths.iloc[:: max(1, len(paths) // PATHS_TRIED)].tolist()
        hits = {root: sum(os.path.isfile(f"{root}/{path}") for path in tried) for root in self.folders}
        best = max(hits.values())
        whole = [root for root in self.folders if hits[root] >= max(1, 0.97 * best)]

        def preference(root: Path) -> list[bool]:
            name = str(root.relative_to(self.folder)).lower()
            return [f"{size}_size" not in name for size in SIZE_PREFERENCE[photo_size]]

        return min(whole, key=preference, default=None)


def survey(folder: Path) -> Survey:
    if not holds_anything(folder):
        state = "is empty" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {state}. Unpack the download there, or name its folder with --data.")
    folders, files = [], []
    for parent, children, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders.append(here)
        files += [here / n for n in names if n.lower().endswith((".csv", ".txt", *ARCHIVES)) and not is_clutter(n)]
        # Below a year's folder lie a thousand folders of photos, and no table or root.
        is_year = here != folder and re.fullmatch(r"\d{4}", here.name) and not any("CLEF" in name for name in children)
        go_on = len(here.parts) - len(folder.parts) < DEPTH and not (is_year and len(children) > 5)
        children[:] = [child for child in children if go_on and not is_clutter(child)]

    def nearest(path: Path) -> tuple[int, Path]:
        return len(path.parts), path

    return Survey(folder, sorted(folders, key=nearest), sorted(files, key=nearest))
