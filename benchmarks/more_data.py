"""What pseudo-labels and extra data gain in test macro F1, on a data set and on cuts of its training photos.

    python benchmarks/more_data.py --data DIR [--answers FILE] --work DIR [--cases tail three whole]

`tail` keeps 30 photos of the first class down to 2 of the last, and `three` keeps 3 of each, in several draws.
The extra data of a cut are the training photos that it left out.
"""

import argparse
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd

import snakeclef
from measure import link
from snakeclef.config.recipe import DataConfig
from snakeclef.scoring.metrics import Tally
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.layouts import read_dataset

RESAMPLES = 2000


def write_cut(dataset: Dataset, test: pd.DataFrame, sizes: np.ndarray, seed: int, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    rng, paths = np.random.default_rng(seed), dataset.train.groupby("class_id")["location"]
    for class_id, size in zip(rng.permutation(dataset.classes), sizes, strict=True):
        photos = [dataset.folder / location for location in rng.permutation(paths.get_group(class_id))]
        link(folder / folder.name / "train" / f"class {class_id}", photos[:size])
        link(folder / "rest" / f"class {class_id}", photos[size:])
    link(folder / folder.name / "test", [dataset.folder / location for location in test["location"]])


def paired_gain(targets: np.ndarray, runs: list[np.ndarray], baselines: list[np.ndarray]) -> str:
    """The mean over the draws, with a 95% interval from resampling the test photos."""

    def score(draws: list[np.ndarray], times: np.ndarray | None = None) -> float:
        return 100 * float(np.mean([Tally.of(targets, predicted, times).macro_f1() for predicted in draws]))

    resamples = np.random.default_rng(0).multinomial(len(targets), np.ones(len(targets)) / len(targets), RESAMPLES)
    low, high = np.quantile([score(runs, times) - score(baselines, times) for times in resamples], [0.025, 0.975])
    return f"{score(runs):.1f}, {score(runs) - score(baselines):+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--answers", type=Path, help="observation id and class id, where the data has no test labels")
    parser.add_argument("--cases", nargs="+", default=["tail", "three", "whole"], choices=["tail", "three", "whole"])
    parser.add_argument("--recipe", default="laptop")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()

    dataset = read_dataset(options.data, DataConfig())
    test = dataset.test.drop_duplicates("observation_id")
    if options.answers:
        answers = pd.read_csv(options.answers, dtype=str, index_col=0).iloc[:, 0]
        test = test.assign(answer=test["observation_id"].map(answers)).dropna(subset="answer")
    classes, rounds = dataset.classes, {"pseudo_labels.rounds": options.rounds}
    cuts = {"tail": np.geomspace(30, 2, len(classes)).round().astype(int), "three": np.full(len(classes), 3)}

    def predict(data: Path, settings: dict[str, object]) -> np.ndarray:
        with redirect_stdout(sys.stderr):
            snakeclef.run(data, options.recipe, options.work / "out", settings)
        table = pd.read_parquet(options.work / "out/runs/recipes" / Path(options.recipe).stem / "test.parquet")
        predicted = table.set_index("observation_id")["answer"].str.removeprefix("class ")
        if data == options.data:
            return classes.get_indexer(predicted[test["observation_id"]])
        return classes.get_indexer(predicted.sort_index(key=lambda ids: ids.str.extract(r"(\d+)")[0].astype(int)))

    for case in options.cases:
        predictions: dict[str, list[np.ndarray]] = {}
        for draw in range(1 if case == "whole" else options.draws):
            data, variants = options.data, {"labels alone": {}, "pseudo-labels": rounds}
            if case != "whole":
                write_cut(dataset, test, cuts[case], draw, folder := options.work / f"{case}{draw}")
                data, variants["extra data"] = folder / folder.name, {"extra.rest.path": folder / "rest"}
            if case == "tail":  # What a competitor would try who knew that the test is even.
                even = {"priors.frequency_power": 0}
                variants |= {"labels alone, for an even test": even, "pseudo-labels, for an even test": even | rounds}
            for name, settings in variants.items():
                predictions.setdefault(name, []).append(predict(data, settings))
        for name, runs in predictions.items():
            baseline = "labels alone, for an even test" if name.startswith("pseudo-labels,") else "labels alone"
            print(f"{case}, {name}: {paired_gain(classes.get_indexer(test['answer']), runs, predictions[baseline])}")


if __name__ == "__main__":
    main()
