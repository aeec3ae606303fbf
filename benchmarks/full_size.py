"""Each of a recipe's members at full size: two optimiser steps and a prediction, with the peak memory.

The weights are random, in a local file as MAE's checkpoint is. The photos are synthetic.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from measure import apart, run_script
from snakeclef.config.loading import load_recipe, recipe_path
from snakeclef.tables.layouts.snakeclef import TEST, TRAIN
from snakeclef.tables.synthetic import write_download


def write_checkpoint(backbone: str, path: Path) -> None:
    import timm
    import torch

    torch.save({"model": timm.create_model(backbone, num_classes=0).state_dict()}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default="paper")
    recipe = parser.parse_args().recipe
    members = load_recipe(recipe_path(recipe)).trained_members
    for name, config in members.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_download(folder / "data", classes=2, most=2, test_each=1, side=512)
            pd.read_csv(folder / "data" / TRAIN, dtype=str).groupby("class_id").head(2).to_csv(
                folder / "data" / TRAIN, index=False
            )
            pd.read_csv(folder / "data" / TEST, dtype=str).head(1).to_csv(folder / "data" / TEST, index=False)
            apart(write_checkpoint, config.model.backbone, folder / "mae.pth")
            settings = [f"members.{other}.max_photos=1" for other in members if other != name]
            settings += [
                "members.*.epochs=1",
                "members.*.folds=[]",
                "members.*.start_from=null",
                "members.*.batch=2",
                f"members.{name}.weights={folder / 'mae.pth'}",
            ]
            flags = "--data", folder / "data", "--recipe", recipe, "--out", folder, "--set", *settings
            train, predict = (run_script(script, *flags) for script in ("03_train.py", "04_predict.py"))
            views = pd.read_parquet(next(folder.rglob("views")))["view"].nunique()
            print(
                f"{name}: train {train.seconds:.0f} s, {train.peak_gib:.1f} GiB; "
                f"predict {views} views {predict.seconds:.0f} s, {predict.peak_gib:.1f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
