"""Where a run writes, and how: files appear by rename, and one run at a time holds the folder."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from snakeclef.console import say
from snakeclef.errors import InputError

Location = str | os.PathLike[str]


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folds = root / "folds"
        self.submissions = root / "submissions"
        self.experiments = self.submissions / "experiments"
        self.runs = root / "runs"
        self.audits = self.runs / "audits"
        self.models = self.runs / "models"
        self.recipes = self.runs / "recipes"
        self.synthetic = self.runs / "synthetic"
        self.cache = self.runs / "cache"  # It is cheaper to keep than to make again, but never needed.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system's lock dies with its process, and is not passed on to loader workers."""
        from filelock import FileLock, Timeout

        path = self.runs / ".lock"  # It stays, and marks the folder as ours.
        try:
            self.runs.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise InputError(f"Cannot write to {self.root} ({error.strerror}). Name another with --out.") from None
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(path, blocking=False, preserve_lock_file=True))
            except Timeout:
                raise InputError(f"Another run is working in {self.root}. Wait, or name another --out.") from None
            except OSError:
                pass  # Some cluster file systems have no locks.
            yield


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"Cannot make the folder {folder} ({error.strerror}). Name another.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {folder}. Name another folder.")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path, which replaces `path` only once it is whole and on the disk."""
    make_folder(path.parent)
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        with draft.open("r+b") as written:  # Windows flushes only a file that is open for writing.
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """As `atomic`, for a folder that is absent or empty."""
    draft = folder.resolve().with_name(f".{folder.resolve().name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    make_folder(draft)
    try:
        yield draft
        if folder.exists():  # Windows renames nothing onto a folder.
            folder.resolve().rmdir()
        draft.rename(folder.resolve())
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def set_aside(paths: Sequence[Path], stem: str, label: str) -> None:
    """Rename files that begin with `stem` to begin with `stem.label`, with a number if those names are taken."""
    for number in count(1):
        kept_stem = f"{stem}.{label}" if number == 1 else f"{stem}.{label}-{number}"
        kept = {path: path.with_name(kept_stem + path.name.removeprefix(stem)) for path in paths}
        if not any(path.exists() for path in kept.values()):
            break
    for path, new_path in kept.items():
        path.rename(new_path)
        say(f"Kept the earlier {path.name} as {new_path.name}")


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
