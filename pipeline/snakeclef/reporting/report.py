"""The facts of a run, as JSON. The page and the model card are drawn from them."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from snakeclef.artifacts import FORMAT, Artifact
from snakeclef.config.recipe import Recipe
from snakeclef.runtime.job import FoldJob
from snakeclef.scoring import analysis
from snakeclef.scoring.metrics import class_scores
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.scores import read_keys

CURVE_POINTS = 200
PREDICTED = ("observation_id", "members", "answer", "confidence")


@dataclass(frozen=True)
class ReportInputs:
    name: str
    recipe: Recipe
    is_synthetic: bool
    dataset: Dataset
    train: pd.DataFrame
    jobs: list[FoldJob]
    left_out: dict[str, str]
    outputs: dict[str, list[Artifact]]  # of each earlier stage

    @property
    def ensemble(self) -> Artifact:
        return self.outputs["ensemble"][0]


def report(run: ReportInputs, species_file: str) -> tuple[dict[str, Any], pd.DataFrame]:
    """The facts, and a row for each species. Without validation rows, the analysis is of the labelled test rows."""
    ensemble = run.ensemble.manifest()
    test = read_keys(run.ensemble.files[0], PREDICTED)
    targets = run.dataset.test.drop_duplicates("observation_id").set_index("observation_id")["answer"]
    test["class_id"] = targets[test["observation_id"]].to_numpy()
    labelled = test[test["class_id"] != ""]
    validation = read_keys(run.ensemble.files[1], (*PREDICTED, "class_id"))
    validation = validation[validation["members"] == len(run.recipe.members) - len(run.left_out)]
    scored, photos = (validation, run.train) if len(validation) else (labelled, run.dataset.test)
    species = _species(run, scored)
    facts = {
        "format": FORMAT,
        "recipe": run.name,
        "synthetic": run.is_synthetic,
        "held_out": ensemble["held_out"],
        "decisions": ensemble["decisions"],
        "test": {
            "observations": len(test),
            "without_photos": ensemble["test_observations_without_photos"],
            "metrics": ensemble["test_metrics"],
            **_scores(labelled["class_id"], labelled["answer"]),
        },
        "analysis": _analysis(run, scored, photos, species) | {"species_file": species_file} if len(scored) else None,
        "seconds": _seconds(run.outputs),
        "models": [_model(job) for job in run.jobs],
        "training_folders": _training_folders(run),
        "added_photos": {
            "extra": max((len(job.labelled) - len(run.train) for job in run.jobs), default=0),
            "pseudo_labelled": max((len(job.trainable) - len(job.labelled) for job in run.jobs), default=0),
        },
        "members_left_out": run.left_out,
        "data": json.loads(run.outputs["prepare"][0].files[0].read_bytes()),
        "settings": run.recipe.model_dump(mode="json"),
        "species": json.loads(species.reset_index().to_json(orient="records")),
    }
    return facts, species


def _training_folders(run: ReportInputs) -> list[str]:
    """With the teachers' and their targets', so that `clean` keeps all that this result was made from."""
    return sorted({made.folder.name for made in run.outputs["train"] if made.folder.parent.name == "models"})


def _seconds(outputs: dict[str, list[Artifact]]) -> dict[str, float]:
    """What each output took when it was made, and what the features took that other runs had cached for them."""
    manifests = {stage: [made.manifest() for made in outputs[stage]] for stage in outputs}
    seconds = {stage: round(sum(one.get("seconds", 0) for one in manifests[stage]), 2) for stage in manifests}
    features = [one["features"] for theirs in manifests.values() for one in theirs if "features" in one]
    used = {name: time for one in features for name, time in one["used"].items()}
    reused = sum(used.values()) - sum(one["spent"] for one in features)
    return seconds | ({"reused features": round(reused, 2)} if reused > 0.05 * sum(used.values()) else {})


def _species(run: ReportInputs, scored: pd.DataFrame) -> pd.DataFrame:
    sizes = run.train["class_id"].value_counts().reindex(run.dataset.classes, fill_value=0)
    species = analysis.by_species(scored, sizes)
    species.insert(0, "name", run.dataset.names.reindex(species.index).fillna(species.index.to_series()))
    mistakes = scored[scored["answer"] != scored["class_id"]].value_counts(["class_id", "answer"])
    commonest = mistakes.reset_index().drop_duplicates("class_id").set_index("class_id").reindex(species.index)
    return species.assign(
        right=(species["recall"].fillna(0) * species["observations"]).round().astype(int),
        taken_for=commonest["answer"].map(species["name"]).fillna(""),
        taken_for_times=commonest["count"].fillna(0).astype(int),
    )


def _analysis(run: ReportInputs, scored: pd.DataFrame, photos: pd.DataFrame, species: pd.DataFrame) -> dict[str, Any]:
    def first_photo(table: pd.DataFrame, column: str, values: pd.Series) -> pd.Series:
        rows = table[table["usable"] & table[column].isin(values)].drop_duplicates(column)
        return values.map(rows.set_index(column)["location"]).fillna("")

    def described(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(
            name=rows["class_id"].map(species["name"]),
            answer_name=rows["answer"].map(species["name"]),
            photo=first_photo(photos, "observation_id", rows["observation_id"]),
            answer_photo=first_photo(run.train, "class_id", rows["answer"]),
        )

    bins = analysis.calibration(scored)
    return {
        "rows": "held-out" if photos is run.train else "test",
        "calibration_error": float((bins["confidence"] - bins["accuracy"]).abs() @ bins["observations"] / len(scored)),
        "by_class_size": analysis.by_class_size(species).to_dict("records"),
        "calibration": bins.to_dict("records"),
        "confused_pairs": described(analysis.confused_pairs(scored)).to_dict("records"),
        "surest_mistakes": described(analysis.mistakes(scored)[: analysis.LISTED]).to_dict("records"),
    }


def _model(job: FoldJob) -> dict[str, Any]:
    lines, manifest = job.metrics(), job.weights.manifest()
    stride = 1 + len(lines) // CURVE_POINTS
    return {
        "name": job.name,
        "member": job.member,
        "fold": job.fold,
        "folder": job.weights.folder.relative_to(job.workspace.root).as_posix(),
        "step_folders": sorted({out.folder.relative_to(job.workspace.root).as_posix() for out in job.outputs.values()}),
        "hardware": manifest["hardware"],
        "licence": manifest.get("licence", "not recorded"),
        "heads_by_photo": _head_scores(job),
        "made_by_older_code": "code changed" in (job.weights.state(), job.scores.state()),
        "learning": [line for place, line in enumerate(lines) if place % stride == 0 or "held_out_accuracy" in line],
    }


def _head_scores(job: FoldJob) -> dict[str, dict[str, dict[str, float]]]:
    """For comparison only: the recipe has already declared which heads predict."""
    predictions = pd.read_parquet(job.scores.files[1]).set_index("file_path")
    labelled = {"held_out": (job.validation, "class_id"), "test": (job.test, "answer")}
    return {
        split: {str(head): _scores(photos.set_index("file_path")[label], predictions[head]) for head in predictions}
        for split, (photos, label) in labelled.items()
        if photos[label].ne("").any()
    }


def _scores(targets: pd.Series, predictions: pd.Series) -> dict[str, float]:
    targets = targets[targets != ""]
    return class_scores(targets.to_numpy(), predictions[targets.index].to_numpy()) if len(targets) else {}
