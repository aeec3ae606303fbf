"""Find tables and photo roots wherever a download put them."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd

from snakeclef.errors import InputError
from snakeclef.imaging import looks_like_a_photo
from snakeclef.tables.csv_reader import MAX_ROWS

ARCHIVES = (".zip", ".gz", ".tgz", ".tar")
PHOTO_ENDINGS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "heic", "heif", "avif", "tif", "tiff", "bmp", "gif"}
PHOTO_ENDINGS |= {"ppm", "pgm", "pbm", "pnm", "jp2", "j2k"}
PHOTO_FILE = rf"\.(?:{'|'.join(sorted(PHOTO_ENDINGS))})\b"
TABLE_ENDINGS = {"csv", "tsv", "txt", "json", "jsonl", "parquet"}
UNREAD_ENDINGS = {"xls", "xlsx", "ods", "mat"}
# Not worth opening. A file with any other ending is a photo if its first bytes say so.
OTHER_ENDINGS = {"xml", "xmp", "aae", "md", "toml", "cr2", "nef", "arw", "dng"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation"), "val")
# Such photos are not for training, but the word does not say whether they are for validation or for the test.
HELD_OUT = r"(?i)(?<![a-z])(h[eo]ld[\W_]?out|eval(uation)?|dev|unseen|private|query)(set)?(?![a-z])"
DEPTH = 5
PATHS_TRIED = 200
SIDES = {"small": 224, "medium": 500, "large": 10_000, "full": 20_000, "original": 20_000}
SIZE = re.compile(rf"(?<![a-z\d])(?:(\d{{2,4}})(?:px?|x\d+)|({'|'.join(SIDES)})(?:size)?)(?![a-z\d])", re.IGNORECASE)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


@cache
def split_of(folder_name: str) -> str | None:
    """`Train`, `training_set` and `seg_train` are all train."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", folder_name)
    splits = {SPLIT_NAMES.get(word.lower().removesuffix("set")) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


@cache
def size_preference(folder: str, photo_size: str) -> tuple[bool, int]:
    """The least is the best: the smallest size that is large enough, or else the largest. `500p` is medium."""
    pixels, word = ([("0", ""), *SIZE.findall(folder)])[-1]
    side = SIDES[word.lower()] if word else int(pixels)
    return side < SIDES[photo_size], abs(side - SIDES[photo_size])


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

    def without(self, names: Collection[str]) -> "Survey":
        """names: files and folders, as paths from the folder."""
        named = [self.folder / name for name in names]
        lists = self.folders, self.files
        folders, files = ([path for path in paths if not any(map(path.is_relative_to, named))] for paths in lists)
        return replace(self, folders=folders, files=files)

    def unpack_hint(self) -> str:
        archive = next((file.name for file in self.files if file.suffix.lower() in ARCHIVES), None)
        return f"Unpack {archive} first." if archive else "Finish the download, or name its folder with --data."

    def photo_root(self, paths: pd.Series, photo_size: str) -> Path | None:
        """The folder under which the table's paths exist. Of several whole sizes, the one nearest `photo_size`."""
        tried = paths.iloc[:: max(1, len(paths) // PATHS_TRIED)].tolist()
        hits = {root: sum(os.path.isfile(os.path.join(root, path)) for path in tried) for root in self.folders}
        best = max(hits.values())
        whole = [root for root in self.folders if hits[root] >= max(1, 0.97 * best)]
        sizes = {root: size_preference(str(root.relative_to(self.folder)).lower(), photo_size) for root in whole}
        return min(sizes, key=sizes.__getitem__, default=None)


def survey(folder: Path) -> Survey:
    if not holds_anything(folder):
        state = "is empty" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {state}. Unpack the download there, or name its folder with --data.")
    folders, files = [], []
    for parent, children, names in _walk(folder):
        here = Path(parent)
        folders.append(here)
        files += [here / n for n in names if n.lower().endswith((".csv", ".tsv", ".txt", *ARCHIVES))]
        # Below a year's folder lie a thousand folders of photos, and no table or root.
        is_year = here != folder and re.fullmatch(r"\d{4}", here.name) and not any("CLEF" in name for name in children)
        if len(here.parts) - len(folder.parts) >= DEPTH or (is_year and len(children) > 5):
            children.clear()

    def nearest(path: Path) -> tuple[int, Path]:
        return len(path.parts), path

    return Survey(folder, sorted(folders, key=nearest), sorted(files, key=nearest))


def names_inside(folder: Path, paths: Iterable[Path]) -> list[str]:
    """Those of the paths that lie in the folder, as paths from it. A link lies where it is, and where it leads."""
    names = []
    for path in paths:
        for form in (Path(os.path.abspath(path)), path.resolve()):
            above = [parent for parent in form.parents if parent.resolve() == folder.resolve()]
            names += [form.relative_to(parent).as_posix() for parent in above[:1]]
    return list(dict.fromkeys(names))


def outside(paths: list[str], named: Collection[str]) -> list[str]:
    folders = tuple(f"{name}/" for name in named)
    return [path for path in paths if path not in named and not path.startswith(folders)] if named else paths


def list_photos(folder: Path) -> list[str]:
    return list_files(folder)[0]


def list_files(folder: Path) -> tuple[list[str], list[str]]:
    """Every photo under `folder`, and every file that may be a table, relative to it."""
    photos: list[str] = []
    tables: list[str] = []
    for parent, _, names in _walk(folder):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        for name in names:
            ending = name.rpartition(".")[2].lower()
            is_packed = ending in ("zip", "gz") and Path(Path(name).stem).suffix[1:].lower() in TABLE_ENDINGS
            if ending in TABLE_ENDINGS or ending in UNREAD_ENDINGS or is_packed:
                tables.append(prefix + name)
            elif ending in PHOTO_ENDINGS or (ending not in OTHER_ENDINGS and looks_like_a_photo(Path(parent, name))):
                photos.append(prefix + name)
        if len(photos) > MAX_ROWS:
            raise InputError(f"{folder} holds more than the limit of {MAX_ROWS:,} photos. Name a folder below it.")
    if garbled := next((path for path in photos if not path.isascii() and re.search("[\udc80-\udcff]", path)), None):
        raise InputError(f"{folder}: the name {garbled!a} is not UTF-8. Rename it, or unpack the archive again.")
    return sorted(photos), sorted(tables)


def _walk(folder: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Without clutter, our own output, or links that lead back up."""
    for parent, children, names in os.walk(folder, followlinks=True):
        is_our_output = os.path.exists(f"{parent}/runs/.lock")
        real = Path(parent).resolve()
        children[:] = [
            child
            for child in children
            if not is_clutter(child)
            and not (is_our_output and child in ("runs", "folds", "submissions"))
            and not (os.path.islink(f"{parent}/{child}") and real.is_relative_to(Path(parent, child).resolve()))
        ]
        yield parent, children, [name for name in names if not is_clutter(name)]
