"""Cut a SnakeCLEF 2022 layout's training table to a long tail. The photos are linked, not copied.

The largest class stays whole, and the sizes fall by a constant factor to 3 photos, as few as the real data's rarest.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.tables.layouts.snakeclef import TRAIN

RAREST = 3

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cut", type=Path)
    options = parser.parse_args()
    train = pd.read_csv(options.data / TRAIN, dtype=str, keep_default_na=False).sample(frac=1, random_state=0)
    sizes = train["class_id"].value_counts()
    kept = pd.Series(np.geomspace(sizes.max(), RAREST, len(sizes)).round(), sizes.index)
    options.cut.mkdir(parents=True)
    train[train.groupby("class_id").cumcount() < train["class_id"].map(kept)].to_csv(options.cut / TRAIN, index=False)
    for path in options.data.iterdir():
        if path.name != TRAIN:
            (options.cut / path.name).symlink_to(path.resolve())
