"""From uploads to predictions. An upload is on disk only while it is looked at."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from snakeclef import imaging
from snakeclef.deploy.identify import Identifier
from snakeclef.deploy.output import as_object
from snakeclef.deploy.photo_files import write_photo
from snakeclef.deploy.predictor import where_it_looks
from snakeclef.errors import InputError
from snakeclef.tables.submission import write_for_people

MOST_BYTES = 200 * 10**6  # of a request
MOST_PHOTOS = 12  # of one animal
DECODED_SIDE, SHOWN_SIDE = 1024, 480  # of the picture of where the model looked
NOT_COLUMNS = ("candidates", "members", "known_species", "calibrated", "fields", "caution")


class Upload(NamedTuple):
    name: str
    file: IO[bytes]


class Service:
    def __init__(self, identifier: Identifier) -> None:
        self.identifier = identifier
        # This loads the networks before the first visitor comes, and shows which columns the model gives.
        first = as_object(identifier.identify(np.zeros((64, 64), np.uint8)))
        self.columns = ["photo", *_as_row(first), "problem"]

    def identify(self, uploads: list[Upload], metadata: Mapping[str, str]) -> dict[str, Any]:
        with _on_disk(uploads) as paths:
            return self._predict(paths, metadata)

    def explain(self, uploads: list[Upload], metadata: Mapping[str, str]) -> tuple[dict[str, Any], list[Image.Image]]:
        """Also where the model looked in each photo, if it can show that."""
        with _on_disk(uploads) as paths:
            return self._predict(paths, metadata), list(filter(None, map(self._look, paths)))

    def identify_each(self, uploads: list[Upload], metadata: Mapping[str, str]) -> bytes:
        """A CSV with a row for each photo. One that cannot be used has only its `problem`."""
        rows = []
        for upload in uploads:
            try:
                rows.append(_as_row(self.identify([upload], metadata)) | {"photo": upload.name})
            except _BadUpload as error:
                rows.append({"photo": upload.name, "problem": str(error)})
        table = pd.DataFrame(rows, columns=self.columns).convert_dtypes(convert_integer=False, convert_floating=False)
        with TemporaryDirectory(prefix="snakeclef-") as folder:
            write_for_people(path := Path(folder, "predictions.csv"), table)
            return path.read_bytes()

    def _predict(self, paths: list[Path], metadata: Mapping[str, str]) -> dict[str, Any]:
        return as_object(self.identifier.predict_one(self.identifier.query(paths, metadata, None)))

    def _look(self, path: Path) -> Image.Image | None:
        photo = imaging.decode(path.read_bytes(), DECODED_SIDE)
        heat = where_it_looks(self.identifier.networks, photo)
        photo.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
        return None if heat is None else imaging.overlay(photo, heat)


class _BadUpload(InputError):
    """One photo is at fault, and the rest of a batch can go on."""


def _as_row(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {**facts["candidates"][0], **{key: fact for key, fact in facts.items() if key not in NOT_COLUMNS}}


@contextmanager
def _on_disk(uploads: list[Upload]) -> Iterator[list[Path]]:
    if len(uploads) > MOST_PHOTOS:
        raise InputError(f"Give at most {MOST_PHOTOS} photos of one animal. For different animals, ask for a CSV.")
    with TemporaryDirectory(prefix="snakeclef-") as folder:
        yield list(dict.fromkeys(_write(Path(folder), upload) for upload in uploads))


def _write(folder: Path, upload: Upload) -> Path:
    try:
        path, check = write_photo(folder, upload.file.read(), upload.name)
    except InputError as error:
        raise _BadUpload(f"{error} Give a photo, such as a JPEG, PNG or HEIC file.") from None
    if check.problem:
        raise _BadUpload(f"{upload.name} is cut off. Copy it again, or save a new copy with a photo editor.")
    return path
