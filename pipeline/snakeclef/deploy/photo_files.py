"""Photos that are in memory, as files: so they take the same way as any other photo, through the one decoder."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageFile

from snakeclef import imaging
from snakeclef.errors import InputError

CHANNELS = (1, 3, 4)
LEAST_SIDE = 5  # With fewer pixels, a side could be taken for the channels.


@contextmanager
def as_files(photos: Sequence[object]) -> Iterator[list[Path]]:
    """Paths stay as they are. The others' files last as long as the block."""
    if all(isinstance(photo, str | os.PathLike) for photo in photos):  # This needs no disk to write to.
        yield [Path(photo) for photo in photos]  # type: ignore[arg-type]
        return
    with TemporaryDirectory(prefix="snakeclef-") as folder:
        paths = []
        for number, photo in enumerate(photos, 1):
            if isinstance(photo, str | os.PathLike):
                paths.append(Path(photo))
            else:
                name = f"Photo {number}"
                paths.append(write_photo(Path(folder), _content(photo, name), name)[0])
        yield paths


def write_photo(folder: Path, content: bytes, name: str) -> tuple[Path, imaging.Check]:
    """The file is named by its content, so a photo that is given twice counts once. `name` is for messages."""
    path = folder / hashlib.sha256(content).hexdigest()
    path.write_bytes(content)
    if not (check := imaging.check(path)).digest:
        raise InputError(f"{name} is {check.problem}.")
    return path, check


def _content(photo: Any, name: str) -> bytes:
    if isinstance(photo, bytes | bytearray | memoryview):
        return bytes(photo)
    if isinstance(photo, io.TextIOBase):
        raise InputError(f'{name} is a file that was opened as text. Open it with "rb".')
    if isinstance(photo, io.IOBase):
        if photo.seekable():
            photo.seek(0)
        return photo.read() or b""
    if isinstance(photo, Image.Image):
        try:
            return _image_content(photo)
        except (OSError, ValueError, AssertionError) as error:  # Pillow asserts that its file is still open.
            raise InputError(f"{name} is unreadable: {str(error) or 'its file is closed'}.") from None
    if hasattr(photo, "__array__") and not isinstance(photo, pd.DataFrame):
        return _image_content(_as_image(np.asarray(photo), name))
    raise InputError(
        f"identify takes paths, PIL images, arrays and bytes. Save the {type(photo).__name__} as a file first."
    )


def _image_content(photo: Image.Image) -> bytes:
    if isinstance(photo, ImageFile.ImageFile) and photo.tile and photo.fp and not photo.tell():
        photo.fp.seek(0)  # Its pixels have not been loaded, so they are still the file's.
        return photo.fp.read()
    upright, file = imaging.upright_rgb(photo.copy()), io.BytesIO()
    exif = photo.getexif()
    kept = Image.Exif()  # When and where it was taken.
    kept.update({tag: exif.get_ifd(tag) for tag in (imaging.Tag.ExifOffset, imaging.Tag.GPSInfo) if tag in exif})
    upright.info.clear()
    upright.save(file, "PNG", compress_level=0, exif=kept)
    return file.getvalue()


def _as_image(pixels: np.ndarray, name: str) -> Image.Image:
    """pixels: [height, width], or with 1, 3 or 4 channels last or first."""
    shape = pixels.shape
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[0] in CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in CHANNELS or min(pixels.shape[:2]) < LEAST_SIDE:
        raise InputError(f"{name} has the shape {shape}. Give one photo: [height, width], with 1, 3 or 4 channels.")
    kind = pixels.dtype.kind
    least, most = (pixels.min(), pixels.max()) if kind in "uif" else (np.nan, np.nan)
    if kind == "f" and least > -0.2 and most < 1.2:  # 0 to 1, with the overshoot of a filter
        pixels = np.rint(255 * pixels.astype(np.float32).clip(0, 1))
    elif pixels.dtype == np.uint16 and most >= 2**12:  # Below that, it could as well be 10 or 12 bits deep.
        pixels = pixels >> 8
    elif least >= 0 and most <= 255 and (kind != "f" or most > 10):  # A normalised photo stays below 10.
        pixels = np.rint(pixels) if kind == "f" else pixels
    else:
        raise InputError(
            f"{name} holds {pixels.dtype} values from {least:.4g} to {most:.4g}. "
            "Give RGB from 0 to 255, or floats from 0 to 1, before any normalisation."
        )
    return Image.fromarray(pixels.astype(np.uint8).squeeze())
