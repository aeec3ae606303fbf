"""Stages 2, 5, 6 and 7 at the size of SnakeCLEF 2022, on synthetic tables and scores.

Three external members score every test photo, and the labelled photos of fold 0 (or, with --all-folds, of all five).
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pycountry

from measure import Row, Usage, apart, run_script
from snakeclef.tables.layouts.snakeclef import RANGES, TEST, TRAIN
from snakeclef.tables.scores import Block, write_scores
from snakeclef.workspace import Workspace

CLASSES = 1572
LAST_THREE = "05_priors.py", "06_ensemble.py", "07_submit.py"
AT_ONCE = "5 to 7 at once"
SIZES = {TRAIN: (270_251, 158_698), TEST: (48_280, 28_431)}  # photos, observations
RECIPE = '[priors]\nfields = ["country", "code", "endemic"]\n' + "".join(
    f'[members.m{member}]\nscores = "m{member}.parquet"\n' for member in range(3)
)


def write_tables(folder: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    countries = list(pycountry.countries)[:218]
    codes = np.array([country.alpha_2 for country in countries])
    frequency = 1 / (np.arange(CLASSES) + 12) ** 1.2
    names = np.array([f"Fictus {''.join(chr(97 + int(digit)) for digit in str(label))}" for label in range(CLASSES)])
    (folder / "data").mkdir()
    first = 0
    for name, size in SIZES.items():
        photos, observations = (round(scale * count) for count in size)
        labels = np.r_[np.arange(CLASSES), rng.choice(CLASSES, observations - CLASSES, p=frequency / frequency.sum())]
        place = (labels + rng.integers(0, 5, observations)) % len(codes)
        table = pd.DataFrame({"observation_id": first + np.arange(observations), "endemic": labels % 4 == 0})
        table = table.assign(binomial_name=names[labels], code=codes[place], class_id=labels)
        table["country"] = table["code"] + rng.integers(0, 10, observations).astype(str)
        table = table.iloc[np.r_[np.arange(observations), rng.integers(0, observations, photos - observations)]]
        table["file_path"] = [f"2020/Genus_species/{first + photo}.jpg" for photo in range(photos)]
        table.to_csv(folder / "data" / name, index=False)
        first += photos
    listed = (np.arange(len(codes)) - np.arange(CLASSES)[:, None]) % len(codes) < 6
    mapping = pd.DataFrame(listed.astype(int), pd.Index(names, name="binomial"), [c.name.lower() for c in countries])
    mapping.to_csv(folder / "data" / RANGES)
    (folder / "real-size.toml").write_text(RECIPE)
    for member in range(3):
        (folder / f"m{member}.parquet").touch()


def write_members(folder: Path, all_folds: bool) -> None:
    folds = pd.read_csv(next(folder.glob("folds/*.csv")))
    rows = pd.concat([folds if all_folds else folds[folds["fold"] == 0], pd.read_csv(folder / "data" / TEST)])
    rng = np.random.default_rng(1)

    def blocks() -> Iterator[Block]:
        shuffled = rows.sample(frac=1, random_state=rng)
        for start in range(0, len(rows), 10_000):
            block = shuffled[start : start + 10_000]
            logits = 4 * rng.random((len(block), CLASSES), np.float32)
            logits[np.arange(len(block)), block["class_id"]] += 2
            yield block[["file_path"]], logits

    for member in range(3):
        write_scores(folder / f"m{member}.parquet", pd.Index(map(str, range(CLASSES))), blocks())


def measure(kind: str, all_folds: bool = False, scale: float = 1, rounds: int = 1) -> dict[str, Usage]:
    """Stages 5 to 7 are those of the median round."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_tables, folder, scale)
        flags = "--data", folder / "data", "--recipe", folder / "real-size.toml", "--out", folder
        flags += "--set", f"priors.kind={kind}"
        run_script("01_prepare.py", *flags)
        usages = {"02_folds.py": run_script("02_folds.py", *flags)}
        apart(write_members, folder, all_folds)
        os.sync()
        trials = []
        for _ in range(rounds):
            for scripts in (LAST_THREE, LAST_THREE[-1:]):  # The last script alone runs the two before it.
                shutil.rmtree(Workspace(folder).recipes, ignore_errors=True)
                shutil.rmtree(Workspace(folder).submissions, ignore_errors=True)
                trials.append({script: run_script(script, *flags) for script in scripts})
        by_script, at_once = (
            sorted(theirs, key=lambda trial: sum(usage.seconds for usage in trial.values()))[rounds // 2]
            for theirs in (trials[::2], trials[1::2])
        )
        return usages | by_script | {AT_ONCE: at_once[LAST_THREE[-1]]}


def rows() -> list[Row]:
    results = []
    for what, kind, limit in (("the paper's masks", "masks", 10), ("tuned post-processing", "smoothed", 60)):
        usages = measure(kind, rounds=3)
        details = {script: usage._asdict() for script, usage in usages.items()}
        seconds = sum(usages[script].seconds for script in LAST_THREE)
        results.append(Row(f"stages 5 to 7 with {what}", seconds, "s", at_most=limit, details=details))
        results.append(Row("the same in one process", usages[AT_ONCE].seconds, "s", at_most=limit))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["smoothed", "masks"], default="smoothed")
    parser.add_argument("--all-folds", action="store_true")
    parser.add_argument("--scale", type=float, default=1, help="times the real number of rows")
    options = parser.parse_args()
    usages = measure(options.kind, options.all_folds, options.scale)
    for script, usage in usages.items():
        print(f"{script:16}{usage.seconds:6.1f} s{usage.peak_gib:6.2f} GiB")


if __name__ == "__main__":
    main()
