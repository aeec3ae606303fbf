"""Time and peak memory of every command, on small generated photos, for a ViT, a ConvNet and a PIM member.

Run it at two sizes: memory should hardly grow with the photos.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from measure import apart, run_snakeclef

CLASSES = 50
MEMBERS = {
    "vit": 'backbone = "test_vit"',
    "convnet": 'backbone = "test_resnet"',
    "pim": 'backbone = "test_resnet"\nhead = "pim"\npim = {width = 32}',
}
SHARED = '[every_member]\npretrained = false\nsize = 32\nepochs = 1\nbatch = 256\nviews = "centre"\n'


def write_photos(folder: Path, count: int) -> None:
    """A fifth of them to test."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / ("test" if number % 5 == 0 else f"train/class{rng.integers(CLASSES)}") / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (8, 10, 3), np.uint8)).resize((50, 40), Image.Resampling.BILINEAR).save(
            path
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=300_000)
    parser.add_argument("--members", nargs="+", default=list(MEMBERS), choices=MEMBERS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        apart(write_photos, folder / "data", options.photos)
        (folder / "wide.toml").write_text(
            SHARED + "".join(f"[members.{one}]\n{MEMBERS[one]}\n" for one in options.members)
        )
        flags = "--data", folder / "data", "--recipe", folder / "wide.toml", "--out", folder
        stages = "prepare", "folds", "train", "predict", "priors", "ensemble", "submit", "status", "run"
        commands = {stage: (stage, *flags) for stage in stages}
        commands["export"] = "export", folder / "model", *flags
        commands["identify"] = "identify", folder / "model", folder / "data/test", "--out", folder / "all.csv"
        for command, arguments in commands.items():
            usage = run_snakeclef(*arguments)
            print(f"{command:10}{usage.seconds:7.1f} s{usage.peak_gib:6.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
