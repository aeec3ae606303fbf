"""A distilled member against its teachers, and against the same member trained alone.

    python benchmarks/distillation.py --data DIR --work DIR --recipe RECIPE --member NAME [--rounds 1] [--time FOLDER]

The student has the settings of that member. The scores are of validation photos, which no student saw, even unlabelled.
With --time, the ensemble's export and the student's each identify that folder.
"""

import argparse
import shutil
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import snakeclef
from snakeclef.config.loading import as_overrides, load_recipe, recipe_path
from snakeclef.deploy.export import export
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import Context, open_context


def is_right(context: Context, member: str = "") -> pd.Series:
    """By validation observation: whether the ensemble, or that member alone, names it."""
    Pipeline(context).run()
    pipeline = Pipeline(replace(context, name=f"{context.name}-{member}", only=member) if member else context)
    pipeline.run(["ensemble"])
    table = pd.read_parquet(pipeline.ensemble.output.files[1]).set_index("observation_id")
    return (table["answer"] == table["class_id"])[table["members"] == len(pipeline.members)]


def seconds_to_identify(context: Context, member: str, folder: Path, photos: Path) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    Pipeline(context).run()
    export(Pipeline(context), folder, member)
    model = snakeclef.load(folder)
    model.identify(next(photos.rglob("*.*")))  # This loads the networks.
    began = time.perf_counter()
    model.identify(photos)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "work", "recipe", "member"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--rounds", type=int, default=0, help="of pseudo-labels; with any, the student has them too")
    parser.add_argument("--time", type=Path)
    options = parser.parse_args()

    work, like = Path(options.work), load_recipe(recipe_path(options.recipe)).members[options.member]
    student = {"members.student": like.model_dump(mode="json", exclude_none=True) | {"distil": True}}
    rounds = {"pseudo_labels.rounds": options.rounds}
    plain, teachers, distilled = (
        open_context(options.data, options.recipe, work / "out", as_overrides(settings))
        for settings in ({}, rounds, rounds | student)
    )
    with redirect_stdout(sys.stderr):
        runs = {"the ensemble": (teachers, ""), "alone": (plain, options.member), "distilled": (distilled, "student")}
        right = pd.DataFrame({name: is_right(*run) for name, run in runs.items()}).dropna().astype(float)
    print(f"Accuracy on {len(right):,} validation observations: {(100 * right.mean()).round(1).to_dict()}")
    for other in ("the ensemble", "alone"):
        gains = 100 * (right["distilled"] - right[other])
        print(f"distilled against {other}: {gains.mean():+.1f} ± {1.96 * gains.std() / np.sqrt(len(gains)):.1f}")
    if options.time:
        with redirect_stdout(sys.stderr):
            names = "the ensemble", "distilled"
            whole, one = (seconds_to_identify(*runs[name], work / "model", options.time) for name in names)
        print(f"Prediction: {whole:.1f} s for the ensemble, {one:.1f} s for the student ({one / whole:.2f})")


if __name__ == "__main__":
    main()
