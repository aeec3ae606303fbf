"""PIM against its bare backbone: the same folds, seeds, epochs and augmentation, and no priors.

Each fold's pair of models has its own seed. The interval is a paired bootstrap over the held-out photos.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.scoring.metrics import class_scores
from snakeclef.stages.opening import open_run
from snakeclef.stages.sequence import run_stages

RECIPES = Path(__file__).with_name("recipes")
RESAMPLES = 2000


def held_out_guesses(recipe: Path, fold: int, options: argparse.Namespace) -> pd.DataFrame:
    """A row for each held-out photo: its class_id, and each member's guess."""
    overrides = [f"members.*.folds=[{fold}]", f"members.*.seed={fold}", *options.set]
    run = open_run(options.data, str(recipe), options.out, overrides)
    run_stages(run, ["train", "predict"])
    table = run.jobs[0].held_out.set_index("file_path")[["class_id", "fold"]]
    for job in run.jobs:
        guesses = pd.read_parquet(job.scores.files[1]).set_index("file_path")
        table[job.member] = guesses[job.model.answering_head]
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "vit-tiny"])
    parser.add_argument("--folds", nargs="+", type=int, default=[1, 2, 3], help="fold 0 chose the settings")
    parser.add_argument("--set", nargs="+", default=[])
    options = parser.parse_args()
    for backbone in options.backbones:
        table = pd.concat(held_out_guesses(RECIPES / f"pim-{backbone}.toml", fold, options) for fold in options.folds)
        bare, pim = (class_scores(table["class_id"].to_numpy(), table[member].to_numpy()) for member in ("bare", "pim"))
        gain = 100.0 * (table["pim"] == table["class_id"]) - 100.0 * (table["bare"] == table["class_id"])
        resampled = np.random.default_rng(0).choice(gain.to_numpy(), (RESAMPLES, len(gain))).mean(1)
        low, high = np.percentile(resampled, [2.5, 97.5])
        print(
            f"{backbone}, {len(table):,} photos: accuracy {bare['accuracy']:.1%} bare, {pim['accuracy']:.1%} with PIM, "
            f"gain {gain.mean():+.1f} (95%: {low:+.1f} to {high:+.1f}; by fold "
            f"{gain.groupby(table['fold']).mean().round(1).tolist()}); "
            f"macro F1 {bare['macro_f1']:.1%}, {pim['macro_f1']:.1%}"
        )


if __name__ == "__main__":
    main()
