"""The one decoder: the audit, training and prediction all see a photo through `decode`."""

import hashlib
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

MAX_PIXELS = 250_000_000
# No format that runs a helper program (EPS) is opened.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF")
THUMBNAIL_SIDE = 12
# What begins a piece of pixel data, and what must follow the last such piece.
ENDINGS = {"JPEG": (b"\xff\xda", b"\xff\xd9"), "PNG": (b"IDAT", b"IEND")}

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `open_photo` applies MAX_PIXELS, with a clearer message
ImageFile.LOAD_TRUNCATED_IMAGES = True


class Check(NamedTuple):
    digest: str = ""  # of the file's bytes; empty when the photo cannot be used
    short_side: int = 0
    problem: str = ""
    thumbnail: bytes = b""  # grey, for finding copies


def open_photo(content: bytes) -> Image.Image:
    photo = Image.open(io.BytesIO(content), formats=FORMATS)
    if photo.width * photo.height > MAX_PIXELS:
        raise ValueError(f"{photo.width} x {photo.height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    return photo


def decode(content: bytes, least_side: int | None = None, lazily: bool = False) -> Image.Image:
    """An upright 8-bit RGB photo. With `least_side`, a JPEG may be decoded smaller, but not below that.

    `lazily` leaves a JPEG that needs no change undecoded until its pixels are read, for `crop`.
    """
    photo = open_photo(content)
    if least_side:
        photo.draft(None, (least_side, least_side))
    is_plain = photo.format == "JPEG" and photo.mode == "RGB"
    if lazily and is_plain and photo.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return photo
    ImageOps.exif_transpose(photo, in_place=True)
    if photo.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white
        levels = np.asarray(photo)
        photo = Image.fromarray((levels >> 8 * int(levels.max() > 255)).clip(0, 255).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def crop(photo: Image.Image, left: int, top: int, right: int, bottom: int) -> Image.Image:
    """A JPEG that is not yet decoded is spoilt: its rows below the crop never are."""
    if isinstance(photo, JpegImageFile) and photo.tile:
        photo._size = photo.width, bottom
        photo.tile = [photo.tile[0]._replace(extents=(0, 0, *photo.size))]
    return photo.crop((left, top, right, bottom))


def looks_like_a_photo(path: Path) -> bool:
    """By its first bytes."""
    try:
        Image.open(path, formats=FORMATS).close()
    except (OSError, ValueError):
        return False
    return True


def check(path: Path) -> Check:
    try:
        content = path.read_bytes()
        header = open_photo(content)
        grey = decode(content, least_side=96).convert("L")
    except FileNotFoundError:
        return Check(problem="missing")
    except UnidentifiedImageError:
        return Check(problem="unreadable: not a photo")
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        return Check(problem=f"unreadable: {error}")
    last_part, end = ENDINGS.get(header.format or "", (b"", b""))
    problem = "truncated: used as far as it goes" if content.rfind(end) < content.rfind(last_part) else ""
    thumbnail = grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()
    return Check(hashlib.sha256(content).hexdigest()[:16], min(header.size), problem, thumbnail)
