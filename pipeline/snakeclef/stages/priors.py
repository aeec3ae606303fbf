"""Stage 5: count where each species was seen. `scoring/priors.py` turns the counts into P(place | species)."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from snakeclef.artifacts import Artifact, fingerprint
from snakeclef.console import say
from snakeclef.scoring.priors import count_observations
from snakeclef.tables.columns import UNKNOWN
from snakeclef.tables.dataset import table_digest
from snakeclef.tables.scores import write_table
from snakeclef.tables.sightings import HEADERS, warn_of_unusable


@dataclass(frozen=True)
class PriorsStage:
    train: pd.DataFrame  # with `fold`, and with `part` where observers are kept apart
    photos: pd.DataFrame  # the test's too
    fields: list[str]
    ranges: pd.DataFrame
    folder: Path

    @cached_property
    def output(self) -> Artifact:
        counted = self.train[list(dict.fromkeys(["observation_id", "class_id", "fold", *self.fields]))]
        counted = counted.assign(part=self.train["part"]) if "part" in self.train else counted
        key = fingerprint(table_digest(counted), table_digest(self.ranges))
        return Artifact(self.folder / "priors.manifest.json", key, (self.folder / "priors.parquet",))


def priors(stage: PriorsStage) -> None:
    with stage.output.making():
        # By fold, so that a validation observation gets a prior that has not counted it.
        counts = count_observations(stage.train, stage.fields, stage.ranges)
        write_table(stage.output.files[0], counts)
    for field in stage.photos.columns.intersection(list(HEADERS)):
        # A field that the training or the test table wholly lacks is not chosen, and the reason is still owed.
        if field in stage.fields or (stage.photos[field] == UNKNOWN).groupby(stage.photos["split"]).all().any():
            warn_of_unusable(stage.photos, field)
    values = counts[counts["value"] != UNKNOWN].groupby("field")["value"].nunique()
    say("Priors: " + (", ".join(f"{field} ({values.get(field, 0):,} values)" for field in stage.fields) or "none"))
