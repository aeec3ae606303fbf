"""What an exported model is asked about: one observation's photos, a folder of photos, or a test table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from snakeclef import imaging
from snakeclef.config.recipe import DataConfig
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_flags, as_ids, as_paths, is_blank
from snakeclef.tables.csv_reader import find_headers, plain, read_columns
from snakeclef.tables.data_folder import holds_anything, list_photos, survey
from snakeclef.tables.dataset import THEIRS, Submission
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata, is_known_code
from snakeclef.tables.photo_rows import OBSERVATION_HEADERS, Headers, Locator, photo_cells, read_rows

TABLE_ENDINGS = (".csv", ".tsv")


class Columns(NamedTuple):
    """Those of the tables that the model was trained on."""

    submission: Sequence[str]
    fields: Sequence[str]
    named: DataConfig


@dataclass(frozen=True)
class Query:
    folder: Path
    photos: pd.DataFrame  # location (from `folder`), observation_id, and the metadata that are given
    form: Submission | None = None  # None for one observation
    is_table: bool = False

    @classmethod
    def of(cls, paths: Sequence[Path], columns: Columns, folder: Path | None) -> Self:
        """`folder` holds a table's photos."""
        if not paths:
            raise InputError("Name the photos of one observation, or a folder of photos, or a test table.")
        label = columns.submission[1] if len(columns.submission) == 2 else "label"
        if len(paths) == 1 and paths[0].suffix.lower() in TABLE_ENDINGS:
            return cls._table(paths[0], columns, label, folder or paths[0].parent)
        if len(paths) == 1 and paths[0].is_dir():
            if not (names := pd.Series(list_photos(paths[0]), dtype=str)).size:
                raise InputError(f"{paths[0]} holds no photos.")
            form = Submission(("file_path", label), names.to_numpy(), names.to_numpy())
            return cls(paths[0], pd.DataFrame({"location": names, "observation_id": names}), form)
        for path in paths:
            if path.is_dir() or path.suffix.lower() in TABLE_ENDINGS:
                raise InputError(f"{path} is not a photo. Give a folder or a table on its own.")
            if not (check := imaging.check(path)).digest:
                raise InputError(f"{path} is {check.problem}.")
        return cls(Path(), pd.DataFrame({"location": list(dict.fromkeys(map(str, paths))), "observation_id": ""}))

    @classmethod
    def _table(cls, path: Path, columns: Columns, label: str, folder: Path) -> Self:
        # A new table may have the usual headers, where the training table had its own.
        both = zip(Headers.of(columns.named), Headers.of(DataConfig()), strict=True)
        headers = Headers(*(named + usual for named, usual in both))
        table = read_columns(path, {f"for the photo, such as {headers.photo[0]}": headers.photo})
        folder, locator = _locator(path, table, headers, folder)
        names = [field.removesuffix(THEIRS) for field in columns.fields]
        rows = read_rows(path, table, "test", headers._replace(label=()), names, locator)
        cells = photo_cells(path, table, "test", headers, locator)
        rows["observation_id"] = rows["observation_id"].mask(rows["observation_id"] == rows["location"], cells)
        photos = rows[["location", "observation_id", *(field for field in columns.fields if field in rows)]]
        for field in photos.columns.intersection(list(FLAG_FIELDS)):
            as_flags(path, photos[field])

        wanted = columns.submission[0]
        id_header = next(iter(find_headers(table, [wanted, *OBSERVATION_HEADERS])), str(cells.name))
        firsts = photos.assign(id=as_ids(path, table[id_header]).mask(is_blank, cells)).drop_duplicates("id")
        header = wanted if plain(id_header) == plain(wanted) else id_header, label
        form = Submission(header, firsts["id"].to_numpy(), firsts["observation_id"].to_numpy())
        return cls(folder, photos.reset_index(drop=True), form, is_table=True)

    def knowing(self, metadata: Mapping[str, object], fields: Sequence[str]) -> tuple[Self, list[str]]:
        """With these values wherever the table has none; and the usual names among them that the model lacks."""
        photos, unused = self.photos.copy(), []
        for name, given in metadata.items():
            if given is None or given is pd.NA or given != given or (value := _as_value(name, given)) == UNKNOWN:
                continue
            if field := next((field for field in fields if plain(field.removesuffix(THEIRS)) == plain(name)), None):
                photos[field] = photos[field].replace(UNKNOWN, value) if field in photos else value
            elif plain(name) in ("code", "country", *FLAG_FIELDS):
                unused.append(name)
            else:
                raise InputError(f"This model has no field {name!r}. It has {some(fields, 20) or 'none'}.")
        return replace(self, photos=photos), unused


def _as_value(name: str, given: object) -> str:
    value = str(as_metadata(pd.Series([str(given).strip()], name=plain(name))).iloc[0])
    if plain(name) in FLAG_FIELDS and value not in ("True", "False", UNKNOWN):
        raise InputError(f"{name} is {given!r}, which is not a flag. Write True, False or unknown.")
    if plain(name) == "code" and value != UNKNOWN and not is_known_code(value):
        raise InputError(f"The code {given!r} is no country's. Write its two ISO letters, such as BR, or its name.")
    return value


def _locator(path: Path, table: pd.DataFrame, headers: Headers, folder: Path) -> tuple[Path, Locator]:
    """The folder below which the table's paths exist, which spares listing a whole download. Else all of `folder`."""
    if not holds_anything(folder):
        raise InputError(f"{folder} is empty, or not a folder. Name the photos' folder with --photos.")
    found = survey(folder)
    for header in find_headers(table, headers.photo):
        cells = as_paths(as_ids(path, table[header]))
        if root := found.photo_root(cells, "large", prefer="test"):
            return root, Locator(cells.unique().tolist())
    if not (paths := list_photos(folder)):
        raise InputError(f"{folder} holds no photos. Name the folder of those in {path} with --photos.")
    return folder, Locator(paths, f"is under {folder}. Name their folder with --photos.")
