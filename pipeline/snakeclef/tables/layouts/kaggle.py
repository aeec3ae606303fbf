"""A train.csv and perhaps a val.csv, a test.csv and a sample submission, beside folders of photos."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from snakeclef.config.recipe import DataConfig
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_ids, places, refuse_rows
from snakeclef.tables.csv_reader import find_headers, plain, read_columns
from snakeclef.tables.data_folder import SPLIT_NAMES, Survey, split_of
from snakeclef.tables.dataset import Dataset, Submission, by_photo
from snakeclef.tables.metadata import is_known_code
from snakeclef.tables.photo_rows import PHOTO_HEADERS, Headers, Locator, read_rows, split_of_photo

SPLIT_HEADERS = ("split", "subset", "set", "data_set", "partition")
TABLE_ENDINGS = ("", "labels", "metadata", "data")


def find_tables(survey: Survey) -> dict[str, Path]:
    """By split, and the sample submission as `sample`. Empty when there is no training table."""
    names = {start + end: split for start, split in SPLIT_NAMES.items() for end in TABLE_ENDINGS}
    names |= {"labels": "labels", "samplesubmission": "sample", "submissionformat": "sample"}
    found: dict[str, Path] = {}
    for file in survey.files:
        if file.suffix.lower() in (".csv", ".tsv") and (role := names.get(plain(file.stem))):
            if role in found and file.parent == found[role].parent:
                raise InputError(f"Both {found[role]} and {file.name} could be the {role} table. Move one away.")
            found.setdefault(role, file)
    if labels := found.pop("labels", None):  # beside a train.csv, it only lists the classes
        found.setdefault("train", labels)
    return found if "train" in found else {}


def read_kaggle(survey: Survey, files: dict[str, Path], photos: list[str], settings: DataConfig) -> Dataset:
    headers = Headers.of(settings)
    ids = (*headers.photo, *PHOTO_HEADERS, *headers.observation)
    sample = read_columns(files["sample"], {"id": ids}) if "sample" in files else None
    if sample is not None and sample.shape[1] == 2 and not settings.label_column:
        headers = headers._replace(label=(sample.columns[1], *headers.label))
    photo = {"for the photo (data.photo_column names it)": headers.photo}
    labelled = photo | {"for the label (data.label_column names it)": headers.label}
    labelled |= {settings.observation_column: headers.observation} if settings.observation_column else {}
    wanted = {"train": labelled, "val": labelled, "test": photo}
    tables = {split: read_columns(files[split], columns) for split, columns in wanted.items() if split in files}
    # One table may hold every split, and its test rows must not train.
    by_split = _follow_split_column(files["train"], tables["train"], tables.keys() - {"train"})
    tables, files = tables | by_split, files | dict.fromkeys(by_split, files["train"])
    if sample is not None and "test" not in tables:  # its labels are placeholders
        tables["test"], files = sample.iloc[:, :1], files | {"test": files["sample"]}
        headers = headers._replace(photo=(*headers.photo, *find_headers(tables["test"], ids)))
    headers = headers._replace(label=(_label_header(files["train"], tables["train"], headers.label, sample),))

    locator, columns = Locator(photos), list(tables["train"].columns)
    splits = [split for split in wanted if split in tables]
    parts = {split: read_rows(files[split], tables[split], split, headers, columns, locator) for split in splits}
    if "test" not in parts:
        parts["test"] = _unlisted_test_photos(photos, parts)
    dataset = by_photo(survey.folder, "tables beside photos", pd.concat(parts.values()).fillna(UNKNOWN))
    form = dataset.submission
    if sample is not None:
        form = _follow_sample(files["sample"], sample, tables["test"], parts["test"], dataset, locator)
    return replace(dataset, submission=form, default_fields=_default_fields(dataset))


def _follow_split_column(path: Path, table: pd.DataFrame, with_own_table: set[str]) -> dict[str, pd.DataFrame]:
    """The rows of each split, or nothing if no column names the splits."""
    for header in find_headers(table, SPLIT_HEADERS):
        splits = table[header].map(split_of)
        if splits.isin(["val", "test"]).any():
            refuse_rows(path, table[header], splits.isna(), "is not train, val or test")
            refuse_rows(path, table[header], splits.isin(with_own_table), "has a table of its own too. Keep one")
            return {split: table[splits == split] for split in {"train", *splits}}
    return {}


def _label_header(path: Path, train: pd.DataFrame, wanted: tuple[str, ...], sample: pd.DataFrame | None) -> str:
    """Two columns that sort the photos alike are one label. Two that do not are the user's to choose from."""
    best, *others = find_headers(train, wanted)
    if sample is None or plain(best) not in map(plain, sample.columns):
        for other in others:
            if not len(train[[best, other]].drop_duplicates()) == train[best].nunique() == train[other].nunique():
                raise InputError(
                    f"{path}: both {best} and {other} could be the label. Choose: --set data.label_column={best}"
                )
    return best


def _unlisted_test_photos(photos: list[str], parts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    listed = {path for rows in parts.values() for path in rows["location"].tolist()}
    test = [path for path in photos if path not in listed and split_of_photo(path) == "test"]
    return pd.DataFrame({"location": test, "observation_id": test, "split": "test", "label": ""}, dtype=str)


def _default_fields(dataset: Dataset) -> tuple[str, ...]:
    """`code`, if it holds countries: a species' code would give the label away. Only if the test photos have it."""
    if "code" not in dataset.photos or (len(dataset.test) and (dataset.test["code"] == UNKNOWN).all()):
        return ()
    codes = dataset.train["code"][lambda code: code != UNKNOWN].value_counts()
    return ("code",) if codes[codes.index.map(is_known_code).to_numpy(bool)].sum() > 0.8 * codes.sum() else ()


def _follow_sample(
    path: Path, sample: pd.DataFrame, test: pd.DataFrame, rows: pd.DataFrame, dataset: Dataset, locator: Locator
) -> Submission:
    """The sample's header, and its ids in its order. They are a column of the test table, or name the photos."""
    if sample.shape[1] != 2 and set(sample.columns[1:]) != set(dataset.classes):
        raise InputError(f"{path} needs an id and a label column, or an id and a column for each class. Move it away.")
    ids = as_ids(path, sample.iloc[:, 0])
    keys = [(as_ids(path, test[header]), ids) for header in find_headers(test, (sample.columns[0],))]
    for theirs, wanted in keys or [(rows["observation_id"], ids), (rows["location"], locator.find(ids, "test"))]:
        if ((found := places(wanted, theirs)) >= 0).all():
            return Submission(tuple(sample.columns), ids.to_numpy(), rows["observation_id"].to_numpy()[found])
    row = ids.index[found < 0][0]
    raise InputError(f"{path}, row {row}: {ids[row]!r} is not among the test photos. Use the sample for this test set.")
