"""Name the species in new photos with an exported model."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from snakeclef.console import some, warn
from snakeclef.errors import InputError
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import Ensemble, combine
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.open_set import UNKNOWN_PRIOR
from snakeclef.stages.exported import Calibration, Exported
from snakeclef.tables.names import genera
from snakeclef.tables.queries import Query
from snakeclef.tables.reading import UNKNOWN
from snakeclef.workspace import Location

if TYPE_CHECKING:
    from snakeclef.stages.looking import Looking, Viewer

CANDIDATES = 5
CAUTION = "This is no guide to whether an animal is dangerous. Keep your distance; after a bite, get medical help."
IMPORT_SECONDS = 6  # with less time left, torch is not even imported
EXIT_SECONDS = 2


@dataclass(frozen=True)
class Identifier:
    exported: Exported

    def __repr__(self) -> str:
        return f"<snakeclef model {self.exported.folder}: {len(self.exported.classes):,} classes>"

    def identify(
        self,
        *photos: Location | Sequence[Location] | Iterator[Location],
        minutes: float | None = None,
        photo_folder: Location | None = None,
        **metadata: object,
    ) -> pd.DataFrame:
        """One observation's photos give its five likeliest classes, with `sure` and the rest in `attrs`.

        A folder or a test table gives a row for each observation, within `minutes` if there is a limit.
        `metadata` are fields such as `code="BR"`.
        """
        began = time.time()
        paths = [path for given in photos for path in _listed(given)]
        if strangers := [type(path).__name__ for path in paths if not isinstance(path, str | os.PathLike)]:
            raise InputError(f"identify takes the paths of photos, a folder or a CSV. Save the {strangers[0]} first.")
        query = self.query(list(map(Path, paths)), metadata, photo_folder)
        if query.form:
            return self.answer_all(query, deadline(began, minutes))
        if minutes is not None:
            raise InputError("minutes is for a folder or a table. One observation's photos are all looked at.")
        return self.answer_one(query)

    def query(self, paths: list[Path], metadata: Mapping[str, object], photo_folder: Location | None) -> Query:
        query = Query.of(paths, self.exported.columns, Path(photo_folder) if photo_folder else None)
        query, unused = query.knowing(metadata, self.exported.fields)
        if self.exported.predates_open_set:
            warn(f"{self.exported.folder} cannot tell an unfamiliar photo, so it is never sure. Export it again.")
        elif not self.exported.open_set:
            warn("This model had too few validation photos to learn what is unfamiliar, so it is never sure.")
        if unused:
            warn(f"This model has no prior for {some(unused)}, which changes nothing.")
        return query

    def answer_one(self, query: Query) -> pd.DataFrame:
        from snakeclef.stages.looking import Looking

        judge = _Judge.of(self.exported, query)
        fields = judge.observations.priors[TEST].fields
        if unseen := [name for name, field in fields.items() if field.rows(query.photos, name)[0] < 0]:
            warn(f"No training photo had this {some(unseen)}, so it is not used. The model may lack the species.")
            judge = _Judge.of(self.exported, replace(query, photos=query.photos.drop(columns=unseen)))
        looking = Looking(self._viewers, query)
        looking.at_everything()
        result = judge.combine(looking.sources())
        best = np.argsort(-result.probabilities[0], kind="stable")[:CANDIDATES]
        candidates = self.exported.species.loc[best, ["class_id", "name"]].reset_index(drop=True)
        candidates["probability"] = result.probabilities[0, best].astype(float)
        facts = judge.details(result, looking).drop(columns=[*candidates, "observation_id"]).to_dict("records")[0]
        calibration = judge.calibration
        candidates.attrs = {
            **facts,
            "known_species": len(self.exported.classes),
            "calibrated": calibration.is_fitted,
            "fields": calibration.fields,
            "caution": CAUTION,
        }
        return candidates

    def answer_all(
        self, query: Query, until: float | None = None, write: Callable[[pd.DataFrame], None] = lambda answers: None
    ) -> pd.DataFrame:
        """With a deadline, answers from the metadata alone are written first, so that there always are some."""
        judge, reserve = _Judge.of(self.exported, query), 0.0
        for name, field in judge.observations.priors[TEST].fields.items():
            values = query.photos[name][field.rows(query.photos, name) < 0]
            if len(unseen := values[values != UNKNOWN].unique()):
                warn(f"No training photo had these values of {name}, so they are not used: {some(unseen)}.")
        if until:
            began = time.time()
            write(answers := judge.details(judge.combine([]), None))
            # Answering from logits takes longer.
            reserve = EXIT_SECONDS + (2 + len(self.exported.models)) * (time.time() - began)
            if until - reserve - time.time() < IMPORT_SECONDS * ("_viewers" not in vars(self)):
                warn("There was no time to look at any photo, so the answers come from the metadata alone.")
                return answers
        from snakeclef.stages.looking import Looking

        looking = Looking(self._viewers, query, until - reserve if until else float("inf"))

        def answer() -> tuple[pd.DataFrame, Ensemble]:
            result = judge.combine(looking.sources())
            answers = judge.details(result, looking)
            # The threshold was chosen for the whole ensemble.
            answers["sure"] &= answers["observation_id"].map(looking.seen_whole())
            write(answers)
            return answers, result

        if until:
            looking.within_time(lambda: _margins(answer()[1]))
        else:
            looking.at_everything()
        if looking.unreadable.all():
            raise InputError(f"None of the photos, such as {query.folder / query.photos['location'][0]}, can be read.")
        answers, _ = answer()
        if len(bad := query.photos["location"][looking.unreadable]):
            warn(f"{len(bad):,} photos are missing or unreadable: {some(bad, 3)}.")
        if looking.share_done < 1:
            warn(f"The time allowed {looking.share_done:.0%} of the work, the most useful first.")
        if blind := int((answers["members"] == 0).sum()):
            warn(f"{blind:,} observations are answered from their metadata alone.")
        return answers

    @cached_property
    def _viewers(self) -> "list[Viewer]":
        from snakeclef.stages.looking import viewers

        return viewers(self.exported)


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | set | Iterator | pd.Series) else [given]


def deadline(began: float, minutes: float | None) -> float | None:
    if minutes is not None and not 0 < minutes < float("inf"):
        raise InputError(f"The time limit is {minutes} minutes. Give a number above 0.")
    return minutes and began + 60 * minutes


def _margins(result: Ensemble) -> pd.Series:
    """By observation id: how far the likeliest class leads. It spoils `result`, which is too large to copy."""
    places = np.arange(len(result.table)), result.probabilities.argmax(1)
    best, result.probabilities[places] = result.probabilities[places], 0
    return pd.Series(best - result.probabilities.max(1), result.table["observation_id"], float)


@dataclass(frozen=True)
class _Judge:
    """From logits to answers, with what was fitted for the metadata that the query has."""

    exported: Exported
    calibration: Calibration
    observations: Observations
    rule: Rule

    @classmethod
    def of(cls, exported: Exported, query: Query) -> "_Judge":
        calibration = exported.calibration(query.photos.columns)
        photos = query.photos.assign(file_path=np.arange(len(query.photos)), fold=TEST, label=-1)
        observations = Observations(photos, [], {TEST: exported.prior(calibration.fields)})
        # The objective scores a test set as a whole. Any other photo gets its own likeliest class.
        return cls(exported, calibration, observations, exported.rule if query.is_table else Rule("accuracy"))

    def combine(self, sources: list[Source]) -> Ensemble:
        observations = replace(self.observations, sources=sources)
        return combine(observations, [self.calibration.decisions] * (PARTS + 1), self.rule)

    def details(self, result: Ensemble, looking: "Looking | None") -> pd.DataFrame:
        table, species, venomous = result.table, self.exported.species, self.exported.venomous
        details = species.loc[table["guess"], ["class_id", "name"]].reset_index(drop=True)
        details.insert(0, "observation_id", table["observation_id"])
        details["probability"] = table["confidence"].astype(float)
        familiar, unknown = self._familiarity(table["observation_id"], looking)
        details["sure"] = (table["confidence"] >= (self.calibration.sure_from or np.inf)) & familiar
        layout = self.exported.description["report"]["data"]["layout"]
        if (genus := genera(species["name"], known_binomials=layout.startswith("SnakeCLEF"))) is not None:
            membership = pd.get_dummies(genus, dtype=np.float32)
            by_genus = result.probabilities @ membership.to_numpy()
            details["genus"] = membership.columns[by_genus.argmax(1)]
            details["genus_probability"] = by_genus.max(1).clip(max=1).astype(float)
        if venomous is not None:
            chance = result.probabilities @ venomous.astype(np.float32)
            if looking and self.calibration.fields:  # A captive or stray snake is out of its range, and as venomous.
                photos = Query(Path(), self.observations.photos[["observation_id"]])
                unplaced = _Judge.of(self.exported, photos).combine(looking.sources())
                chance = np.maximum(chance, unplaced.probabilities @ venomous.astype(np.float32))
            # A species that the model does not know may be a dangerous one.
            details["medically_important"] = (unknown + (1 - unknown) * chance).clip(max=1)
        return details.assign(members=table["members"], familiar=familiar, unknown_probability=unknown)

    def _familiarity(self, observation_ids: pd.Series, looking: "Looking | None") -> tuple[np.ndarray, np.ndarray]:
        """[observations]: whether each is familiar, and its chance of an unknown species."""
        familiar, unknown = np.zeros(len(observation_ids), bool), np.full(len(observation_ids), UNKNOWN_PRIOR)
        if looking and self.exported.open_set:
            measures = looking.familiarity().loc[observation_ids].to_numpy()
            measured = ~np.isnan(measures[:, 0])
            familiar[measured], unknown[measured] = self.exported.open_set.thresholds.judge(measures[measured])
        return familiar, unknown
