"""What is in the data, said before any training is paid for."""

from pathlib import Path
from typing import Any

import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.metadata import is_known_code

TAIL_PHOTOS = 10
LISTED = 10
CONFLICT, SHARED = "copy with different labels", "copy shared by train and test"


def audit(dataset: Dataset, problems: pd.DataFrame) -> dict[str, Any]:
    train, test = dataset.train, dataset.test
    sizes = train["usable"].groupby(train["class_id"]).sum()
    facts: dict[str, Any] = {
        "layout": dataset.layout,
        "classes": len(sizes),
        "class_size": {"least": int(sizes.min()), "median": float(sizes.median()), "most": int(sizes.max())},
        "tail_classes": int((sizes < TAIL_PHOTOS).sum()),
        "classes_without_photos": sizes.index[sizes == 0].tolist(),
        "notes": list(dataset.notes),
    }
    for split, photos in (("train", train), ("test", test)):
        facts[split] = {
            "photos": len(photos),
            "observations": photos["observation_id"].nunique(),
            "observations_without_photos": int((~photos["usable"].groupby(photos["observation_id"]).any()).sum()),
            "problems": photos.loc[photos["problem"] != "", "problem"].str.split(":").str[0].value_counts().to_dict(),
        }
    originals = dataset.photos.drop_duplicates("file_path")["original"][lambda original: original != ""]
    facts["copies"] = {
        "photos": int(originals.duplicated(keep=False).sum()),
        "with_different_labels": int(problems["problem"].str.startswith(CONFLICT).sum()),
        "shared_by_train_and_test": int(problems["problem"].str.startswith(SHARED).sum()),
    }
    bursts = dataset.photos.drop_duplicates("file_path")["burst"][lambda burst: burst != ""]
    facts["bursts"] = {"count": bursts.nunique(), "photos": len(bursts)}
    if "code" in dataset.default_fields:
        seen, asked = set(train["code"].unique()) - {UNKNOWN}, set(test["code"].unique()) - {UNKNOWN}
        facts["codes"] = {
            "in_train": len(seen),
            "unknown_photos": int((dataset.photos["code"] == UNKNOWN).sum()),
            "only_in_test": sorted(asked - seen),
            "not_iso": sorted(code for code in seen | asked if not is_known_code(code)),
        }
    return facts


def describe(facts: dict[str, Any], dataset: Dataset, problems: pd.DataFrame, listing: Path) -> str:
    sizes = facts["class_size"]
    lines = [f"Audit of {dataset.folder} ({facts['layout']})"]
    for split in ("train", "test"):
        counts = facts[split]
        faults = ", ".join(f"{count:,} {kind}" for kind, count in counts["problems"].items())
        if not faults:
            faults = "none missing or unreadable" if counts["photos"] else "so there will be no submission"
        lines.append(f"{split}: {counts['photos']:,} photos of {counts['observations']:,} observations; {faults}")
    lines.append(
        f"classes: {facts['classes']:,}, with {sizes['least']:,} to {sizes['most']:,} photos "
        f"(median {sizes['median']:g}); tail: {facts['tail_classes']:,} have under {TAIL_PHOTOS}; "
        f"such as {some(dataset.classes[:3])}"
    )
    if facts["classes_without_photos"]:
        lines.append(f"classes with no usable photo: {some(facts['classes_without_photos'])}")
    if codes := facts.get("codes"):
        lines.append(
            f"codes: {codes['in_train']} in train; unknown for {codes['unknown_photos']:,} photos; "
            f"only in test: {some(codes['only_in_test']) or 'none'}; not ISO: {some(codes['not_iso']) or 'none'}"
        )
    if blind := facts["test"]["observations_without_photos"]:
        lines.append(f"{blind:,} test observations have no usable photo, and are answered from their metadata")
    if (copies := facts["copies"])["photos"]:
        lines.append(
            f"copies: {copies['photos']:,} photos have one; {copies['with_different_labels']:,} differ in label; "
            f"{copies['shared_by_train_and_test']:,} are shared by train and test"
        )
    if (bursts := facts["bursts"])["photos"]:
        lines.append(
            f"bursts: {bursts['count']:,}, of {bursts['photos']:,} photos taken seconds apart; each stays in one fold"
        )
    if len(problems):
        lines += [f"  {row.file_path}: {row.problem}" for row in problems[:LISTED].itertuples()]
        lines.append(f"the whole list is in {listing}")
    return "\n  ".join(lines + facts["notes"])


def list_problems(dataset: Dataset) -> pd.DataFrame:
    """split, file_path, problem: each faulty photo, then the copies that can mislead a model or a score."""
    photos = dataset.photos
    copies = photos[(photos["original"] != "") & photos["original"].duplicated(keep=False)].sort_values(
        "original", kind="stable"
    )
    labels = copies["class_id"].replace("", None).groupby(copies["original"]).transform("nunique")
    splits = copies.groupby("original")["split"].transform("nunique")
    problems = [
        photos[photos["problem"] != ""],
        copies[labels > 1].assign(problem=lambda rows: f"{CONFLICT}: set " + rows["original"].str[:8]),
        copies[splits > 1].assign(problem=lambda rows: f"{SHARED}: set " + rows["original"].str[:8]),
    ]
    return pd.concat(problems)[["split", "file_path", "problem"]]


def refuse_too_many_bad_photos(dataset: Dataset, limit: float, problems: Path) -> None:
    """Each split is held to the limit, so that a large training set cannot hide half a test download."""
    for split, photos in (("train", dataset.train), ("test", dataset.test)):
        bad = int((~photos["usable"]).sum())
        if bad > limit * len(photos) or (bad and bad == len(photos)):
            raise InputError(
                f"{bad:,} of the {len(photos):,} {split} photos ({bad / len(photos):.1%}) are missing or unreadable, "
                f"and the limit is {limit:.1%}. They are listed in {problems}. Finish the download, or go on without "
                f"them: --set data.max_bad_photos={min(1, bad / len(photos) + 0.01):.2f}"
            )
