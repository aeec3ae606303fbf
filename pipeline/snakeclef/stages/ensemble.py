"""Stage 6: priors and members become one row of probabilities, and one answer, for each observation."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.members import Outside
from snakeclef.scoring.decisions import Rule
from snakeclef.scoring.ensemble import Ensemble, combine
from snakeclef.scoring.leakage import looks_in_sample
from snakeclef.scoring.metrics import bootstrap, class_scores, venom_scores
from snakeclef.scoring.observations import TEST, Observations
from snakeclef.scoring.tuning import draw_sample
from snakeclef.stages.evidence import decide, gather, require_predictions
from snakeclef.stages.run import Run
from snakeclef.tables.scores import Block, block_rows, read_small_table, write_scores


def ensemble(run: Run) -> bool:
    require_predictions(run)
    if run.is_done("ensemble", run.ensemble):
        return False
    classes = run.dataset.classes
    with run.ensemble.making() as manifest:
        observations = gather(run, read_small_table(run.priors.files[0]), run.prior_fields)
        sample = draw_sample(observations) if run.recipe.tunes else None
        decisions = decide(run, sample, run.prior_fields)
        manifest["decisions"] = asdict(decisions[-1]) | {"tuned_on": len(sample.table) if sample else 0}
        del sample
        result = combine(observations, decisions, Rule(run.recipe.decisions.objective, run.venomous))
        _refuse_in_sample_predictions(run, observations, result)

        table = result.table.assign(answer=classes[result.table["guess"]], class_id=classes[result.table["label"]])
        keys = ["observation_id", "members", "answer", "confidence"]
        test, held_out = table[table["fold"] == TEST], table[table["fold"] != TEST]
        with ThreadPoolExecutor() as pool:  # Writing waits for the disk, and scoring does not.
            written = [
                pool.submit(write_scores, path, classes, _blocks(rows, result, classes))
                for path, rows in zip(
                    run.ensemble.files, (test[keys], held_out[[*keys, "fold", "class_id"]]), strict=True
                )
            ]
            manifest["held_out"] = _held_out_scores(run, observations, result)
        for file in written:
            file.result()
        manifest["held_out"]["unscored_photos"] = int((run.train["fold"] >= 0).sum()) - len(run.scored)
        manifest["test_observations_without_photos"] = int((test["members"] == 0).sum())
    say(_describe(manifest["held_out"], manifest["decisions"]["tuned_on"]))
    return True


def _refuse_in_sample_predictions(run: Run, observations: Observations, result: Ensemble) -> None:
    """They would take all the weight, and make the validation score a training score."""
    for name, member in run.members.items():
        if isinstance(member, Outside) and looks_in_sample(observations, name, result.photo_guesses[name]):
            raise InputError(
                f"{member.scores} is nearly always right on the labelled photos, and far less sure of the test photos, "
                "as a model is that trained on them. Give out-of-fold predictions, or only the test photos' rows."
            )


def _blocks(keys: pd.DataFrame, result: Ensemble, classes: pd.Index) -> Iterator[Block]:
    """keys: consecutive rows of the result's table, where the held-out ones come before the test's."""
    probabilities = result.probabilities[keys.index[0] if len(keys) else 0 :][: len(keys)]
    for start in range(0, max(1, len(keys)), block_rows(classes)):
        rows = slice(start, start + block_rows(classes))
        yield keys[rows], probabilities[rows]


def _held_out_scores(run: Run, observations: Observations, result: Ensemble) -> dict[str, Any]:
    """The ensemble is scored only where every member held the observation out."""
    labels, is_held_out = observations.photos["label"].to_numpy(), observations.photos["fold"].to_numpy() != TEST
    members: dict[str, dict[str, float] | None] = dict.fromkeys(run.members)
    for member, guesses in result.photo_guesses.items():
        if (rows := (guesses >= 0) & is_held_out).any():
            members[member] = {"photos": int(rows.sum()), **class_scores(labels[rows], guesses[rows])}
    common = result.table[(result.table["fold"] != TEST) & (result.table["members"] == len(members))]
    if common.empty:
        return {"ensemble": None, "steps": [], "members_by_photo_without_priors": members}
    truth, guess = common["label"].to_numpy(), common["guess"].to_numpy()
    whole: dict[str, Any] = {"observations": len(common), "folds": sorted(common["fold"].unique().tolist())}
    whole |= class_scores(truth, guess) | ({} if run.venomous is None else venom_scores(truth, guess, run.venomous))
    whole["macro_f1_interval"] = np.clip(bootstrap(truth, guess)[1:], 0, 1).tolist()
    steps, before = list[dict[str, Any]](), None
    for name, answers in result.steps.items():
        after = answers[common.index]
        gain = None if before is None else bootstrap(truth, after, before)._asdict()
        steps.append({"step": name, **class_scores(truth, after), "gain": gain})
        before = after
    return {"ensemble": whole, "steps": steps, "members_by_photo_without_priors": members}


def _describe(scores: dict[str, Any], tuned_on: int) -> str:
    if whole := scores["ensemble"]:
        line = "Held out: macro F1 {macro_f1:.3f} ({0:.3f} to {1:.3f}), accuracy {accuracy:.3f}"
        line += ", Track 1 {track1}, Track 2 {track2}" * ("track1" in whole)
        line += ", on {observations:,} observations" + ", cross-fitted" * bool(tuned_on)
        lines = [line.format(*whole["macro_f1_interval"], **whole)]
    else:
        lines = ["Held out: no score for the ensemble, since no scored photo is held out by every member"]
    if unscored := scores["unscored_photos"]:
        lines.append(
            f"  {unscored:,} photos are not scored, since a near-duplicate or their burst is in another fold. "
            "A new split keeps them together, and retrains: --redo folds, without folds.file."
        )
    for member, alone in scores["members_by_photo_without_priors"].items():
        lines += [f"  {member} alone, by photo, without priors: macro F1 {alone['macro_f1']:.3f}"] if alone else []
    return "\n".join(lines)
