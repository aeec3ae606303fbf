"""tiny-fast against the baseline, tiny-paper in stock timm parts; and its views against ten crops.

The baseline's scores are stored in baseline.json, and its time is measured from a few steps. To renew the scores:
python benchmarks/baseline.py --data DIR --answers FILE
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import f1_score

import steps
import stock
from measure import RECIPES, Row, run_script
from snakeclef.pipeline import Pipeline
from snakeclef.runtime.context import open_context
from snakeclef.vision.data.datasets import photo_views
from snakeclef.vision.inference.forward import chunks, infer
from snakeclef.vision.models.building import restore
from snakeclef.vision.models.weights import load_weights

STORED = Path(__file__).with_name("baseline.json")
SEEDS = (0, 1, 2)
CENTRE = 4  # among torchvision's ten crops
TIMED_STEPS = 12


def opened(recipe: str, data: Path, out: str, seed: int = 0) -> Pipeline:
    run = Pipeline(open_context(data, str(RECIPES / f"{recipe}.toml"), Path(out), [f"members.*.seed={seed}"]))
    run.run(["folds"], quiet=True)
    return run


def labelled_test(run: Pipeline, answers: Path) -> pd.DataFrame:
    """The test photos that the answers file covers, with their labels and paths."""
    targets = pd.read_csv(answers, dtype=str).set_index("ObservationId")["class_id"]
    test = run.dataset.test[run.dataset.test["observation_id"].isin(targets.index)]
    labels = run.dataset.classes.get_indexer(targets[test["observation_id"]])
    return test.assign(label=labels, path=f"{run.context.data}/" + test["location"])


def macro_f1(test: pd.DataFrame, logits: np.ndarray) -> float:
    """In points. logits: [photos, views, classes]."""
    return 100 * float(f1_score(test["label"], logits.mean(1).argmax(1), average="macro"))


def stock_run(run: Pipeline, seed: int, compiled: bool = False, workers: int = 0):
    """The trainer, its batches, and how many they are."""
    job, machine = run.jobs[0], steps.this_machine()
    for seeding in (random.seed, np.random.seed, torch.manual_seed):
        seeding(seed)
    labels, training = job.labels(job.train), job.config.training
    count = len(job.train) // training.batch * training.epochs
    trainer = stock.Trainer(job.config, np.bincount(labels), count, machine.device, machine.dtype, compiled)
    paths = (f"{run.context.data}/" + job.train["location"]).tolist()
    return trainer, stock.training_batches(job.config, paths, labels, workers), count


def stock_seconds(run: Pipeline) -> dict[str, float]:
    """Of the whole run, for each way to set timm up. The first step, which compiles, is counted once."""
    machine, seconds = steps.this_machine(), {}
    ways = (
        [(True, False), (False, False), (False, True)]
        if machine.device.type == "cpu"
        else [(True, False), (True, True)]
    )
    for fused, compiled in ways:
        trainer, batches, count = stock_run(run, 0, compiled, machine.workers)
        marks = [time.perf_counter()]
        for batch in itertools.islice(batches, 2 + TIMED_STEPS):
            trainer.attending(fused).step(*batch)
            machine.synchronise()
            marks.append(time.perf_counter())
        name = f"{'fused' if fused else 'plain'} attention{', compiled' if compiled else ''}"
        seconds[name] = marks[2] - marks[0] + (marks[-1] - marks[2]) / TIMED_STEPS * (count - 2)
    return seconds


def predictions(run: Pipeline, test: pd.DataFrame) -> tuple[dict[str, float], dict[str, float]]:
    """One trained model, asked with ten crops by stock timm and with its own views by us: scores and seconds."""
    job, machine, classes = run.jobs[0], steps.this_machine(), run.dataset.classes
    weights = load_weights(job.weights.files[0], classes.tolist())
    trainer = stock.Trainer(steps.untrained(job.config), [1] * len(classes), 2, machine.device, machine.dtype)
    trainer.network.load_state_dict({key.removeprefix("backbone."): value for key, value in weights.items()})
    network, items = (
        restore(job.config, weights, len(classes), machine.device),
        photo_views(job.data, test, job.config, job.config.tta.view_names),
    )

    def timed(work, *arguments):
        began = time.perf_counter()
        return work(*arguments), time.perf_counter() - began

    def ten_crops(asked, fused, rows):
        paths = test["path"].iloc[rows].tolist()
        return asked.attending(fused).ten_crop_logits(job.config, paths, workers=machine.workers)

    def our_views(rows):
        return np.concatenate([part for _, part in infer(network, items, [rows], machine, "")])

    ways = list(itertools.product((trainer, trainer.halved()), (True, False)))
    way = min(ways, key=lambda way: min(timed(ten_crops, *way, range(8))[1] for _ in range(3)))
    # In turns, since a shared machine's speed drifts. Loader processes would start anew for each turn.
    turns = [range(len(test))] if machine.workers else chunks(len(test))
    sides = zip(*((timed(ten_crops, *way, rows), timed(our_views, rows)) for rows in turns), strict=True)
    logits, seconds = {}, {}
    for name, side in zip(("ten crops", "ours"), sides, strict=True):
        parts, spent = zip(*side, strict=True)
        logits[name], seconds[name] = np.concatenate(parts), sum(spent)
    logits["centre"] = logits["ten crops"][:, [CENTRE]]
    return {name: macro_f1(test, values) for name, values in logits.items()}, seconds


def rows(data: Path, answers: Path) -> list[Row]:
    training, results = [], []
    with tempfile.TemporaryDirectory() as out:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = out  # so that compiling is paid for
        baseline = stock_seconds(opened("tiny-paper", data, out))
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as out:  # so that no seed finds another's cache
            run = opened("tiny-fast", data, out, seed)
            training.append(run_script("03_train.py", *run.context.flags).seconds)
            results.append(predictions(run, labelled_test(run, answers)))
    scores, seconds = (pd.DataFrame(part) for part in zip(*results, strict=True))
    stored = json.loads(STORED.read_bytes())["macro_f1"]
    by_seed = {"baseline": stored, **scores.to_dict("list")}
    return [
        Row(
            "training",
            min(baseline.values()) / np.mean(training),
            "x",
            3,
            details={"timm's seconds": baseline, "ours": training},
        ),
        Row(
            "its macro F1 over the baseline's, centre crop",
            scores["centre"].mean() - np.mean(stored),
            "points",
            -0.5,
            details=by_seed,
        ),
        Row("prediction", seconds["ten crops"].sum() / seconds["ours"].sum(), "x", 5, details=seconds.to_dict("list")),
        Row("its macro F1 over ten crops'", (scores["ours"] - scores["ten crops"]).mean(), "points", -0.5),
    ]


def train_baseline(data: Path, answers: Path, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = opened("tiny-paper", data, out)
        trainer, batches, _ = stock_run(run, seed)
        for batch in batches:
            trainer.attending(fused=trainer.device.type != "cpu").step(*batch)
        test = labelled_test(run, answers)
        return macro_f1(test, trainer.ten_crop_logits(run.jobs[0].config, test["path"].tolist(), [CENTRE]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--answers", type=Path, required=True)
    options = parser.parse_args()
    scores = [round(train_baseline(options.data, options.answers, seed), 2) for seed in SEEDS]
    STORED.write_text(json.dumps({"seeds": SEEDS, "macro_f1": scores}) + "\n")
