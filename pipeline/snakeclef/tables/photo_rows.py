"""The one reader of a table's rows, for training and for `identify`."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from snakeclef.config.recipe import DataConfig
from snakeclef.tables.columns import as_flags, as_ids, as_paths, is_blank, map_values, refuse_empty, refuse_rows
from snakeclef.tables.csv_reader import find_headers, plain
from snakeclef.tables.data_folder import HELD_OUT, split_of
from snakeclef.tables.dataset import metadata_name
from snakeclef.tables.headers import COUNTRY_HEADERS, PHOTO_HEADERS, SPLIT_FLAGS, observation_header, split_headers
from snakeclef.tables.locator import AMBIGUOUS, Locator
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata
from snakeclef.tables.sightings import with_place_and_season
from snakeclef.tables.table_files import Table


def read_rows(table: Table, locator: Locator, settings: DataConfig, columns: Sequence[str]) -> pd.DataFrame:
    """location, split, label, observation_id, and the metadata, which are named as in `columns`.

    The split, label and observation are missing where the table does not give them.
    """
    assert table.photos is not None
    cells, nothing = table.cells, pd.Series(None, table.cells.index, dtype=str)
    if (splits := _split_column(table)) is None:
        rows = pd.DataFrame({"location": _locations(table, locator), "split": table.split or nothing})
    else:
        rows = pd.DataFrame({"location": nothing, "split": splits})
        for split, own in splits.groupby(splits.to_numpy()).indices.items():
            labels = None if table.labels is None else table.labels.iloc[own]
            part = replace(table, split=str(split), photos=table.photos.iloc[own], labels=labels)
            rows.iloc[own, 0] = _locations(part, locator).array
    rows["label"] = nothing if table.labels is None else table.labels
    observation = observation_header(cells, settings)
    rows["observation_id"] = as_ids(table.path, cells[observation]).mask(is_blank) if observation else nothing
    photo_headers = find_headers(cells, [settings.photo_column] if settings.photo_column else PHOTO_HEADERS)
    used = {*photo_headers, table.photos.name, observation, None if table.labels is None else table.labels.name}
    if table.labels is not None and table.labels.name not in cells:  # One-hot columns would give the label away.
        used |= set(table.labels.unique())
    spellings = {plain(name): name for name in (*columns, "code", *FLAG_FIELDS)}
    for header in [header for header in cells.columns if header not in used]:
        name = metadata_name(spellings.get(plain(header), header))
        rows[name] = as_metadata(cells[header].rename(name))
    for header in find_headers(cells, COUNTRY_HEADERS)[:1] if "code" in columns and "code" not in rows else ():
        rows["code"] = as_metadata(cells[header].rename("code"))
    return with_place_and_season(rows)


def _split_column(table: Table) -> pd.Series | None:
    """One table may hold every split, and its test rows must not train."""
    for header in split_headers(table.cells) if table.split in (None, "train") else ():
        splits = map_values(table.cells[header], split_of)
        holds_out = (splits == "train").any() and any(re.search(HELD_OUT, one) for one in table.cells[header].unique())
        if holds_out or splits.isin(["val", "test"]).any():
            refuse_rows(table.path, table.cells[header], splits.isna(), "is not train, val or test")
            return splits
    for header in find_headers(table.cells, list(SPLIT_FLAGS)) if table.split in (None, "train") else ():
        flags = as_flags(table.path, table.cells[header])
        return (flags == SPLIT_FLAGS[plain(header)]).map({True: "test", False: "train"}).astype(str)
    return None


def _locations(table: Table, locator: Locator) -> pd.Series:
    """A photo that is not there keeps its cell, and is reported as missing."""
    assert table.photos is not None
    cells, split = table.photos, table.split
    refuse_empty(table.path, cells)
    found = locator.find(cells, split, table.beside)
    if (found == AMBIGUOUS).any() and not split:  # The splits use the same names.
        found = locator.find(cells, split := "test" if table.labels is None else "train", table.beside)
    if (found == AMBIGUOUS).any() and table.labels is not None:  # So do the classes' folders.
        in_class = locator.find(table.labels + "/" + cells, split)
        found = found.mask((found == AMBIGUOUS) & (in_class != ""), in_class)
    advice = "Write its path, or give identify its folder with --photos, or give a run --set 'data.ignore=[FOLDER]'"
    refuse_rows(table.path, cells, found == AMBIGUOUS, f"could be any of several photos. {advice}")
    return found.mask(found == "", as_paths(cells)) if (found == "").any() else found
