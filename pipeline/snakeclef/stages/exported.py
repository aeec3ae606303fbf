"""An exported folder, as it is read."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from snakeclef.artifacts import check_format
from snakeclef.errors import InputError
from snakeclef.members import Model
from snakeclef.scoring.decisions import Decisions, Rule
from snakeclef.scoring.priors import Prior
from snakeclef.settings import Priors
from snakeclef.tables.scores import read_small_table

DESCRIPTION, COUNTS, CARD = "model.json", "priors.parquet", "README.md"


@dataclass(frozen=True)
class Calibration:
    """What was fitted for one choice of metadata."""

    fields: list[str]
    decisions: Decisions
    sure_from: float | None
    is_fitted: bool


@dataclass(frozen=True)
class Exported:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            description = json.loads((folder / DESCRIPTION).read_bytes())
            check_format(description["format"], folder / DESCRIPTION)
            sizes = description["files"].items()
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{folder} holds no exported model. Make one with: snakeclef export FOLDER") from None
        for name, size in sizes:
            if not (path := folder / name).is_file() or path.stat().st_size != size:
                raise InputError(f"{path} is missing or cut off. Copy the whole folder again.")
        return cls(folder, description)

    @cached_property
    def species(self) -> pd.DataFrame:
        """class_id, name, and MIVS where there was a venom list."""
        return pd.DataFrame(self.description["classes"])

    @cached_property
    def classes(self) -> pd.Index:
        return pd.Index([str(species["class_id"]) for species in self.description["classes"]])

    @cached_property
    def venomous(self) -> np.ndarray | None:
        return self.species["MIVS"].to_numpy(bool) if "MIVS" in self.species else None

    @cached_property
    def models(self) -> list[tuple[str, Model, Path]]:
        """Each network's member, settings and folder."""
        return [
            (name, Model.model_validate(member["settings"]), self.folder / folder)
            for name, member in self.description["members"].items()
            for folder in member["folders"]
        ]

    @property
    def fields(self) -> list[str]:
        return list(self.description["calibrations"][-1]["fields"])

    @property
    def rule(self) -> Rule:
        return Rule(self.description["report"]["settings"]["decisions"]["objective"], self.venomous)

    def calibration(self, given: Collection[str]) -> Calibration:
        """The one for the most fields that are all given."""
        case = [case for case in self.description["calibrations"] if set(case["fields"]) <= set(given)][-1]
        return Calibration(case["fields"], Decisions(**case["decisions"]), case["sure_from"], case["fitted"])

    def prior(self, fields: list[str]) -> Prior:
        settings = Priors.model_validate(self.description["report"]["settings"]["priors"])
        return Prior.fit(read_small_table(self.folder / COUNTS), self.classes, fields, settings)
