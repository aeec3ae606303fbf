"""PIM against its bare backbone: the same folds, seeds, epochs and augmentation, and no priors.

Each fold's pair of models has its own seed. The interval is a paired bootstrap over photos.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.scoring.metrics import class_scores

RECIPES = Path(__file__).with_name("recipes")
RESAMPLES = 2000


def predictions(recipe: Path, fold: int, options: argparse.Namespace) -> pd.DataFrame:
    """A row for each validation or labelled test photo: its split, its class_id, and each member's prediction."""
    overrides = [f"members.*.folds=[{fold}]", f"members.*.seed={fold}", *options.set]
    run = Pipeline(open_context(options.data, str(recipe), options.out, overrides))
    run.run(["train", "predict"])
    table = run.jobs[0].to_predict.set_index("file_path").assign(fold=fold)
    if options.answers:
        answers = pd.read_csv(options.answers, dtype=str, index_col=0)["class_id"]
        table["class_id"] = table["observation_id"].map(answers).fillna(table["class_id"])
    for job in run.jobs:
        table[job.member] = pd.read_parquet(job.scores.files[1]).set_index("file_path")[
            job.config.model.predicting_head
        ]
    return table[table["class_id"] != ""]


def compare(table: pd.DataFrame) -> str:
    bare, pim = (class_scores(table["class_id"].to_numpy(), table[member].to_numpy()) for member in ("bare", "pim"))
    gain = 100.0 * (table["pim"] == table["class_id"]) - 100.0 * (table["bare"] == table["class_id"])
    by_photo = gain.groupby(level=0).mean().to_numpy()  # every fold's models see each test photo
    low, high = np.percentile(
        np.random.default_rng(0).choice(by_photo, (RESAMPLES, len(by_photo))).mean(1), [2.5, 97.5]
    )
    return (
        f"{len(by_photo):,} photos: accuracy {bare['accuracy']:.1%} bare, {pim['accuracy']:.1%} with PIM, "
        f"gain {gain.mean():+.1f} (95%: {low:+.1f} to {high:+.1f}; "
        f"by fold {gain.groupby(table['fold'].to_numpy()).mean().round(1).tolist()}); "
        f"macro F1 {bare['macro_f1']:.1%}, {pim['macro_f1']:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--answers", type=Path, help="also score the test photos that this CSV labels")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "vit-tiny"])
    parser.add_argument("--folds", nargs="+", type=int, default=[1, 2, 3], help="fold 0 chose the settings")
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    for backbone in options.backbones:
        table = pd.concat(predictions(RECIPES / f"pim-{backbone}.toml", fold, options) for fold in options.folds)
        for split, photos in table.groupby("split"):
            print(f"{backbone}, {'test' if split == 'test' else 'validation'}, {compare(photos)}")


if __name__ == "__main__":
    main()
