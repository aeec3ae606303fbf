"""What 0.1.0 stored differently. Its files are read where they are, so that paths to them keep working."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.config.keys import UNKEYED_VALUES, keyed_settings
from snakeclef.config.member import MemberConfig, TrainingStep
from snakeclef.errors import InputError
from snakeclef.tables.folds import ALWAYS_TRAINS, spans_folds
from snakeclef.tables.scores import read_small_table
from snakeclef.workspace import write_text

CHECKS = "checks-8bb8f079a5293d70.parquet"
START_DIGEST = "start.digest"
NOT_IN_KEY = {
    "folds", "final_fit", "start_from", "weights", "max_photos", "needs_bf16", "views", "merge_tokens", "weight",
    "head_first_penalty", "patches", "locator", "locator_size", "min_side", "max_side", "distil",
}  # fmt: skip
SAMPLES, SAMPLE_BYTES = 256, 2**16


def released_settings(config: MemberConfig, step: TrainingStep) -> list[dict[str, object]]:
    """What 0.1.0's key would hold for a model that is this step's result. It had one key, and one head_penalty."""
    steps, penalties = config.training_steps, config.steps
    if penalties.head_first_penalty not in (UNKEYED_VALUES["head_first_penalty"], penalties.head_penalty):
        return []
    if config.trains_with_locator:
        return []
    names = set(config.model_dump()) - NOT_IN_KEY
    if not (config.trains_on_views or step == "retrain classifier"):
        names.remove("crop_fraction")
    if step != steps[-1]:
        config = config.replace(head_last=False)
    variants = [config] if step != "fine-tune" else [config, config.replace(head_penalty=penalties.head_first_penalty)]
    return [keyed_settings(variant, names) for variant in variants]


def sampled_digest(checkpoint: Path | None) -> str:
    """How 0.1.0's keys knew a local checkpoint. It misses changes between the samples."""
    if checkpoint is None:
        return ""
    size = checkpoint.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with checkpoint.open("rb") as file:
        for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            file.seek(start)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def started_from(model_folder: Path, digest: str) -> bool:
    """A model that was found by its sampled digest belongs to the first whole checkpoint that it was found with."""
    record = model_folder / START_DIGEST
    return record.read_text("utf-8") == digest if record.exists() else model_folder.is_dir()


def record_start(model_folder: Path, digest: str) -> None:
    if model_folder.is_dir() and not (model_folder / START_DIGEST).exists():
        write_text(model_folder / START_DIGEST, digest)


def checked_photos(audit_folder: Path) -> pd.DataFrame | None:
    """location, digest and original, if 0.1.0 checked this data."""
    try:
        return read_small_table(audit_folder / CHECKS, ["location", "digest", "original"])
    except InputError:
        return None


def digests(file_paths: pd.Series, audit_folder: Path) -> pd.Series:
    """Of the photos in a folds file, or "". A photo's location is its file_path below some root."""
    checks = checked_photos(audit_folder)
    if checks is None:
        return pd.Series("", file_paths.index, dtype=str)
    depths = set(file_paths.str.count("/") + 1)
    by_ending = {
        "/".join(location.split("/")[-depth:]): digest
        for location, digest in zip(checks["location"].tolist(), checks["digest"].tolist(), strict=True)
        for depth in depths
    }
    return file_paths.map(by_ending).fillna("")


def with_split_copies_training(folds: np.ndarray, train: pd.DataFrame, audit_folders: list[Path]) -> np.ndarray:
    """Where a user's folds split the copies that 0.1.0 found, its models trained on all of them."""
    checks = next((checks for checks in map(checked_photos, audit_folders) if checks is not None), None)
    if checks is None:
        return folds
    originals = checks.drop_duplicates("digest").set_index("digest")["original"]
    as_found = train.assign(original=train["digest"].map(originals).fillna(""), burst="")
    return np.where(spans_folds(folds, as_found), ALWAYS_TRAINS, folds)
