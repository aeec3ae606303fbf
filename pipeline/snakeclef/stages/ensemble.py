"""Stage 6: priors and members become one row of probabilities for each observation."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.console import say, some
from snakeclef.errors import InputError
from snakeclef.scoring.ensemble import TEST, Ensemble, Source, combine
from snakeclef.scoring.metrics import class_scores
from snakeclef.scoring.priors import Prior
from snakeclef.settings import Outside
from snakeclef.stages.run import Run
from snakeclef.tables.scores import Block, block_rows, check_columns, read_keys, read_scores, write_scores


def ensemble(run: Run) -> bool:
    if unscored := [job.name for job in run.jobs if not (job.is_trained() and job.scores.is_usable())]:
        raise InputError(
            f"No predictions for these settings and photos: {some(unscored)}. Run train and predict first."
        )
    if run.is_done("ensemble", run.ensemble):
        return False
    classes = run.dataset.classes
    with run.ensemble.making() as manifest:
        sources = _sources(run)
        photos = _photos(run, sources)
        counts = pd.read_parquet(run.priors.files[0])
        priors = {
            fold: Prior.fit(counts, classes, run.prior_fields, run.recipe.priors, None if fold == TEST else fold)
            for fold in {TEST, *photos["fold"].unique().tolist()}
        }
        result = combine(photos, sources, {name: member.weight for name, member in run.members.items()}, priors)

        table = result.observations.assign(guess=result.probabilities.argmax(1))
        test, held_out = table[table["fold"] == TEST], table[table["fold"] != TEST]
        keys = held_out[["observation_id", "fold", "members"]].assign(class_id=classes[held_out["label"]])
        write_scores(run.ensemble.files[0], classes, _blocks(test[["observation_id", "members"]], result, classes))
        write_scores(run.ensemble.files[1], classes, _blocks(keys, result, classes))
        manifest["held_out"] = _held_out_scores(held_out, photos, result)
        manifest["test_observations_without_photos"] = int((test["members"] == 0).sum())
    say(_describe(manifest["held_out"]))
    return True


def _sources(run: Run) -> list[Source]:
    files = [(job.member, job.scores.files[0]) for job in run.jobs]
    files += [(name, member.scores) for name, member in run.members.items() if isinstance(member, Outside)]
    return [open_source(run, member, path) for member, path in files]


def open_source(run: Run, member: str, path: Path) -> Source:
    check_columns(path, run.dataset.classes)
    test = run.dataset.test.loc[run.dataset.test["usable"], "file_path"]
    file_paths = pd.Index(read_keys(path)["file_path"])
    if file_paths.has_duplicates:
        raise InputError(f"{path} has several rows for {file_paths[file_paths.duplicated()][0]}. Keep their mean.")
    absent = test[file_paths.get_indexer(pd.Index(test)) < 0]
    if len(absent) > run.recipe.data.max_bad_photos * len(test):
        raise InputError(
            f"{path} has no row for {len(absent):,} of the {len(test):,} test photos, such as {absent.iloc[0]}. "
            "Write file_path just so."
        )
    return Source(member, file_paths, _sound_logits(path, run.dataset.classes))


def _sound_logits(path: Path, classes: pd.Index) -> Iterator[np.ndarray]:
    """The next block is read while this one is used."""
    blocks = read_scores(path, classes)

    def read() -> np.ndarray | None:
        for keys, logits in blocks:
            if not (sound := np.isfinite(logits.max(1))).all():
                raise InputError(f"{path}: the logits of {keys['file_path'][~sound].iloc[0]} are empty or not finite.")
            return logits
        return None

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read)
        while (logits := coming.result()) is not None:
            coming = reader.submit(read)
            yield logits


def _photos(run: Run, sources: list[Source]) -> pd.DataFrame:
    """Every test photo, and the labelled photos that some member held out."""
    labelled = run.train[run.train["fold"] >= 0]
    scored = np.any([source.file_paths.get_indexer(pd.Index(labelled["file_path"])) >= 0 for source in sources], 0)
    photos = pd.concat([labelled[scored], run.dataset.test.assign(fold=TEST)], ignore_index=True)
    return photos.assign(label=run.dataset.classes.get_indexer(pd.Index(photos["class_id"])))


def _blocks(keys: pd.DataFrame, result: Ensemble, classes: pd.Index) -> Iterator[Block]:
    for start in range(0, max(1, len(keys)), block_rows(classes)):
        block = keys[start : start + block_rows(classes)]
        yield block, result.probabilities[block.index]


def _held_out_scores(held_out: pd.DataFrame, photos: pd.DataFrame, result: Ensemble) -> dict[str, Any]:
    """The ensemble is scored only where every member held the observation out."""
    labels = photos["label"].to_numpy()
    members = {}
    for member, guesses in result.photo_guesses.items():
        rows = (guesses >= 0) & (photos["fold"].to_numpy() != TEST)
        members[member] = (
            {"photos": int(rows.sum()), **class_scores(labels[rows], guesses[rows])} if rows.any() else None
        )
    common = held_out[held_out["members"] == len(members)]
    whole = None
    if len(common):
        whole = {"observations": len(common), "folds": sorted(common["fold"].unique().tolist())}
        whole |= class_scores(common["label"].to_numpy(), common["guess"].to_numpy())
    return {"ensemble": whole, "members_by_photo_without_priors": members}


def _describe(scores: dict[str, Any]) -> str:
    if whole := scores["ensemble"]:
        lines = [
            f"Held out: macro F1 {whole['macro_f1']:.3f}, accuracy {whole['accuracy']:.3f}, "
            f"on {whole['observations']:,} observations"
        ]
    else:
        lines = ["Held out: no score for the ensemble, since no fold is held out by every member"]
    for member, alone in scores["members_by_photo_without_priors"].items():
        lines += [f"  {member} alone, by photo, without priors: macro F1 {alone['macro_f1']:.3f}"] if alone else []
    return "\n".join(lines)
