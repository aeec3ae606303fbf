"""Whole commands, as a user starts them, on synthetic photos and an untrained ViT-tiny."""

import statistics
import sys
import tempfile
from pathlib import Path

from measure import PIPELINE, Row, run_command, run_snakeclef
from snakeclef.tables.synthetic import TEST_ROOT, write_download

BACKBONE = "vit_tiny_patch16_224"
RECIPE = f'[members.m]\nbackbone = "{BACKBONE}"\npretrained = false\nepochs = 1\nviews = "centre"\n'
BARE = f"""import timm, torch
with torch.no_grad():
    timm.create_model("{BACKBONE}").eval()(torch.zeros(1, 3, 224, 224))"""
ROUNDS = 5


def medians(**commands) -> dict[str, float]:
    """Timed in turns."""
    rounds = [{name: command().seconds for name, command in commands.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in commands}


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_download(folder / "data", most=10, test_each=25, side=256)
        (folder / "tiny.toml").write_text(RECIPE)
        flags = "--data", folder / "data", "--recipe", folder / "tiny.toml", "--out", folder
        run_snakeclef("run", *flags)
        run_snakeclef("export", folder / "model", *flags)
        photos, identify = folder / "data" / TEST_ROOT, ("identify", folder / "model")
        seconds = medians(
            help=lambda: run_snakeclef("--help"),
            rerun=lambda: run_command("bash", PIPELINE.parent / "run_all.sh", *flags),
            bare=lambda: run_command(sys.executable, "-c", BARE),
            one=lambda: run_snakeclef(*identify, next(photos.iterdir()), "--code", "BR"),
        )
        many = medians(
            predict=lambda: run_snakeclef("predict", "--redo", "predict", *flags),
            identify=lambda: run_snakeclef(*identify, photos, "--out", folder / "all.csv"),
        )
        many["photos"] = len(list(photos.iterdir()))
    return [
        Row("--help", seconds["help"], "s", at_most=0.5),
        Row("a rerun with nothing to do", seconds["rerun"], "s", at_most=3),
        Row(
            "identify on one photo, over importing timm and one pass",
            seconds["one"] / seconds["bare"],
            "x",
            at_most=1.3,
            details={"seconds": [seconds["one"], seconds["bare"]]},
        ),
        Row(
            "identify on a folder, over the predict stage",
            many["identify"] / many["predict"],
            "x",
            at_most=1.05,
            details=many,
        ),
    ]
