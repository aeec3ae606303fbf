"""What an exported model is asked about: one observation's photos, a folder of photos, or a test table."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from snakeclef import imaging
from snakeclef.config.recipe import DataConfig
from snakeclef.console import some, warn
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_flags, as_ids, as_paths, is_blank
from snakeclef.tables.csv_reader import find_headers, plain
from snakeclef.tables.data_folder import (
    PATHS_TRIED,
    PHOTO_FILE,
    TABLE_ENDINGS,
    holds_anything,
    list_files,
    list_photos,
    split_of,
    survey,
)
from snakeclef.tables.dataset import THEIRS, Cells, Submission
from snakeclef.tables.download import is_a_submission, is_named_like_a_sample
from snakeclef.tables.exif import read_exif
from snakeclef.tables.headers import OBSERVATION_HEADERS, PHOTO_HEADERS
from snakeclef.tables.locator import Locator
from snakeclef.tables.metadata import FLAG_FIELDS, as_metadata, is_known_code
from snakeclef.tables.photo_column import with_photos
from snakeclef.tables.photo_rows import read_rows
from snakeclef.tables.sample import follow_sample, kind_of_cells
from snakeclef.tables.sightings import HEADERS, from_flags, warn_of_unusable, with_place_and_season
from snakeclef.tables.submission import read_submission
from snakeclef.tables.table_files import Table, read_cells

FOLDERS_ABOVE = 3  # in which a sample submission is looked for


class Columns(NamedTuple):
    """Of the tables that the model was trained on, and of their submission."""

    submission: tuple[str, ...]
    cells: Cells
    names: pd.Series  # by class id
    fields: Sequence[str]
    named: DataConfig


@dataclass(frozen=True)
class Query:
    folder: Path
    photos: pd.DataFrame  # location (from `folder`), observation_id, and the metadata that are given
    form: Submission | None = None  # None for one observation
    is_table: bool = False
    sample: Path | None = None  # the sample submission that gave the form

    @classmethod
    def of(cls, paths: Sequence[Path], columns: Columns, folder: Path | None, sample: Path | None = None) -> Self:
        """`folder` holds a table's photos. Without `sample`, one nearby is followed if it is for the same photos."""
        if not paths:
            raise InputError("Name the photos of one observation, or a folder of photos, or a test table.")
        if len(paths) == 1 and (paths[0].is_dir() or _is_a_table(paths[0])):
            return cls._many(paths[0], columns, folder or paths[0].parent, sample)
        if sample:
            raise InputError("--sample is for a folder or a table. One observation's prediction is printed.")
        for path in paths:
            if path.is_dir() or _is_a_table(path):
                raise InputError(f"{path} is not a photo. Give a folder or a table on its own.")
            if not (check := imaging.check(path)).digest:
                raise InputError(f"{path} is {check.problem}.")
        return cls(Path(), pd.DataFrame({"location": list(dict.fromkeys(map(str, paths))), "observation_id": ""}))

    @classmethod
    def _many(cls, path: Path, columns: Columns, folder: Path, sample: Path | None) -> Self:
        if is_a_submission(path) and not path.is_dir():
            # The test table has the metadata, and the photos of an observation.
            for other in map(path.parent.joinpath, list_files(path.parent)[1]) if not sample and path.is_file() else ():
                if split_of(other.stem) == "test" and not is_a_submission(other):
                    with suppress(InputError):
                        query, tables = cls._table(other, columns, folder)
                        return query._following(path, tables, columns)
            sample = sample or path
        query, tables = cls._folder(path, columns) if path.is_dir() else cls._table(path, columns, folder)
        if sample:
            return query._following(sample, tables, columns)
        for above in path.resolve().parents[:FOLDERS_ABOVE]:
            for nearby in sorted(filter(is_named_like_a_sample, above.glob("*.[ctCT][sS][vV]"))):
                with suppress(InputError):
                    followed = query._following(nearby, tables, columns)
                    is_whole = followed.photos["observation_id"].nunique() == query.photos["observation_id"].nunique()
                    if is_whole and followed.form and followed.form.header == columns.submission:
                        return followed
        return query

    @classmethod
    def _folder(cls, path: Path, columns: Columns) -> tuple[Self, list[pd.DataFrame]]:
        if not (names := pd.Series(list_photos(path), dtype=str)).size:
            raise InputError(f"{path} holds no photos.")
        label = columns.submission[1] if columns.cells == Cells() else "label"
        form = Submission(("file_path", label), names.to_numpy(), names.to_numpy())
        return cls(path, pd.DataFrame({"location": names, "observation_id": names}), form), []

    @classmethod
    def _table(cls, path: Path, columns: Columns, folder: Path) -> tuple[Self, list[pd.DataFrame]]:
        """Also the table's own cells, by observation id."""
        folder, locator, table = _with_photos(path, columns.named, folder)
        assert table.photos is not None
        names = [field.removesuffix(THEIRS) for field in columns.fields]
        rows = read_rows(table, locator, columns.named, names)
        rows["observation_id"] = rows["observation_id"].fillna(table.photos)
        photos = rows[["location", "observation_id", *(field for field in columns.fields if field in rows)]]
        for field in photos.columns.intersection(list(FLAG_FIELDS)):
            as_flags(path, photos[field])
        for field in photos.columns.intersection(list(HEADERS)):
            warn_of_unusable(rows, field)

        wanted = columns.submission[0]
        id_header = next(iter(find_headers(table.cells, [wanted, *OBSERVATION_HEADERS])), str(table.photos.name))
        ids = (
            as_ids(path, table.cells[id_header]).mask(is_blank, table.photos)
            if id_header in table.cells
            else table.photos
        )
        firsts = photos.assign(id=ids).drop_duplicates("id")
        header = wanted if plain(id_header) == plain(wanted) else id_header, *columns.submission[1:]
        form = Submission(header, firsts["id"].to_numpy(), firsts["observation_id"].to_numpy(), columns.cells)
        query = cls(folder, photos.reset_index(drop=True), form, is_table=True)
        return query, [table.cells.set_axis(rows["observation_id"].rename(None))]

    def _following(self, path: Path, tables: list[pd.DataFrame], columns: Columns) -> Self:
        sample = read_submission(path)
        cells = kind_of_cells(path, sample.cells.iloc[:, 1:], columns.names, columns.named.positive_class)
        if cells == Cells() and sample.cells.shape[1] == 2 and len(columns.cells.classes) == 1:
            cells = columns.cells  # Its 0s and 1s were taken for probabilities in training too.
        form = follow_sample(sample, self.photos, tables, cells)
        photos = self.photos[self.photos["observation_id"].isin(form.observation_ids)].reset_index(drop=True)
        return replace(self, photos=photos, form=form, is_table=True, sample=path)

    def knowing(self, metadata: Mapping[str, object], fields: Sequence[str]) -> tuple[Self, list[str]]:
        """With these values wherever the table has none; and the usual names among them that the model lacks."""
        photos, unused = self.photos.copy(), []
        metadata = {name: one for name, one in metadata.items() if not (one is None or one is pd.NA or one != one)}
        # An older export may have latitude or date as a categorical field of its own.
        own = {name: one for name, one in metadata.items() if plain(name) in map(plain, fields)}
        found, others = from_flags({name: one for name, one in metadata.items() if name not in own})
        for name, given in (own | found | others).items():
            if (value := _as_value(name, given)) == UNKNOWN:
                continue
            if field := next((field for field in fields if plain(field.removesuffix(THEIRS)) == plain(name)), None):
                photos[field] = photos[field].replace(UNKNOWN, value) if field in photos else value
            elif plain(name) in ("code", "country", *FLAG_FIELDS) or name in found:
                unused.append(name)
            else:
                raise InputError(f"This model has no field {name!r}. It has {some(fields, 20) or 'none'}.")
        missing = [field for field in fields if field in HEADERS and field not in found]
        # A table's photos are not read for it, since the pipeline does not read them.
        return replace(self, photos=photos.assign(**self._from_exif([] if self.is_table else missing))), unused

    def _from_exif(self, fields: list[str]) -> dict[str, pd.Series]:
        """Those of the fields that any photo has."""
        if not fields:
            return {}
        tags = with_place_and_season(read_exif(self.folder / path for path in self.photos["location"]))[fields]
        known = tags.mask(tags == UNKNOWN).groupby(self.photos["observation_id"]).transform("first")
        if counts := {field: count for field in fields if (count := known[field].count())}:
            warn("From EXIF: " + ", ".join(f"the {name} of {count:,} photos" for name, count in counts.items()) + ".")
        return {field: known[field].fillna(UNKNOWN).astype(str) for field in counts}


def _as_value(name: str, given: object) -> str:
    value = str(as_metadata(pd.Series([str(given).strip()], name=plain(name))).iloc[0])
    if plain(name) in FLAG_FIELDS and value not in ("True", "False", UNKNOWN):
        raise InputError(f"{name} is {given!r}, which is not a flag. Write True, False or unknown.")
    if plain(name) == "code" and value != UNKNOWN and not is_known_code(value):
        raise InputError(f"The code {given!r} is no country's. Write its two ISO letters, such as BR, or its name.")
    return value


def _is_a_table(path: Path) -> bool:
    return path.suffix.lower()[1:] in TABLE_ENDINGS


def _with_photos(path: Path, named: DataConfig, folder: Path) -> tuple[Path, Locator, Table]:
    """The photos are found as in training. Where one folder alone has them all, a whole download is not listed."""
    usual = (*filter(None, [named.photo_column]), *PHOTO_HEADERS)
    cells = read_cells(path, (*usual, *OBSERVATION_HEADERS), lambda cell: bool(re.search(PHOTO_FILE, cell.lower())))
    table = Table(path, path.name, cells, split_of(path.stem) or "test")
    if not holds_anything(folder):
        raise InputError(f"{folder} is empty, or not a folder. Name the photos' folder with --photos.")
    folders = survey(folder).folders
    for header in find_headers(cells, usual):
        names = as_paths(as_ids(path, cells[header])).unique().tolist()
        tried = names[:: max(1, len(names) // PATHS_TRIED)]
        roots = [root for root in folders if any(_are_below(root, tried))]
        if len(roots) == 1 and all(_are_below(roots[0], names)):
            return roots[0], Locator(names), replace(table, photos=as_ids(path, cells[header]))
    locator = Locator(list_photos(folder), named.photo_size)
    if not locator.paths or (table := with_photos(table, locator, named, True)).photos is None:
        raise InputError(
            f"None of the photos in {path}, whose first row is {some(cells.iloc[0], 4)}, "
            f"is under {folder}. Name their folder with --photos."
        )
    return folder, locator, table


def _are_below(root: Path, names: list[str]) -> Iterator[bool]:
    return (os.path.isfile(os.path.join(root, name)) for name in names)
