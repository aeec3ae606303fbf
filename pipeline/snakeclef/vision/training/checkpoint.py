"""The state of an unfinished run. It is deleted when the member is finished."""

import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from snakeclef.artifacts import FORMAT, check_format, source_digest
from snakeclef.errors import InputError
from snakeclef.vision.data.batching import Position
from snakeclef.workspace import atomic


@dataclass
class Progress:
    epoch: int = 0
    offset: int = 0
    seconds: float = 0
    metrics: list[dict[str, float]] = field(default_factory=list)
    layer_decay: float | None = None  # as resolved at the start, since it shapes the optimiser's groups
    source: str = field(default_factory=lambda: source_digest(costly=True))

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset)


def save_checkpoint(path: Path, progress: Progress, state: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        torch.save({"format": FORMAT, "progress": asdict(progress), "state": state}, file)


def load_checkpoint(path: Path) -> tuple[Progress, dict[str, Any]]:
    """The tensors are mapped, not read, so a look at the progress is cheap."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise InputError(f"{path} is cut off or damaged. Restore it, or delete it to start this model again.") from None
    check_format(checkpoint["format"], path)
    return Progress(**checkpoint["progress"]), checkpoint["state"]
