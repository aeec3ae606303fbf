"""Stage 6: priors and members become one row of probabilities, and one prediction, for each observation."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import REHASH_BYTES, Artifact, file_digest, fingerprint
from snakeclef.config.member import ExternalMember, MemberConfig
from snakeclef.config.recipe import Recipe
from snakeclef.console import say, some
from snakeclef.errors import InputError
from snakeclef.reporting.validation import describe_scores, objective_scores, validation_scores
from snakeclef.runtime.job import FoldJob
from snakeclef.scoring.decisions import PostProcessing, Rule
from snakeclef.scoring.ensemble import Ensemble, combine
from snakeclef.scoring.observations import TEST, Observations
from snakeclef.scoring.priors import Prior
from snakeclef.scoring.sources import open_external, open_stored, refuse_in_sample
from snakeclef.scoring.suspects import suspects
from snakeclef.scoring.tuning import draw_sample, fit_post_processing
from snakeclef.tables.columns import places
from snakeclef.tables.dataset import Dataset, table_digest
from snakeclef.tables.folds import is_scored
from snakeclef.tables.scores import Block, block_rows, read_small_table, write_scores, write_table


@dataclass(frozen=True)
class EnsembleStage:
    recipe: Recipe
    members: dict[str, MemberConfig | ExternalMember]
    jobs: list[FoldJob]
    dataset: Dataset
    dataset_key: str
    train: pd.DataFrame
    fields: list[str]
    counts: Artifact
    rule: Rule
    folder: Path
    validation_only: bool

    @cached_property
    def output(self) -> Artifact:
        logits = [(job.member, job.scores.digest()) for job in self.jobs], list(map(_stamp, self.external.values()))
        weights = {name: member.weight for name, member in self.members.items()}
        settings = self.recipe.model_dump(include={"priors", "decisions"}), self.recipe.names_objective, weights
        rows = self.dataset_key, table_digest(self.train[["fold"]]), self.counts.key, self.counts.digest()
        venomous, costs = self.rule.venomous, [file_digest(path) for path in [self.recipe.data.costs] if path]
        key = fingerprint(logits, settings, rows, None if venomous is None else venomous.tolist(), *costs)
        files = self.folder / "test.parquet", self.folder / "held_out.parquet", self.folder / "suspects.parquet"
        return Artifact(self.folder / "ensemble.manifest.json", key, files)

    @property
    def external(self) -> dict[str, Path]:
        return {name: member.scores for name, member in self.members.items() if isinstance(member, ExternalMember)}

    @cached_property
    def scored(self) -> pd.DataFrame:
        return self.train[is_scored(self.train)]

    def check_inputs(self) -> None:
        if missing := [job.name for job in self.jobs if not job.is_predicted()]:
            raise InputError(f"Not predicted with these settings: {some(missing)}. Run train and predict first.")

    def observations(self, counts: pd.DataFrame) -> Observations:
        """The labelled photos that have an out-of-fold prediction, and every test photo."""
        dataset, max_absent = self.dataset, self.recipe.data.max_bad_photos
        jobs = [job for job in self.jobs if len(job.to_predict)]
        sources = [open_stored(job.member, job.scores.files[0], job.classes) for job in jobs]
        sources += [open_external(name, path, dataset, max_absent) for name, path in self.external.items()]
        is_predicted = np.zeros(len(self.scored), bool)
        for source in sources:
            is_predicted |= places(self.scored["file_path"], source.file_paths) >= 0
        test = dataset.test[:0] if self.validation_only else dataset.test
        photos = pd.concat([self.scored[is_predicted], test.assign(fold=TEST)], ignore_index=True)
        photos["label"] = dataset.classes.get_indexer(pd.Index(photos["class_id"]))
        return Observations(photos, sources, self.priors_by_fold(counts, photos))

    def priors_by_fold(self, counts: pd.DataFrame, photos: pd.DataFrame) -> dict[Any, Prior]:
        fit = partial(Prior.fit, counts, self.dataset.classes, self.fields, self.recipe.priors)
        if "part" in photos:
            pairs = photos.loc[photos["fold"] != TEST, ["fold", "part"]].drop_duplicates().to_numpy(int).tolist()
            return {TEST: fit(), **{(fold, part): fit(fold, part) for fold, part in pairs}}
        return {fold: fit(None if fold == TEST else fold) for fold in sorted({TEST, *photos["fold"].unique().tolist()})}

    def post_processing(self, sample: Observations | None) -> list[PostProcessing]:
        class_sizes = {job.member: job.class_sizes[job.class_sizes > 0] for job in self.jobs}
        return fit_post_processing(sample, self.recipe, self.members, self.fields, class_sizes)


def ensemble(stage: EnsembleStage) -> None:
    with stage.output.making() as manifest, ThreadPoolExecutor() as pool:
        # Join the members' logits to the photos, and smooth the counts into a prior for each fold.
        observations = stage.observations(read_small_table(stage.counts.files[0]))

        # Tune temperatures, weights and the priors' strengths by cross-validation. The last choice is the test's.
        sample = draw_sample(observations) if stage.recipe.tunes else None
        post_processing = stage.post_processing(sample)
        manifest["decisions"] = post_processing[-1].as_json() | {"tuned_on": len(sample.table) if sample else 0}
        del sample

        # Average over members and photos, apply the priors, and choose each class by the objective.
        result = combine(observations, post_processing, stage.rule)
        for name, path in stage.external.items():
            refuse_in_sample(path, observations, name, result.photo_predictions[name])

        # Writing waits for the disk and scoring does not, so they overlap.
        classes, is_test = stage.dataset.classes, result.table["fold"] == TEST
        files = zip(stage.output.files[:2], (True, False), strict=True)
        written = [pool.submit(write_scores, path, classes, _blocks(result, classes, test)) for path, test in files]
        scores = validation_scores(observations, result, stage.members, stage.rule)
        manifest["held_out"] = scores | {"unscored_photos": int((stage.train["fold"] >= 0).sum()) - len(stage.scored)}
        manifest["test_observations_without_photos"] = int((result.table["members"][is_test] == 0).sum())
        manifest["test_metrics"] = _test_metrics(stage, result)
        write_table(stage.output.files[2], suspects(observations.photos, result, post_processing[-1], stage.train))
        for file in written:
            file.result()
    say(describe_scores(manifest["held_out"]))


def _test_metrics(stage: EnsembleStage, result: Ensemble) -> dict[str, float | None]:
    test = stage.dataset.test
    answers = test[test["answer"] != ""].drop_duplicates("observation_id").set_index("observation_id")["answer"]
    targets = result.table["observation_id"][result.table["fold"] == TEST].map(answers).dropna()
    classes = stage.dataset.classes.append(pd.Index(answers.unique()).difference(stage.dataset.classes))
    return objective_scores(result, targets.index, classes.get_indexer(pd.Index(targets)), stage.rule)


def _blocks(result: Ensemble, classes: pd.Index, test: bool) -> Iterator[Block]:
    """The test's rows or the validation rows. In the result's table, each kind is consecutive."""
    table = result.table[(result.table["fold"] == TEST) == test]
    table = table.assign(answer=classes[table["prediction"]], class_id=classes[table["label"]])
    keys = table[["observation_id", "members", "answer", "confidence", *([] if test else ["fold", "class_id"])]]
    probabilities = result.probabilities[keys.index[0] if len(keys) else 0 :][: len(keys)]
    for start in range(0, max(1, len(keys)), block_rows(classes)):
        rows = slice(start, start + block_rows(classes))
        yield keys[rows], probabilities[rows]


def _stamp(scores: Path) -> object:
    """External predictions can be gigabytes, so only a small file is known by its content."""
    if scores.is_file() and (status := scores.stat()).st_size > REHASH_BYTES:
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return scores.is_file() and file_digest(scores)
