"""Any download but the named ones: photos in any folders, with labels in tables or in the folders' names."""

from contextlib import suppress
from dataclasses import replace

import pandas as pd

from snakeclef.console import flag, some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_ids, places
from snakeclef.tables.csv_reader import find_headers
from snakeclef.tables.data_folder import split_of
from snakeclef.tables.dataset import Dataset, by_photo
from snakeclef.tables.download import Download
from snakeclef.tables.headers import COUNTRY_HEADERS, NAME_HEADERS, is_taxonomic
from snakeclef.tables.json_reader import CATEGORY_NAME
from snakeclef.tables.labels import possible_labels, sort_alike, with_labels, with_samples_labels
from snakeclef.tables.layouts.folders import NoLabels, folder_rows
from snakeclef.tables.merging import FOLDERS, Parts, merge_rows
from snakeclef.tables.metadata import is_known_code
from snakeclef.tables.photo_rows import read_rows
from snakeclef.tables.table_files import Table

BY_FOLDERS = "a folder for each class"


def read_general(download: Download) -> tuple[Dataset, list[pd.DataFrame]]:
    """Also the test tables' own cells, by observation id, for a sample submission to refer to."""
    tables, parts = _read_parts(download)
    rows = merge_rows(download, tables, parts)
    first = next((table for table in tables if table.labels is not None), None)
    if first and first.labels is not None and is_taxonomic(first.cells) and FOLDERS not in parts:
        for header in find_headers(rows, NAME_HEADERS)[:1] if first.labels.str.fullmatch(r"-?\d*").all() else ():
            rows["name"] = rows[header].mask(rows[header] == UNKNOWN, "")
        rows = rows.drop(columns=CATEGORY_NAME, errors="ignore")
    photos, notes = pd.Series(download.photos, dtype=str), []
    if len(loose := photos[places(photos, rows["location"]) < 0].tolist()):
        if FOLDERS in parts:
            loose.sort(key=lambda path: "/" in path.removeprefix(download.wrapper))
            notes = [f"{len(loose):,} photos are in no class's folder, and are left out: {some(loose, 3)}"]
        else:
            download.uses[some(loose, 2)] = "not used: no table labels them, or they are read in another size"
    if FOLDERS in parts:
        path, label = rows.loc[rows["split"] != "test", ["location", "label"]].iloc[0]
        download.uses["the photos' paths"] = f"labels, such as {label} for {path}"
    layout = BY_FOLDERS if FOLDERS in parts else "tables beside photos"
    dataset = with_samples_labels(download, by_photo(download.folder, layout, rows, notes))
    test = dataset.test.drop_duplicates("location").set_index("location")["observation_id"]
    tests = []
    for table in tables:
        if (is_test := places(parts[table.name]["location"], test.index) >= 0).any():
            theirs = parts[table.name][is_test]
            tests.append(table.cells[is_test].set_axis(theirs["observation_id"].fillna(theirs["location"].map(test))))
    return replace(dataset, default_fields=_default_fields(dataset)), tests


def _read_parts(download: Download) -> tuple[list[Table], Parts]:
    """Labels come from a column that is plainly the label; else from the folders; else from the only column left."""
    settings, listings = download.settings, _listings(download)
    by_folders = settings.class_depth or settings.labels_in_names
    if by_folders and settings.label_column:
        raise InputError("data.label_column and data.class_depth or labels_in_names both say where the labels are.")
    tables = listings if by_folders else with_labels(download, listings)
    parts = _table_parts(download, tables)
    labelling = [table for table in tables if table.labels is not None and table.split not in ("val", "test")]
    if settings.label_column and not any(table.labels is not None for table in tables):
        raise InputError(f"data.label_column is {settings.label_column!r}, but {_columns(download, listings)}.")
    if labelling:
        return tables, _with_folders_if_alike(download, labelling, parts)
    try:
        folders = folder_rows(download, _test_folders(download, parts))
    except NoLabels:
        tables = tables if by_folders else with_labels(download, listings, guess=True)
        if any(table.labels is not None and table.split != "test" for table in tables):
            return tables, _table_parts(download, tables)
        if training := [table for table in tables if table.split != "test" and table.cells.shape[1] > 1]:
            advice = "Name the label's column: --set data.label_column=NAME"
            raise InputError(f"No column is plainly the label: {_columns(download, training)}. {advice}") from None
        raise
    except InputError as error:
        columns = [name for table in tables if table.split != "test" for name in possible_labels(download, table)]
        advice = f" If a table has the labels: {flag('data.label_column', columns[0])}" if columns else ""
        raise InputError(f"{error}{advice}") from None
    if not by_folders:
        tables = [_beside_folders(download, table, parts[table.name], folders) for table in tables]
        parts = _table_parts(download, tables)
    return tables, {FOLDERS: folders} | parts


def _listings(download: Download) -> list[Table]:
    """The tables that name photos. One that should, and does not, stops the run, as does a setting that none suits."""
    settings, listings = download.settings, [table for table in download.tables if table.photos is not None]
    for table in download.tables:
        is_expected = download.role(table.name) or (split_of(table.path.stem) and table.has_file_names)
        is_first = table.has_usual_name and table.split and not any(other.split == table.split for other in listings)
        if table.photos is None and (is_expected or is_first) and (table.split == "train" or listings or is_expected):
            raise InputError(
                f"None of the photos in {table.path}, whose first row is {some(table.cells.iloc[0], 4)}, is in the "
                "data folder. Unpack them there, name their column with --set data.photo_column=NAME, "
                f"or do without the table: {flag('data.ignore', [table.name])}"
            )
    for setting in ("photo_column", "observation_column"):
        header = getattr(settings, setting)
        if header and not any(find_headers(table.cells, [header]) for table in listings):
            raise InputError(f"data.{setting} is {header!r}, but {_columns(download, listings)}.")
    return listings


def _columns(download: Download, tables: list[Table]) -> str:
    said = [f"{table.path} has the columns {some(table.cells.columns, 12)}" for table in tables[:2]]
    return ", and ".join(said) or f"no table in {download.folder} lists the photos. Unset it, or add the table"


def _table_parts(download: Download, tables: list[Table]) -> Parts:
    first = next((table for table in tables if table.labels is not None), next(iter(tables), None))
    columns = first.cells.columns.tolist() if first else []
    if first and is_taxonomic(first.cells) and find_headers(first.cells, COUNTRY_HEADERS):
        columns.append("code")
    parts, sample = {}, download.sample
    for table in tables:
        rows = read_rows(table, download.locator, download.settings, columns)
        parts[table.name] = _with_samples_ids(rows, table, sample) if sample else rows
    if sample and sample.photos is not None and not any((rows["split"] == "test").any() for rows in parts.values()):
        listed = replace(sample, cells=sample.cells.iloc[:, :1], split="test")  # Its labels are placeholders.
        parts[sample.name] = read_rows(listed, download.locator, download.settings, columns)
    return parts


def _with_samples_ids(rows: pd.DataFrame, table: Table, sample: Table) -> pd.DataFrame:
    """An unlabelled row whose id the sample has is a test row. Photos that share an id are one observation."""
    for header in find_headers(table.cells, sample.cells.columns[:1].tolist()):
        ids, asked = as_ids(table.path, table.cells[header]), as_ids(sample.path, sample.cells.iloc[:, 0])
        is_asked = rows["split"].isna() & (rows["label"].fillna("") == "") & (places(ids, asked) >= 0)
        rows = rows.assign(split=rows["split"].mask(is_asked, "test"))
        if (rows["split"] == "test").all() and ids.nunique() < rows["location"].nunique():
            rows["observation_id"] = rows["observation_id"].fillna(ids)
    return rows


def _test_folders(download: Download, parts: Parts) -> set[str]:
    """Those that hold nothing but photos that a table has for testing."""
    test = {path for rows in parts.values() for path in rows["location"][rows["split"] == "test"].tolist()}
    others = {path.rpartition("/")[0] for path in download.photos if path not in test}
    return {path.rpartition("/")[0] for path in test} - others


def _with_folders_if_alike(download: Download, labelling: list[Table], parts: Parts) -> Parts:
    """A table that repeats the folders' labels adds only its metadata. One that differs must list most photos."""
    if any(table.has_usual_name or download.role(table.name) or is_taxonomic(table.cells) for table in labelling):
        return parts
    folders = None
    with suppress(InputError):
        folders = folder_rows(download, _test_folders(download, parts))
    if folders is None:
        return parts
    listed = pd.concat([parts[table.name][["location", "label"]] for table in labelling])
    at = places(listed["location"], folders["location"])
    if (at >= 0).any() and (folders["label"].to_numpy()[at[at >= 0]] == listed["label"].to_numpy()[at >= 0]).all():
        return {FOLDERS: folders} | parts
    if 2 * (at >= 0).sum() < (folders["split"] != "test").sum():
        name = labelling[0].name
        raise InputError(
            f"{download.folder}: {name} labels {len(listed):,} photos, and the folders label {len(folders):,} "
            f"otherwise. Choose: {flag('data.train', [name])}, or data.ignore for the folders."
        )
    return parts


def _beside_folders(download: Download, table: Table, rows: pd.DataFrame, folders: pd.DataFrame) -> Table:
    """Under any header, a table may have the labels of photos in no class's folder, or other labels than theirs."""
    train, columns = folders[folders["split"] != "test"], possible_labels(download, table)
    labels = rows["location"].map(train.set_index("location")["label"])
    if table.labels is not None:
        if table.labels.nunique() > 1 and not table.labels.isin(train["label"]).any():
            raise InputError(
                f"{table.path} has labels such as {some(table.labels.unique(), 3)}, and no class folder has one of "
                f"them. Rename the folders, or do without the labels: {flag('data.ignore', [table.name])}"
            )
    elif labels.isna().all():
        if len(found := [name for name in columns if table.cells[name].isin(train["label"]).all()]) == 1:
            return replace(table, labels=table.cells[found[0]]) if table.split != "test" else table
    elif columns and not any(sort_alike(table.cells[name][labels.notna()], labels.dropna()) for name in table.cells):
        raise InputError(
            f"{table.path} lists the photos, so the label could be its column {some(columns)}, or the folders "
            f"{some(sorted(labels.dropna().unique()), 3)}. Choose: {flag('data.label_column', columns[0])}, "
            "or data.class_depth=1 for the folders."
        )
    return table


def _default_fields(dataset: Dataset) -> tuple[str, ...]:
    """`code`, if it holds countries: a species' code would give the label away. Only if the test photos have it."""
    if "code" not in dataset.photos or (len(dataset.test) and (dataset.test["code"] == UNKNOWN).all()):
        return ()
    codes = dataset.train["code"][lambda code: code != UNKNOWN].value_counts()
    return ("code",) if codes[codes.index.map(is_known_code).to_numpy(bool)].sum() > 0.8 * codes.sum() else ()
