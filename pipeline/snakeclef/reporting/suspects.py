"""The list of suspect labels: its part of the report, and its CSV."""

from typing import Any

import pandas as pd

from snakeclef.tables.dataset import Dataset

SHOWN = 30
CSV_COLUMNS = [
    "file_path", "observation_id", "class_id", "name", "suggested_class_id", "suggested_name", "margin",
    "photos_with_label",
]  # fmt: skip


def suspect_labels(checked: pd.DataFrame, dataset: Dataset, train: pd.DataFrame) -> tuple[dict[str, Any], pd.DataFrame]:
    """checked: as `scoring.suspects` gives it. The most suspect come first."""
    found = checked[checked["suggested"] >= 0].sort_values("margin", ascending=False, kind="stable")
    photos = train[["file_path", "observation_id", "class_id", "location"]].drop_duplicates("file_path")
    table = found.merge(photos, on="file_path")
    examples = photos[~photos["file_path"].isin(found["file_path"])].groupby("class_id")["location"].first()
    suggested = pd.Series(dataset.classes[table["suggested"]])
    table = table.assign(
        name=table["class_id"].map(dataset.names),
        suggested_class_id=suggested,
        suggested_name=suggested.map(dataset.names),
        photos_with_label=table["class_id"].map(train["class_id"].value_counts()),
    )
    shown = table[CSV_COLUMNS].assign(photo=table["location"], suggested_photo=suggested.map(examples).fillna(""))
    return {"checked": len(checked), "count": len(table), "first": shown[:SHOWN].to_dict("records")}, table[CSV_COLUMNS]
