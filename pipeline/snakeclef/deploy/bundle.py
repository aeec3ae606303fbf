"""An exported folder, as it is read."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from snakeclef.artifacts import check_format, file_digest, fingerprint
from snakeclef.config.member import MemberConfig, ModelConfig, TtaConfig
from snakeclef.config.pim import PimHeadConfig
from snakeclef.config.recipe import DataConfig, PriorsConfig
from snakeclef.errors import InputError
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.open_set import Gallery, Thresholds
from snakeclef.scoring.priors import Prior
from snakeclef.tables.dataset import Cells
from snakeclef.tables.metadata import as_metadata
from snakeclef.tables.queries import Columns
from snakeclef.tables.scores import read_small_table

DESCRIPTION, COUNTS, GALLERY, CARD = "model.json", "priors.parquet", "gallery.npz", "README.md"
COSTS, WEIGHTS, GRAPH = "costs.npy", "model.safetensors", "model.onnx"
EXPORT_FORMAT = 2  # Format 1 has no digests, open_set or columns.
LOCATOR_CLASSES = ["unused"]  # Only its attention is read.
MOST_ZEROS = 0.25


@dataclass(frozen=True)
class Calibration:
    """What was tuned for one choice of metadata."""

    fields: list[str]
    decisions: PostProcessing
    sure_from: float | None
    is_fitted: bool


@dataclass(frozen=True)
class OpenSet:
    network: Path  # the folder of the one whose first view gives the features
    gallery: Gallery
    thresholds: Thresholds


@dataclass(frozen=True)
class Bundle:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        try:
            description = json.loads((folder / DESCRIPTION).read_bytes())
            check_format(description["format"], folder / DESCRIPTION, EXPORT_FORMAT)
            names = list(description["files"])
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{folder} holds no exported model. Make one with: snakeclef export FOLDER") from None
        if description["format"] != 1 and description.pop("digest", "") != fingerprint(description):
            raise InputError(f"{folder / DESCRIPTION} is damaged or edited. Copy the whole folder again.")
        _check_runtime(folder, "onnx" in description)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: _check_file(folder / name, name, description), names))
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
    def networks(self) -> list[tuple[str, MemberConfig, Path]]:
        """Each network's member, settings and folder."""
        return [
            (name, MemberConfig.model_validate(inference_settings(member["settings"])), self.folder / folder)
            for name, member in self.description["members"].items()
            for folder in member["folders"]
        ]

    @property
    def passes(self) -> list[tuple[list[Path], int]]:
        """The folders of the networks that share each pass, and how many last blocks each has of its own."""
        if "passes" not in self.description:
            return [([folder], 0) for _, _, folder in self.networks]
        return [
            ([self.folder / name for name in one["folders"]], one["own_blocks"]) for one in self.description["passes"]
        ]

    @property
    def is_onnx(self) -> bool:
        return "onnx" in self.description

    @property
    def weights_name(self) -> str:
        return f"{GRAPH}.data" if self.is_onnx else WEIGHTS

    @property
    def fields(self) -> list[str]:
        return list(self.description["calibrations"][-1]["fields"])

    @property
    def columns(self) -> Columns:
        named = DataConfig(**self.description.get("columns", {}))
        header = tuple(self.description["submission_header"])
        cells = self.description.get("submission_cells") or {"classes": header[1:] if len(header) > 2 else ()}
        names = self.species["name"].set_axis(self.classes)
        return Columns(header, Cells(**cells | {"classes": tuple(cells["classes"])}), names, self.fields, named)

    @cached_property
    def open_set(self) -> OpenSet | None:
        if not (facts := self.description.get("open_set")):
            return None
        with np.load(self.folder / GALLERY) as arrays:
            gallery = Gallery(**{**arrays, "photos": arrays["photos"].astype(np.float32)})
        network = self.folder / self.description["members"][facts["member"]]["folders"][0]
        return OpenSet(network, gallery, Thresholds(**facts["thresholds"]))

    @property
    def rule(self) -> Rule:
        costs = np.load(self.folder / COSTS) if COSTS in self.description["files"] else None
        return Rule(self.description["report"]["settings"]["decisions"]["objective"], self.venomous, costs)

    def calibration(self, given: Collection[str]) -> Calibration:
        """The one for the most fields that are all given."""
        case = [case for case in self.description["calibrations"] if set(case["fields"]) <= set(given)][-1]
        post_processing = PostProcessing.from_json(case["decisions"])
        return Calibration(case["fields"], post_processing, case["sure_from"], case["fitted"])

    def prior(self, fields: list[str]) -> Prior:
        settings = PriorsConfig.model_validate(self.description["report"]["settings"]["priors"])
        counts = read_small_table(self.folder / COUNTS)
        for field in fields if self.description["format"] == 1 else ():  # Format 1 kept `GERMANY` apart from `DE`.
            theirs = counts["field"] == field
            counts.loc[theirs, "value"] = as_metadata(counts.loc[theirs, "value"].rename(field))
        return Prior.fit(counts, self.classes, fields, settings)


def inference_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a member's settings, those that an export holds. Format 1 held them all."""
    kept = {key: value for key, value in settings.items() if key in ModelConfig.model_fields | TtaConfig.model_fields}
    return kept | {"pim": {key: value for key, value in kept["pim"].items() if key in PimHeadConfig.model_fields}}


def _check_runtime(folder: Path, is_onnx: bool) -> None:
    if is_onnx and not find_spec("onnxruntime"):
        raise InputError(f"{folder} holds ONNX graphs, and ONNX Runtime is not installed: pip install onnxruntime")
    if not is_onnx and not find_spec("torch"):
        raise InputError(
            f"{folder} has no ONNX graphs, and torch is not installed. "
            "Where it was trained, export it again with: snakeclef export FOLDER --onnx"
        )


def _check_file(path: Path, name: str, description: dict[str, Any]) -> None:
    if not path.is_file() or path.stat().st_size != description["files"][name]:
        raise InputError(f"{path} is missing or cut off. Copy the whole folder again.")
    if "digests" in description:
        is_damaged = file_digest(path) != description["digests"][name]
    else:  # With no digest, at least a copy that failed and left zeros is caught.
        words = np.memmap(path, np.uint32, "r", shape=path.stat().st_size // 4)
        is_damaged = path.suffix == ".safetensors" and np.count_nonzero(words) < (1 - MOST_ZEROS) * len(words)
    if is_damaged:
        raise InputError(f"{path} is damaged. Copy the whole folder again.")
