"""Swap 5% of cub50's training labels, run a recipe, and count the swaps in the list of suspects cut to that length."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import snakeclef

SHARE = 0.05
LABELS = "image_class_labels.txt"


def read(path: Path) -> pd.Series:
    return pd.read_csv(path, sep=" ", header=None, index_col=0)[1]


def with_swaps(data: Path, copy: Path, seed: int, within_groups: bool) -> pd.Series:
    """Lay the data out in `copy`, and return the true class of each swapped photo, by its path."""
    labels, rng = read(data / LABELS), np.random.default_rng(seed)
    groups = read(data / "classes.txt").str.split(r"[._]").str[-1] if within_groups else read(data / "classes.txt") * 0
    others = {label: groups.index[groups == groups[label]].drop(label) for label in groups.index}
    train = labels[read(data / "train_test_split.txt") == 1]
    able = train.index[train.map(lambda label: len(others[label]) > 0)]
    true = labels[rng.choice(able, round(SHARE * len(train)), replace=False)]
    labels[true.index] = [rng.choice(others[label]) for label in true]
    copy.mkdir(parents=True, exist_ok=True)
    labels.to_csv(copy / LABELS, sep=" ", header=False)
    for path in data.iterdir():
        if not (copy / path.name).exists():
            (copy / path.name).symlink_to(path.resolve())
    return true.set_axis(read(data / "images.txt")[true.index])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="cub50")
    parser.add_argument("--work", type=Path, required=True, help="the runs' --out; they share its cached features")
    parser.add_argument("--recipe", default="laptop")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    rows = []
    for kind, within_groups in (("to any class", False), ("within a group, such as the albatrosses", True)):
        for seed in range(options.seeds):
            copy = options.work / f"swapped-{int(within_groups)}-{seed}"
            true = with_swaps(options.data, copy, seed, within_groups)
            report = snakeclef.run(copy, options.recipe, options.work).attrs["report"]
            suspects = pd.read_csv(options.work / "submissions" / report["suspects"]["file"])[: len(true)]
            wanted = suspects["file_path"].str.removeprefix("images/").map(true).dropna()
            restored = (suspects["suggested_class_id"][wanted.index] == wanted).mean()
            rows.append({"swapped": kind, "found": len(wanted) / len(true), "with the true label suggested": restored})
    print(pd.DataFrame(rows).groupby("swapped").agg(["mean", "min", "max"]).to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
