"""The one decoder: the audit, training and prediction all see a photo through `decode`."""

import hashlib
import io
import os
import pickle
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from pillow_heif import HeifImageFile

MAX_PIXELS = 250_000_000
# No format that runs a helper program (EPS) is opened.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")
THUMBNAIL_SIDE = 32
Tag = ExifTags.Base
WHITE_IS_ZERO, SIGNED = 0, 2  # values of TIFF's PhotometricInterpretation and SampleFormat
JPEG_START, JPEG_END, PNG_START = b"\xff\xd8", b"\xff\xd9", b"\x89PNG"
BASELINE_FRAME = b"\xff\xc0\x00\x11\x08"  # of a colour JPEG; its height and width follow
TRUNCATED = "truncated: used as far as it goes"
ChooseCrop = Callable[[int, int], tuple[slice, slice]]  # height, width -> rows, columns
Result = TypeVar("Result")


class Check(NamedTuple):
    digest: str = ""  # of the file's bytes; empty when the photo cannot be used
    short_side: int = 0
    problem: str = ""
    thumbnail: bytes = b""  # RGB, for finding copies
    camera: str = ""
    taken: str = ""  # EXIF's date and time, as written, then a dot and any fraction of a second


def decode(content: bytes, least_side: int | None = None) -> Image.Image:
    """An upright 8-bit RGB photo. With `least_side`, a JPEG may be decoded smaller, but not below that."""
    return _leniently(_decode, content, least_side)


def decode_crop(content: bytes, choose: ChooseCrop) -> np.ndarray:
    """uint8 [height, width, 3]. An upright baseline JPEG is decoded only as far down as the crop needs."""
    start = -1
    with suppress(Exception):  # `decode` deals with an unusual photo.
        photo = open_photo(content)
        if photo.format == "JPEG" and photo.fp and photo.getexif().get(Tag.Orientation, 1) == 1:
            start = content.rfind(BASELINE_FRAME + struct.pack(">HH", photo.height, photo.width), 0, photo.fp.tell())
    if start < 0:
        pixels = np.asarray(decode(content))
        return pixels[choose(*pixels.shape[:2])]
    rows, columns = choose(photo.height, photo.width)
    # Colour is interpolated between rows, so the header's new height leaves a margin below the crop.
    header = BASELINE_FRAME + struct.pack(">H", min(photo.height, rows.stop + 4))
    top = decode(b"".join([content[:start], header, memoryview(content)[start + len(header) :]]))
    return np.asarray(top.crop((columns.start, rows.start, columns.stop, rows.stop)))


def _decode(content: bytes, least_side: int | None) -> Image.Image:
    photo = open_photo(content)
    if least_side:
        photo.draft(None, (least_side, least_side))
    return upright_rgb(photo)


def open_photo(content: bytes) -> ImageFile.ImageFile:
    # With an end marker, a truncated JPEG decodes as far as it goes.
    lacks_end = content.startswith(JPEG_START) and not content.endswith(JPEG_END)
    photo = open_file(io.BytesIO(content + JPEG_END if lacks_end else content))
    if photo.width * photo.height > MAX_PIXELS:
        raise ValueError(f"{photo.width} x {photo.height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    return photo


def open_file(file: IO[bytes]) -> ImageFile.ImageFile:
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=FORMATS)
    file.seek(0)
    with suppress(SyntaxError):
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    raise UnidentifiedImageError("not a photo")


def upright_rgb(photo: Image.Image) -> Image.Image:
    photo.load()
    # Damaged EXIF does not spoil the pixels. Pillow turns them before it rewrites the tags, which can fail.
    with suppress(Exception):
        ImageOps.exif_transpose(photo, in_place=True)
    if photo.mode.startswith(("I", "F")):
        photo = _eight_bit_grey(photo)
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def _eight_bit_grey(photo: Image.Image) -> Image.Image:
    """Pillow's own conversion clips to 0..255, which leaves deep integers white and floats black."""
    levels, tags = np.asarray(photo), getattr(photo, "tag_v2", {})
    if photo.mode == "I" and tags.get(Tag.BitsPerSample) == (32,) and tags.get(Tag.SampleFormat) != (SIGNED,):
        levels = levels.view(np.uint32)  # Pillow reads these as signed.
    if photo.mode == "F":
        levels = np.where(np.isfinite(levels), levels, 0)
    least, most = float(levels.min()), float(levels.max())
    if photo.mode == "F" and least > -0.5 and most < 2:  # 0 to 1, with the overshoot of a filter
        grey = np.rint(levels * 255)
    elif tags.get(Tag.BitsPerSample) == (12,):
        grey = levels >> 4
    elif least >= 0 and most < 2**8:
        grey = levels
    elif least >= 0 and most < 2**16 and photo.mode != "F":
        grey = levels >> 8
    elif least >= 0 and most >= 2**28 and photo.mode != "F":
        grey = levels >> (24 if levels.dtype == np.uint32 else 23)
    else:  # No usual range holds the values, so their own range is stretched.
        black = min(least, 0)
        grey = np.rint((levels.astype(np.float32) - black) * (255 / (max(most, 0) - black)))
    grey = grey.clip(0, 255).astype(np.uint8)
    return Image.fromarray(255 - grey if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO else grey)


def overlay(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    """The photo in grey, under a heat map. heat: [height, width] of any size, from 0 (blue) to 1 (yellow)."""
    levels = Image.fromarray((255 * heat.clip(0, 1)).astype(np.uint8)).resize(photo.size, Image.Resampling.BILINEAR)
    return Image.blend(photo.convert("L").convert("RGB"), ImageOps.colorize(levels, "navy", "yellow", "red"), 0.5)


def looks_like_a_photo(path: Path) -> bool:
    """By its first bytes."""
    try:
        with path.open("rb") as file, suppress(Image.DecompressionBombError):
            open_file(file)
    except (OSError, ValueError):
        return False
    return True


def check(path: Path) -> Check:
    try:
        return _leniently(_check, path.read_bytes())
    except FileNotFoundError:
        return Check(problem="missing")
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        return Check(problem=f"unreadable: {error}")


def _check(content: bytes) -> Check:
    photo = open_photo(content)
    # Pillow has read up to the pixels. A preview before them, or a video after them, has markers of its own.
    is_cut = content.startswith(JPEG_START) and photo.fp and content.find(JPEG_END, photo.fp.tell()) < 0
    short_side, (camera, taken) = min(photo.size), _camera_and_time(photo)
    photo.draft(None, (3 * THUMBNAIL_SIDE,) * 2)
    thumbnail = upright_rgb(photo).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    digest = hashlib.sha256(content).hexdigest()[:16]
    return Check(digest, short_side, TRUNCATED if is_cut else "", thumbnail.tobytes(), camera, taken)


def _camera_and_time(photo: Image.Image) -> tuple[str, str]:
    """The plain DateTime tag is not used: an editor sets it, seconds apart, on every photo that it exports."""
    if photo.format == "PNG":
        photo.load()  # EXIF may follow the pixels, and an error in those must not be swallowed below.
    try:
        exif = photo.getexif()
        tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}
    except Exception:  # Pillow raises many kinds of error on damaged EXIF.
        return "", ""
    if Tag.DateTimeOriginal not in tags:
        return "", ""
    wanted = Tag.Make, Tag.Model, Tag.BodySerialNumber, Tag.DateTimeOriginal, Tag.SubsecTimeOriginal
    *names, time, fraction = (str(tags.get(tag, "")).partition("\0")[0].strip()[:64] for tag in wanted)
    # The frame's size is all that tells unnamed cameras apart.
    return "/".join(names) if any(names) else str(sorted(photo.size)), f"{time}.{fraction}"


def _leniently(read: Callable[..., Result], content: bytes, *arguments: object) -> Result:
    """Pillow refuses a truncated or very large photo, and only its globals change that.

    Those belong to the program that imports us, so such a photo is read again in a process of our own.
    """
    try:
        return read(content, *arguments)
    except Exception as error:
        # A PNG with a damaged comment is not identified either.
        if isinstance(error, UnidentifiedImageError) and not content.startswith(PNG_START):
            raise
    command = [sys.executable, "-P", "-c", f"import {__name__} as imaging; imaging._read_for_parent()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    request = pickle.dumps((read, content, *arguments))
    child = subprocess.run(command, input=request, capture_output=True, env=environment, start_new_session=True)
    if child.returncode:
        raise OSError(child.stderr.decode(errors="replace").rpartition("Error: ")[2].strip() or "the decoder crashed")
    result: Result = pickle.loads(child.stdout)
    return result


def _read_for_parent() -> None:
    read, *arguments = pickle.load(sys.stdin.buffer)
    Image.MAX_IMAGE_PIXELS = None  # `open_photo` applies MAX_PIXELS.
    try:
        result = read(*arguments)
    except Exception:
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        if isinstance(result := read(*arguments), Check):
            result = result._replace(problem=TRUNCATED)
    pickle.dump(result, sys.stdout.buffer)
