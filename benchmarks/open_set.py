"""How often `identify` is sure of species that the model never saw.

    python benchmarks/open_set.py --data DIR [--answers FILE] --other DIR --work DIR [--recipe laptop]

Each draw leaves another fifth of the classes out, then trains, exports and identifies the labelled test photos.
The photos of --other show something else altogether. Blanks and noise are synthetic.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import snakeclef
from measure import link
from snakeclef.config.recipe import DataConfig
from snakeclef.tables.data_folder import list_photos
from snakeclef.tables.layouts import read_dataset

DRAWS = 5
OTHER_PHOTOS = 100  # in each draw


def write_blanks_and_noise(folder: Path, rng: np.random.Generator) -> None:
    blanks = [np.full((300, 400, 3), colour) for colour in (0, 128, 255, *rng.integers(0, 256, (5, 3)))]
    noise = [rng.integers(0, 256, (side, side, channels)) for side in (8, 32, 128, 512) for channels in (1, 3)]
    for kind, arrays in (("blank", blanks), ("noise", noise)):
        (folder / kind).mkdir()
        for number, pixels in enumerate(arrays):
            photo = Image.fromarray(pixels.squeeze().astype(np.uint8))
            photo.resize((400, 300), Image.Resampling.BICUBIC).save(folder / kind / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "other", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--answers", type=Path, help="observation id and class id, where the data has no test labels")
    parser.add_argument("--recipe", default="laptop")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    dataset, rng = read_dataset(options.data, DataConfig()), np.random.default_rng(options.seed)
    test = dataset.test.assign(class_id=dataset.test["answer"])
    if options.answers:
        answers = pd.read_csv(options.answers, dtype=str, index_col=0).iloc[:, 0]
        test = test.assign(class_id=test["observation_id"].map(answers)).dropna(subset="class_id")
    classes, others = rng.permutation(dataset.classes), rng.permutation(list_photos(options.other))

    results = []
    for draw in range(DRAWS):
        unseen, folder = classes[draw::DRAWS], options.work / f"draw{draw}"
        shutil.rmtree(folder, ignore_errors=True)
        for name, rows in dataset.train[~dataset.train["class_id"].isin(unseen)].groupby("class_id"):
            link(folder / "data" / str(name), [dataset.folder / location for location in rows["location"]])
        for kind, rows in test.groupby(np.where(test["class_id"].isin(unseen), "unseen", "known")):
            link(folder / "asked" / str(kind), [dataset.folder / location for location in rows["location"]])
        link(folder / "asked/other", [options.other / name for name in others[draw::DRAWS][:OTHER_PHOTOS]])
        write_blanks_and_noise(folder / "asked", rng)

        snakeclef.run(folder / "data", options.recipe, options.work / "out", export=folder / "model")
        named = snakeclef.load(folder / "model").identify(folder / "asked")
        named = named.assign(draw=draw, kind=named["observation_id"].str.split("/").str[0])
        named.to_csv(folder / "identified.csv", index=False)
        results.append(named)

    table = pd.concat(results)
    print("\nThe share that is sure, in each draw:")
    print(table.pivot_table("sure", "kind", "draw").to_string(float_format="{:.3f}".format))
    print("\nOver all the draws:")
    totals = table.groupby("kind").agg(photos=("sure", "size"), sure=("sure", "mean"), familiar=("familiar", "mean"))
    print(totals.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
