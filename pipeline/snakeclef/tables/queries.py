"""What an exported model is asked about: one observation's photos, a folder of photos, or a test table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd

from snakeclef import imaging
from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.dataset import THEIRS, Submission
from snakeclef.tables.finding import holds_anything, list_photos, survey
from snakeclef.tables.kaggle import OBSERVATION_HEADERS, PHOTO_HEADERS
from snakeclef.tables.locating import Locator
from snakeclef.tables.reading import (
    FLAG_FIELDS,
    FLAGS,
    UNKNOWN,
    as_flags,
    as_ids,
    as_metadata,
    as_paths,
    find_headers,
    is_blank,
    plain,
    read_columns,
    refuse_empty,
)

TABLE_ENDINGS = (".csv", ".tsv")


@dataclass(frozen=True)
class Query:
    folder: Path
    photos: pd.DataFrame  # location (from `folder`), observation_id, and the metadata that are given
    form: Submission | None = None  # None for one observation

    @classmethod
    def of(cls, paths: Sequence[Path], header: Sequence[str], fields: Sequence[str], folder: Path | None) -> Self:
        """`header` is the submission's, as the model was trained for it. `folder` holds a table's photos."""
        if not paths:
            raise InputError("Name the photos of one observation, or a folder of photos, or a test table.")
        label = header[1] if len(header) == 2 else "label"
        if len(paths) == 1 and paths[0].suffix.lower() in TABLE_ENDINGS:
            return cls._table(paths[0], (header[0], label), fields, folder or paths[0].parent)
        if len(paths) == 1 and paths[0].is_dir():
            if not (locations := pd.Series(list_photos(paths[0]), dtype=str)).size:
                raise InputError(f"{paths[0]} holds no photos.")
            form = Submission(("file_path", label), locations.to_numpy(), locations.to_numpy())
            return cls(paths[0], pd.DataFrame({"location": locations, "observation_id": locations}), form)
        for path in paths:
            if path.is_dir() or path.suffix.lower() in TABLE_ENDINGS:
                raise InputError(f"{path} is not a photo. Give a folder or a table on its own.")
            if not (check := imaging.check(path)).digest:
                raise InputError(f"{path} is {check.problem}.")
        return cls(Path(), pd.DataFrame({"location": list(dict.fromkeys(map(str, paths))), "observation_id": ""}))

    @classmethod
    def _table(cls, path: Path, header: tuple[str, str], fields: Sequence[str], folder: Path) -> Self:
        table = read_columns(path, {"for the photo, such as file_path": PHOTO_HEADERS})
        cells = as_ids(path, table[photo_header := find_headers(table, PHOTO_HEADERS)[0]])
        refuse_empty(path, cells)
        photos = pd.DataFrame({"location": _locate(path, as_paths(cells), folder), "observation_id": cells})
        for column in find_headers(table, OBSERVATION_HEADERS)[:1]:
            photos["observation_id"] = as_ids(path, table[column]).mask(is_blank, cells)
        for field in fields:
            for column in find_headers(table, [field.removesuffix(THEIRS)]):
                values = table[column].rename(field)
                photos[field] = as_flags(path, values) if field in FLAG_FIELDS else as_metadata(values)
        id_header = next(iter(find_headers(table, [header[0], *OBSERVATION_HEADERS])), photo_header)
        rows = photos.assign(id=as_ids(path, table[id_header]).mask(is_blank, cells)).drop_duplicates("id")
        id_header = header[0] if plain(id_header) == plain(header[0]) else id_header
        form = Submission((id_header, header[1]), rows["id"].to_numpy(), rows["observation_id"].to_numpy())
        return cls(folder, photos.reset_index(drop=True), form)

    def knowing(self, metadata: Mapping[str, object], fields: Sequence[str]) -> tuple[Self, list[str]]:
        """With these values wherever the table has none; and the usual names among them that the model lacks."""
        photos, unused = self.photos.copy(), []
        for name, given in metadata.items():
            if (
                given is None
                or given is pd.NA
                or given != given
                or (value := _as_value(name, str(given).strip())) == UNKNOWN
            ):
                continue
            if field := next((field for field in fields if plain(field.removesuffix(THEIRS)) == plain(name)), None):
                photos[field] = photos[field].replace(UNKNOWN, value) if field in photos else value
            elif plain(name) in ("code", "country", *FLAG_FIELDS):
                unused.append(name)
            else:
                raise InputError(f"This model has no field {name!r}. It has {some(fields, 20) or 'none'}.")
        return replace(self, photos=photos), unused


def _as_value(name: str, text: str) -> str:
    if plain(name) in FLAG_FIELDS:
        if text.lower() not in FLAGS:
            raise InputError(f"{name} is {text!r}, which is not a flag. Write True, False or unknown.")
        return FLAGS[text.lower()]
    if text.lower() in ("", UNKNOWN):
        return UNKNOWN
    if plain(name) != "code":
        return text
    from snakeclef.tables.countries import country_code

    if not (code := country_code(text)):
        raise InputError(f"The code {text!r} is no country's. Write its two ISO letters, such as BR, or its name.")
    return code


def _locate(table: Path, cells: pd.Series, folder: Path) -> pd.Series:
    if not holds_anything(folder):
        raise InputError(f"{folder} is empty, or not a folder. Name the photos' folder with --photos.")
    if root := survey(folder).photo_root(cells, "large", prefer="test"):
        return cells.where(cells.str.startswith("/"), f"{root.relative_to(folder)}/" + cells)
    found = Locator(list_photos(folder)).locate(table, cells, "test")
    if (found == "").all():
        raise InputError(
            f"None of the photos in {table}, such as {cells.iloc[0]}, is under {folder}. "
            "Name their folder with --photos."
        )
    return found.mask(found == "", cells)
