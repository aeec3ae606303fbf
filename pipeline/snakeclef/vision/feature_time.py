"""What cached features took to compute, so that a run which reuses them does not pass for a quick one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from snakeclef.artifacts import FORMAT
from snakeclef.tables.folds import ALWAYS_TRAINS
from snakeclef.workspace import write_json

TIME = "time.json"


@dataclass
class FeatureTime:
    """In seconds, since the last training step or prediction was stored."""

    spent: float = 0
    # By the backbone's pass and the photos' split and fold, so that models which share features count them once.
    used: dict[str, float] = field(default_factory=dict)

    def add_pass(self, caches: Sequence[Path], photos: int, seconds: float) -> None:
        """caches: the folders that this one pass wrote to."""
        self.spent += seconds
        for cache in caches:
            timed = _read(cache)
            totals = {"photos": timed["photos"] + photos, "seconds": timed["seconds"] + seconds}
            write_json(cache / TIME, {"format": FORMAT, "pass": caches[0].name} | totals)

    def add_use(self, cache: Path, photos: pd.DataFrame) -> None:
        if (timed := _read(cache))["photos"]:
            parts = photos.reindex(columns=["split", "fold"]).fillna({"split": "", "fold": ALWAYS_TRAINS})
            for part, count in (parts["split"] + " " + parts["fold"].astype(int).astype(str)).value_counts().items():
                self.used[f"{timed['pass']} {part}"] = round(count * timed["seconds"] / timed["photos"], 3)

    def take(self) -> dict[str, Any]:
        """For a manifest. The count starts again."""
        facts = {"features": {"spent": round(self.spent, 3), "used": self.used}} if self.used else {}
        self.spent, self.used = 0, {}
        return facts


def _read(cache: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((cache / TIME).read_bytes()))
    except (OSError, ValueError):
        return {"photos": 0, "seconds": 0}
