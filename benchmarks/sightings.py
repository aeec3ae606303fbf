"""The priors from coordinates and dates at full size, on synthetic sightings and scores.

Each species has a round range and a peak month, and each observer a home. An external member scores 20,000 test
sightings and as many labelled ones, from every fold: the scores of a million would take 40 GB.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pycountry

from measure import Row, apart, run_snakeclef
from snakeclef.tables.scores import Block, write_scores

SCORED, BLOCK = 20_000, 2_000


def write_data(folder: Path, sightings: int, species: int) -> None:
    rng, rows = np.random.default_rng(0), sightings + SCORED
    frequency = 1 / (np.arange(species) + 50)
    labels = np.r_[np.arange(species), rng.choice(species, rows - species, p=frequency / frequency.sum())]
    centres, radii = rng.uniform((-40, -170), (60, 170), (species, 2)), rng.uniform(0.5, 5, (species, 1))
    north, east = (centres[labels] + radii[labels] * rng.normal(size=(rows, 2))).T
    north, east = north.clip(-89, 89), (east + 180) % 360 - 180
    days = 365 * rng.integers(40, 54, rows) + labels % 365 + rng.normal(0, 40, rows)
    codes = np.array([country.alpha_2 for country in pycountry.countries])
    table = pd.DataFrame({"file_path": [f"{row}.jpg" for row in range(rows)], "label": labels})
    table = table.assign(
        decimalLatitude=north.round(5),
        decimalLongitude=east.round(5),
        eventDate=pd.to_datetime((days * 86400).astype(int), unit="s"),
        recordedBy=((north // 2 * 180 + east // 2) * 10 + rng.integers(0, 10, rows)).astype(int),
        code=codes[((north + 90) // 15 * 18 + (east + 180) // 20).astype(int)],
    )
    (folder / "data").mkdir()
    table[:sightings].to_csv(folder / "data/train.csv", index=False)
    table[sightings:].drop(columns="label").to_csv(folder / "data/test.csv", index=False)

    def blocks() -> Iterator[Block]:
        for start in range(sightings - SCORED, rows, BLOCK):
            block = table[start : start + BLOCK]
            logits = 3 * rng.standard_normal((len(block), species), np.float32)
            logits[np.arange(len(block)), block["label"]] += 9
            yield block[["file_path"]], logits

    write_scores(folder / "scores.parquet", pd.Index(map(str, range(species))), blocks())
    (folder / "sightings.toml").write_text('[members.outside]\nscores = "scores.parquet"\n')


def rows(sightings: int = 10**6, species: int = 10**4) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_data, folder, sightings, species)
        usage = run_snakeclef("run", "--data", folder / "data", "--recipe", folder / "sightings.toml", "--out", folder)
        steps = json.loads((folder / "submissions/sightings.json").read_text())["held_out"]["steps"]
    what, gains = f"a whole run on {sightings:,} sightings", {step["step"]: step["gain"] for step in steps[1:]}
    return [
        Row(what, usage.seconds, "s", at_most=300, details=gains),
        Row("its peak memory", usage.peak_gib, "GiB", at_most=8),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sightings", type=int, default=10**6)
    parser.add_argument("--species", type=int, default=10**4)
    print(*rows(**vars(parser.parse_args())), sep="\n")


if __name__ == "__main__":
    main()
