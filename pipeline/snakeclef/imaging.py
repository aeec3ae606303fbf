"""The one decoder: the audit, training and prediction all see a photo through `decode`."""

import hashlib
import io
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

MAX_PIXELS = 250_000_000
# No format that runs a helper program (EPS) is opened.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF")
THUMBNAIL_SIDE = 32
Tag = ExifTags.Base
WHITE_IS_ZERO, SIGNED = 0, 2  # values of TIFF's PhotometricInterpretation and SampleFormat

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `open_photo` applies MAX_PIXELS, with a clearer message
ImageFile.LOAD_TRUNCATED_IMAGES = True


class Check(NamedTuple):
    digest: str = ""  # of the file's bytes; empty when the photo cannot be used
    short_side: int = 0
    problem: str = ""
    thumbnail: bytes = b""  # RGB, for finding copies
    camera: str = ""
    taken: str = ""  # EXIF's date and time, as written, then a dot and any fraction of a second


def open_photo(content: bytes) -> Image.Image:
    photo = Image.open(io.BytesIO(content), formats=FORMATS)
    if photo.width * photo.height > MAX_PIXELS:
        raise ValueError(f"{photo.width} x {photo.height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    return photo


def decode(content: bytes, least_side: int | None = None) -> Image.Image:
    """An upright 8-bit RGB photo. With `least_side`, a JPEG may be decoded smaller, but not below that."""
    photo = open_photo(content)
    if least_side:
        photo.draft(None, (least_side, least_side))
    return _upright_rgb(photo)


def _upright_rgb(photo: Image.Image) -> Image.Image:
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
        photo = open_photo(content)
        short_side, is_truncated = min(photo.size), _is_truncated(photo, content)
        camera, taken = _camera_and_time(photo)
        photo.draft(None, (3 * THUMBNAIL_SIDE,) * 2)
        thumbnail = _upright_rgb(photo).resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    except FileNotFoundError:
        return Check(problem="missing")
    except UnidentifiedImageError:
        return Check(problem="unreadable: not a photo")
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        return Check(problem=f"unreadable: {error}")
    problem = "truncated: used as far as it goes" if is_truncated else ""
    return Check(hashlib.sha256(content).hexdigest()[:16], short_side, problem, thumbnail.tobytes(), camera, taken)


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


def _is_truncated(photo: Image.Image, content: bytes) -> bool:
    """`photo` is open and not yet decoded. A truncated WebP or AVIF file cannot be decoded at all."""
    if isinstance(photo, JpegImageFile) and photo.fp:
        # Pillow has read up to the pixels. A preview before them, or a video after them, has markers of its own.
        return content.find(b"\xff\xd9", photo.fp.tell()) < 0
    if isinstance(photo, TiffImageFile):
        starts = photo.tag_v2.get(Tag.StripOffsets) or photo.tag_v2.get(Tag.TileOffsets, ())
        lengths = photo.tag_v2.get(Tag.StripByteCounts) or photo.tag_v2.get(Tag.TileByteCounts, ())
        return any(start + length > len(content) for start, length in zip(starts, lengths, strict=False))
    if photo.format == "PNG":
        return content.rfind(b"IEND") < content.rfind(b"IDAT")
    if photo.format == "BMP":
        return int.from_bytes(content[2:6], "little") > len(content)
    if photo.format == "GIF":
        return not content.rstrip(b"\0").endswith(b";")
    if photo.format == "HEIF":
        return _heif_pixels_end(content) > len(content)
    return False


def _heif_pixels_end(content: bytes) -> int:
    """The file is a row of boxes. Each begins with its length and its name, and `mdat` holds the pixels."""
    end, name = 0, b""
    while name != b"mdat" and end < len(content):
        length, name = int.from_bytes(content[end : end + 4]), content[end + 4 : end + 8]
        if length == 1:
            length = int.from_bytes(content[end + 8 : end + 16])
        end += length or len(content) - end
    return end
