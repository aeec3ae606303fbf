"""Staleness is computed: each artifact's manifest records what it was made from, and by which source."""

import ast
import hashlib
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from snakeclef.errors import InputError
from snakeclef.workspace import write_json

FORMAT = 1
PACKAGE = Path(__file__).parent
# A larger file is hashed again only when its size or times change, so that a rerun with nothing to do is quick.
REHASH_BYTES = 2**24
# The code behind weights and logits.
COSTLY_CODE = (
    "imaging.py", "config/member.py", "config/pim.py", "stages/train.py", "stages/predict.py", "vision/*.py",
    "vision/data/*.py", "vision/models/*.py", "vision/pim/*.py", "vision/training/*.py",
    "vision/inference/forward.py", "vision/inference/tta.py", "stages/pseudo_labels.py", "scoring/balancing.py",
    "views/*.py",
)  # fmt: skip

State = Literal["up to date", "not made", "inputs changed", "code changed", "to be redone"]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def cached_digest(path: Path, memo: Path) -> str:
    """The digest of the whole file. That of a large one is remembered in the file `memo`."""
    status = path.stat()
    if status.st_size <= REHASH_BYTES:
        return file_digest(path)
    stamp = fingerprint(status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with suppress(OSError, ValueError):
        remembered = json.loads(memo.read_bytes())
        if stamp in remembered:
            return str(remembered[stamp])
    digest = file_digest(path)
    with suppress(OSError):  # The folder may be read-only.
        memo.parent.mkdir(exist_ok=True)
        memo.write_text(json.dumps({stamp: digest}), "utf-8")
    return digest


@cache
def source_digest(costly: bool) -> str:
    """Of the code behind weights and logits (`costly`), or of all the code."""
    if not costly:
        return fingerprint([file_digest(file) for file in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.jinja")])])
    files = [file for pattern in COSTLY_CODE for file in sorted(PACKAGE.glob(pattern))]
    return fingerprint([_syntax(ast.parse(file.read_bytes())) for file in files])


def _syntax(node: object) -> object:
    """The code without its comments, docstrings and formatting. `ast.dump` would differ between Python's versions."""
    if isinstance(node, list):
        return [_syntax(item) for item in node if not (isinstance(item, ast.Expr) and type(item.value) is ast.Constant)]
    if isinstance(node, ast.JoinedStr):  # Python 3.12 adds empty parts to an f-string.
        return _syntax([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        return type(node).__name__, {name: _syntax(value) for name, value in ast.iter_fields(node) if value != []}
    return repr(node)


def check_format(version: object, path: Path, newest: int = FORMAT) -> None:
    if str(version) not in map(str, range(1, newest + 1)):
        raise InputError(f"{path} has format {version}, and this snakeclef reads up to {newest}. Upgrade snakeclef.")


@dataclass(frozen=True)
class Artifact:
    manifest_path: Path
    key: str  # a fingerprint of the inputs and of the settings that they depend on
    files: tuple[Path, ...]
    costly: bool = False

    @property
    def folder(self) -> Path:
        return self.manifest_path.parent

    @property
    def redo_mark(self) -> Path:
        """There from a --redo until the files are renewed, so that an interrupted --redo goes on where it was."""
        return self.manifest_path.with_suffix(".redo")

    def manifest(self) -> dict[str, Any]:
        """The stored manifest, or {} when there is none."""
        try:
            manifest: dict[str, Any] = json.loads(self.manifest_path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        check_format(manifest.get("format"), self.manifest_path)
        return manifest

    def state(self) -> State:
        manifest = self.manifest()
        if not manifest or not all(self.is_intact(file) for file in self.files):
            return "not made"
        if self.redo_mark.exists():
            return "to be redone"
        if manifest["key"] != self.key:
            return "inputs changed"
        return "up to date" if manifest["source"] == source_digest(self.costly) else "code changed"

    def is_intact(self, file: Path) -> bool:
        recorded = self.manifest().get("files", {}).get(self._name(file))
        if not recorded or not file.is_file() or file.stat().st_size != recorded["bytes"]:
            return False
        return bool(self._file_digest(file) == recorded["digest"])

    def is_usable(self) -> bool:
        """An edit to the code reruns what is cheap, and leaves what is costly to the user's --redo."""
        state = self.state()
        return state == "up to date" or (self.costly and state == "code changed")

    def digest(self) -> str:
        """The content's fingerprint, for the keys of what is made from it."""
        return fingerprint([file["digest"] for file in self.manifest().get("files", {}).values()])

    @contextmanager
    def making(self) -> Iterator[dict[str, Any]]:
        """Write the files inside this block. Facts put in the yielded dict join the manifest."""
        started = time.monotonic()
        self.manifest_path.unlink(missing_ok=True)
        facts: dict[str, Any] = {}
        yield facts
        with ThreadPoolExecutor() as pool:
            digests = zip(self.files, pool.map(self._file_digest, self.files), strict=True)
        files = {self._name(file): {"bytes": file.stat().st_size, "digest": digest} for file, digest in digests}
        facts["seconds"] = round(facts.get("seconds", 0) + time.monotonic() - started, 2)
        manifest = {"format": FORMAT, "key": self.key, "source": source_digest(self.costly), "files": files}
        write_json(self.manifest_path, manifest | facts)
        self.redo_mark.unlink(missing_ok=True)

    def _file_digest(self, file: Path) -> str:
        return cached_digest(file, self.manifest_path.with_name(f".{file.name}.digest"))

    def _name(self, file: Path) -> str:
        return Path(os.path.relpath(file, self.folder)).as_posix()
