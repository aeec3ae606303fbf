"""Name the species in new photos with an exported model."""

import dataclasses
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from snakeclef.console import some, warn
from snakeclef.deploy.bundle import Bundle, Calibration
from snakeclef.deploy.photo_files import as_files
from snakeclef.errors import InputError
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import Ensemble, combine
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.open_set import UNKNOWN_PRIOR
from snakeclef.scoring.priors import Field
from snakeclef.scoring.ranges import Ranges
from snakeclef.tables import grid
from snakeclef.tables.checklist import as_checklist, read_checklist
from snakeclef.tables.columns import UNKNOWN
from snakeclef.tables.queries import Query
from snakeclef.tables.species import genera
from snakeclef.workspace import Location

if TYPE_CHECKING:
    from snakeclef.deploy.predictor import ExportedNetwork, Predictor

CANDIDATES = 5
CAUTION = "This is no guide to whether an animal is dangerous. Keep your distance; after a bite, get medical help."
TORCH_START_SECONDS, ONNX_START_SECONDS = 6, 1  # With less time left, no network is loaded.
EXIT_SECONDS = 2
LEAST_SIGHTINGS = 0.01  # by the widest kernel, which is one about 1,500 km away
Writer = Callable[[pd.DataFrame, np.ndarray], None]  # the predictions, and their probabilities [observations, classes]


@dataclass(frozen=True)
class Identifier:
    bundle: Bundle
    listed: np.ndarray | None = None  # [classes]: those on the checklist, if there is one
    _networks: "list[ExportedNetwork]" = dataclasses.field(default_factory=list)  # empty until they are needed

    def __repr__(self) -> str:
        return f"<snakeclef model {self.bundle.folder}: {len(self.bundle.classes):,} classes>"

    def identify(
        self,
        *photos: object,
        minutes: float | None = None,
        photo_folder: Location | None = None,
        species: Location | Iterable[object] | None = None,
        **metadata: object,
    ) -> pd.DataFrame:
        """One observation's photos give its five likeliest classes, with `sure` and the rest in `attrs`.

        A photo is a path, a PIL image, an RGB array or a file's bytes.
        A folder or a test table gives a row for each observation, within `minutes` if there is a limit.
        `species` is a checklist: a file, or the names. `metadata` are fields such as `code="BR"`.
        """
        began, identifier = time.time(), self.limited_to(species)
        with as_files([photo for given in photos for photo in _as_list(given)]) as paths:
            query = self.query(paths, metadata, photo_folder)
            if query.form:
                return identifier.predict_all(query, deadline(began, minutes))
            if minutes is not None:
                raise InputError("minutes is for a folder or a table. One observation's photos are all looked at.")
            return identifier.predict_one(query)

    def limited_to(self, species: Location | Iterable[object] | None) -> "Identifier":
        """The same model, with the same loaded networks, naming only the species of a checklist."""
        if species is None:
            return self
        if isinstance(species, str | os.PathLike):
            return replace(self, listed=read_checklist(Path(species), self.bundle.species))
        return replace(self, listed=as_checklist(species, self.bundle.species))

    def query(
        self,
        paths: list[Path],
        metadata: Mapping[str, object],
        photo_folder: Location | None,
        sample: Path | None = None,
    ) -> Query:
        query = Query.of(paths, self.bundle.columns, Path(photo_folder) if photo_folder else None, sample)
        query, unused = query.knowing(metadata, self.bundle.fields)
        if "open_set" not in self.bundle.description:
            warn(f"{self.bundle.folder} cannot tell an unfamiliar photo, so it is never sure. Export it again.")
        elif not self.bundle.open_set:
            warn("This model had too few validation photos to learn what is unfamiliar, so it is never sure.")
        if unused:
            warn(f"This model has no prior for {some(unused)}, which changes nothing.")
        return query

    def predict_one(self, query: Query) -> pd.DataFrame:
        from snakeclef.deploy.predictor import Predictor

        post_processor = PostProcessor.of(self.bundle, query, self.listed)
        fields = post_processor.observations.priors[TEST].fields
        if unseen := [name for name, field in fields.items() if _is_unseen(field, query.photos, name)]:
            warn(f"No training photo had this {some(unseen)}, so it is not used. The model may lack the species.")
            known = replace(query, photos=query.photos.drop(columns=unseen))
            post_processor = PostProcessor.of(self.bundle, known, self.listed)
        predictor = Predictor(self.networks, query)
        predictor.predict_all()
        result = post_processor.combine(predictor.sources())
        best = np.argsort(-result.probabilities[0], kind="stable")
        best = (best if self.listed is None else best[self.listed[best]])[:CANDIDATES]
        candidates = self.bundle.species.loc[best, ["class_id", "name"]].reset_index(drop=True)
        candidates["probability"] = result.probabilities[0, best].astype(float)
        details = post_processor.details(result, predictor).drop(columns=[*candidates, "observation_id"])
        candidates.attrs = {
            **details.to_dict("records")[0],
            "known_species": len(self.bundle.classes),
            "calibrated": post_processor.calibration.is_fitted,
            "fields": post_processor.calibration.fields,
            "caution": CAUTION,
        }
        return candidates

    def predict_all(
        self, query: Query, until: float | None = None, write: Writer = lambda predictions, probabilities: None
    ) -> pd.DataFrame:
        """With a deadline, predictions from the metadata alone are written first, so that there always are some."""
        post_processor, reserve = PostProcessor.of(self.bundle, query, self.listed), 0.0
        for name, field in post_processor.observations.priors[TEST].fields.items():
            values = query.photos[name][field.rows(query.photos, name) < 0]
            if len(unseen := values[values != UNKNOWN].unique()):
                warn(f"No training photo had these values of {name}, so they are not used: {some(unseen)}.")
        if until:
            began = time.time()
            unseeing = post_processor.combine([])
            write(predictions := post_processor.details(unseeing, None), post_processor.to_submit(unseeing))
            del unseeing
            # Predicting from logits takes longer.
            reserve = EXIT_SECONDS + (2 + len(self.bundle.networks)) * (time.time() - began)
            start = ONNX_START_SECONDS if self.bundle.is_onnx else TORCH_START_SECONDS
            if until - reserve - time.time() < (0 if self._networks else start):
                warn("There was no time to look at any photo, so the predictions come from the metadata alone.")
                return predictions
        from snakeclef.deploy.predictor import Predictor

        predictor = Predictor(self.networks, query, until - reserve if until else float("inf"))

        def predict() -> tuple[pd.DataFrame, Ensemble]:
            result = post_processor.combine(predictor.sources())
            predictions = post_processor.details(result, predictor)
            # The threshold was chosen for the whole ensemble.
            predictions["sure"] &= predictions["observation_id"].map(predictor.seen_whole())
            write(predictions, post_processor.to_submit(result))
            return predictions, result

        if until:
            predictor.within_time(lambda: _margins(predict()[1]))
        else:
            predictor.predict_all()
        if predictor.unreadable.all():
            raise InputError(f"None of the photos, such as {query.folder / query.photos['location'][0]}, can be read.")
        predictions, _ = predict()
        if len(bad := query.photos["location"][predictor.unreadable]):
            warn(f"{len(bad):,} photos are missing or unreadable: {some(bad, 3)}.")
        if predictor.share_done < 1:
            warn(f"The time allowed {predictor.share_done:.0%} of the work, the most useful first.")
        if blind := int((predictions["members"] == 0).sum()):
            warn(f"{blind:,} observations are predicted from their metadata alone.")
        return predictions

    @property
    def networks(self) -> "list[ExportedNetwork]":
        from snakeclef.deploy.predictor import exported_networks

        if not self._networks:
            self._networks.extend(exported_networks(self.bundle))
        return self._networks


def _as_list(given: object) -> list[Any]:
    if isinstance(given, io.IOBase):  # An open file iterates over its lines.
        return [given]
    return list(given) if isinstance(given, list | tuple | set | Iterator | pd.Series) else [given]


def deadline(began: float, minutes: float | None) -> float | None:
    if minutes is not None and not 0 < minutes < float("inf"):
        raise InputError(f"The time limit is {minutes} minutes. Give a number above 0.")
    return minutes and began + 60 * minutes


def _is_unseen(field: Field | Ranges, photos: pd.DataFrame, name: str) -> bool:
    """Whether training had nothing like the first photo's value. A lost minus sign often gives such a place."""
    row = field.rows(photos, name)[:1]
    if isinstance(field, Ranges) and row[0] >= 0:
        nearby = sum(widest.near(grid.centres(row), len(field.sizes)).sum() for widest in field.kernels[:1])
        return bool(nearby < LEAST_SIGHTINGS)
    return bool(row[0] < 0)


def _only_listed(probabilities: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """A listed class that a mask has ruled out still ranks above an unlisted one."""
    return np.asarray(probabilities.clip(min=1e-30) * listed)


def _margins(result: Ensemble) -> pd.Series:
    """By observation id: how far the likeliest class leads. It spoils `result`, which is too large to copy."""
    places = np.arange(len(result.table)), result.probabilities.argmax(1)
    best, result.probabilities[places] = result.probabilities[places], 0
    return pd.Series(best - result.probabilities.max(1), result.table["observation_id"], float)


@dataclass(frozen=True)
class PostProcessor:
    """From logits to predictions, with what was tuned for the metadata that the query has."""

    bundle: Bundle
    calibration: Calibration
    observations: Observations
    rule: Rule
    listed: np.ndarray | None  # [classes]

    @classmethod
    def of(cls, bundle: Bundle, query: Query, listed: np.ndarray | None = None) -> "PostProcessor":
        calibration = bundle.calibration(query.photos.columns)
        photos = query.photos.assign(file_path=np.arange(len(query.photos)), fold=TEST, label=-1)
        observations = Observations(photos, [], {TEST: bundle.prior(calibration.fields)})
        # The objective scores a test set as a whole. Any other photo gets its own likeliest class.
        return cls(bundle, calibration, observations, bundle.rule if query.is_table else Rule("accuracy"), listed)

    def combine(self, sources: list[Source]) -> Ensemble:
        observations = replace(self.observations, sources=sources)
        return combine(observations, [self.calibration.decisions] * (PARTS + 1), self.rule)

    def to_submit(self, result: Ensemble) -> np.ndarray:
        """[observations, classes]. A submission's probabilities sum to 1, also over a checklist."""
        if self.listed is None:
            return result.probabilities
        kept = _only_listed(result.probabilities, self.listed)
        return np.asarray(kept / kept.sum(1, keepdims=True))

    def details(self, result: Ensemble, predictor: "Predictor | None") -> pd.DataFrame:
        """A checklist raises no probability: that would make a photo of a species that it lacks look certain."""
        table, species, venomous = result.table, self.bundle.species, self.bundle.venomous
        listed = np.ones(len(species), bool) if self.listed is None else self.listed
        predicted = table["prediction"].to_numpy(copy=True)
        replaced = ~listed[predicted]
        predicted[replaced] = _only_listed(result.probabilities[replaced], listed).argmax(1)
        details = species.loc[predicted, ["class_id", "name"]].reset_index(drop=True)
        details.insert(0, "observation_id", table["observation_id"])
        details["probability"] = result.probabilities[table.index, predicted].astype(float)
        familiar, unknown = self._familiarity(table["observation_id"], predictor)
        details["sure"] = (table["confidence"] >= (self.calibration.sure_from or np.inf)) & familiar & ~replaced
        layout = self.bundle.description["report"]["data"]["layout"]
        if (genus := genera(species["name"], known_binomials=layout.startswith("SnakeCLEF"))) is not None:
            membership = pd.get_dummies(genus, dtype=np.float32).mul(listed, axis=0)
            by_genus = result.probabilities @ membership.to_numpy()
            details["genus"] = membership.columns[by_genus.argmax(1)]
            details["genus_probability"] = by_genus.max(1).clip(max=1).astype(float)
        if venomous is not None:
            chance = result.probabilities @ venomous.astype(np.float32)
            if predictor and self.calibration.fields:  # A captive or stray snake is out of its range, and as venomous.
                photos = Query(Path(), self.observations.photos[["observation_id"]])
                unplaced = PostProcessor.of(self.bundle, photos).combine(predictor.sources())
                chance = np.maximum(chance, unplaced.probabilities @ venomous.astype(np.float32))
            # A species that the model does not know may be a dangerous one.
            details["medically_important"] = (unknown + (1 - unknown) * chance).clip(max=1)
        details = details.assign(members=table["members"], familiar=familiar, unknown_probability=unknown)
        if self.listed is not None:
            details["unlisted_probability"] = (result.probabilities @ ~listed).clip(max=1).astype(float)
        return details

    def _familiarity(self, observation_ids: pd.Series, predictor: "Predictor | None") -> tuple[np.ndarray, np.ndarray]:
        """[observations]: whether each is familiar, and its chance of an unknown species."""
        familiar, unknown = np.zeros(len(observation_ids), bool), np.full(len(observation_ids), UNKNOWN_PRIOR)
        if predictor and self.bundle.open_set:
            measures = predictor.familiarity().loc[observation_ids].to_numpy()
            measured = ~np.isnan(measures[:, 0])
            familiar[measured], unknown[measured] = self.bundle.open_set.thresholds.judge(measures[measured])
        return familiar, unknown
