"""A run's stored logits and counts, in the form that scoring takes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.members import Outside
from snakeclef.scoring.decisions import Decisions
from snakeclef.scoring.observations import PARTS, TEST, Observations, Source
from snakeclef.scoring.priors import Prior
from snakeclef.scoring.tuning import tune
from snakeclef.stages.run import Run
from snakeclef.tables.external import CSV_ENDINGS, as_logits, read_csv_scores
from snakeclef.tables.reading import places
from snakeclef.tables.scores import check_columns, read_keys, read_scores


def require_predictions(run: Run) -> None:
    if unscored := [job.name for job in run.jobs if not (job.is_trained() and job.scores.is_usable())]:
        raise InputError(
            f"No predictions for these settings and photos: {some(unscored)}. Run train and predict first."
        )


def gather(run: Run, counts: pd.DataFrame, fields: Sequence[str]) -> Observations:
    """The labelled photos that some member held out, and every test photo."""
    files = [(job.member, job.scores.files[0]) for job in run.jobs if len(job.to_predict)]
    sources = [_stored(member, path, run.dataset.classes) for member, path in files]
    sources += [open_outside(run, name, member) for name, member in run.members.items() if isinstance(member, Outside)]
    labelled = run.scored
    scored = np.zeros(len(labelled), bool)
    for source in sources:
        scored |= places(labelled["file_path"], source.file_paths) >= 0
    test = run.dataset.test[: 0 if run.held_out_only else None].assign(fold=TEST)
    photos = pd.concat([labelled[scored], test], ignore_index=True)
    photos["label"] = run.dataset.classes.get_indexer(pd.Index(photos["class_id"]))
    return Observations(photos, sources, priors_by_fold(run, counts, fields, photos))


def priors_by_fold(run: Run, counts: pd.DataFrame, fields: Sequence[str], photos: pd.DataFrame) -> dict[int, Prior]:
    return {
        fold: Prior.fit(counts, run.dataset.classes, fields, run.recipe.priors, None if fold == TEST else fold)
        for fold in sorted({TEST, *photos["fold"].unique().tolist()})
    }


def decide(run: Run, sample: Observations | None, fields: Sequence[str]) -> list[Decisions]:
    """For each part of the held-out observations, and last for the test."""
    class_sizes = {job.member: job.train["class_id"].value_counts().to_numpy() for job in run.jobs}
    safe = Decisions.safe(run.members, fields, run.recipe.priors, class_sizes)
    if "objective" in run.recipe.decisions.model_fields_set:  # Masks take the argmax unless an objective is named.
        safe = replace(safe, balance=1)
    if not run.recipe.tunes:
        return [safe] * (PARTS + 1)
    priors = run.recipe.priors
    *parts, test = tune(sample, safe, fit_powers=priors.frequency_power is None)
    if sample is None or priors.frequency_power is not None:
        return [*parts, test]

    def untuned(names: Iterable[str]) -> Decisions:
        return Decisions.safe({name: run.members[name] for name in names}, fields, priors, class_sizes)

    # The fitted power suits the losses of the members that had validation rows. Any other member brings its own.
    assumed = untuned(sample.models).at_training_mix().frequency_power
    others = [name for name in run.members if name not in sample.models]
    change = sum(test.weights[name] * (untuned([name]).frequency_power - assumed) for name in others)
    return [*parts, replace(test, frequency_power=test.frequency_power + change)]


def open_outside(run: Run, name: str, member: Outside) -> Source:
    path, classes = member.scores, run.dataset.classes
    if path.suffix.lower() in CSV_ENDINGS:
        file_paths, scores = read_csv_scores(path, classes)
        source = _source(name, path, file_paths, lambda: as_logits(path, [scores]))
    else:
        check_columns(path, classes)
        source = _source(name, path, read_keys(path)["file_path"], lambda: as_logits(path, _blocks(path, classes)))
    if source.file_paths.has_duplicates:
        twice = source.file_paths[source.file_paths.duplicated()][0]
        raise InputError(f"{path} has several rows for {twice}. Keep their mean.")
    test = run.dataset.test.loc[run.dataset.test["usable"], "file_path"]
    absent = test[places(test, source.file_paths) < 0]
    if len(absent) > run.recipe.data.max_bad_photos * len(test):
        raise InputError(
            f"{path} has no row for {len(absent):,} of the {len(test):,} test photos, such as {absent.iloc[0]}. "
            "Write file_path just so."
        )
    return source


def _stored(member: str, path: Path, classes: pd.Index) -> Source:
    return _source(member, path, read_keys(path)["file_path"], partial(_blocks, path, classes))


def _blocks(path: Path, classes: pd.Index) -> Iterator[np.ndarray]:
    return (scores for _, scores in read_scores(path, classes))


def _source(member: str, path: Path, file_paths: pd.Series, blocks: Callable[[], Iterator[np.ndarray]]) -> Source:
    return Source(member, pd.Index(file_paths), lambda: _sound_logits(path, file_paths, blocks()))


def _sound_logits(path: Path, file_paths: pd.Series, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The next block is read while this one is used."""

    def read(first: int) -> np.ndarray | None:
        logits = next(blocks, None)
        if logits is not None and not (sound := np.isfinite(logits.max(1))).all():
            photo = file_paths.iloc[first + int(sound.argmin())]
            raise InputError(f"{path}: the scores of {photo} are empty or not finite.")
        return logits

    with ThreadPoolExecutor(1) as reader:
        done, coming = 0, reader.submit(read, 0)
        while (logits := coming.result()) is not None:
            done += len(logits)
            coming = reader.submit(read, done)
            yield logits
