import io
import struct
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFile
from timm.data.transforms import RandomResizedCropAndInterpolation

from helpers import InMemory, tiny_config
from snakeclef import imaging
from snakeclef.stopping import Stop
from snakeclef.views import cutting
from snakeclef.vision.data import torch_views
from snakeclef.vision.data.augment import PhotoAugmentation, seed_globals
from snakeclef.vision.data.photos import Photos, ShrunkPhotos

RAMP = np.tile(np.arange(256), (4, 1))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


def saved(photo, kind, **options):
    file = io.BytesIO()
    photo.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("photo", "kind", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (8, 8), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "PNG", (0, 0, 255)),
        (Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("RGB", (8, 8), (10, 200, 30)), "WEBP", (10, 200, 30)),
        (Image.new("RGB", (64, 64), (10, 200, 30)), "HEIF", (10, 200, 30)),
    ],
)
def test_every_kind_of_photo_becomes_rgb(photo, kind, colour):
    np.testing.assert_allclose(np.asarray(imaging.decode(saved(photo, kind)))[4, 4], colour, atol=3)


def test_a_photo_is_turned_upright():
    assert imaging.decode(saved(Image.new("RGB", (30, 10)), "JPEG", exif=turned())).size == (10, 30)


def test_the_check_tells_faults_apart(tmp_path):
    whole = saved(Image.effect_noise((64, 48), 50), "JPEG")
    for name, content in {"whole.": whole, "cut": whole[: len(whole) // 2], "text": b"<html>", "empty": b""}.items():
        (tmp_path / name).write_bytes(content)
    found = {name: imaging.check(tmp_path / name) for name in ("whole.", "cut", "text", "empty", "absent")}
    assert [check.problem.split(":")[0] for check in found.values()] == [
        "",
        "truncated",
        "unreadable",
        "unreadable",
        "missing",
    ]
    assert [bool(check.digest) for check in found.values()] == [True, True, False, False, False]


def claiming(width, height):
    content = saved(Image.new("L", (8, 8)), "JPEG")
    at = content.index(b"\xff\xc0") + 5
    return content[:at] + height.to_bytes(2) + width.to_bytes(2) + content[at + 4 :]


def test_the_pixel_limit_is_above_a_phones(tmp_path):
    (phone := tmp_path / "phone").write_bytes(claiming(16320, 12240))
    assert imaging.looks_like_a_photo(phone)
    assert imaging.check(phone)[1:3] == (12240, "")
    assert imaging.decode(phone.read_bytes(), 100).size == (2040, 1530)
    (tmp_path / "huge.jpg").write_bytes(claiming(60000, 60000))
    assert (
        imaging.check(tmp_path / "huge.jpg").problem == "unreadable: 60000 x 60000 is over the limit of 250 megapixels"
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "BMP", "GIF"])
def test_a_truncated_photo_is_used_as_pillow_would_use_it(kind, monkeypatch):
    whole = saved(NOISE, kind)
    cut = whole[: 2 * len(whole) // 3]
    ours = np.asarray(imaging.decode(cut))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    np.testing.assert_array_equal(ours, Image.open(io.BytesIO(cut)).convert("RGB"))
    assert ours.any()


def test_no_thread_of_the_host_sees_pillows_guards_change(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    cut, seen = saved(NOISE, "PNG")[:9000], set()
    with ThreadPoolExecutor(2) as pool:
        photos = [pool.submit(imaging.decode, cut) for _ in range(2)]
        while wait(photos, 0.001).not_done:
            seen.add((Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES))
    assert seen == {(100, False)}
    assert [photo.result().size for photo in photos] == [(64, 64)] * 2


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


LARGER = NOISE.resize((203, 157))
FILES = {
    "plain": saved(LARGER, "JPEG"),
    "4:4:4": saved(LARGER, "JPEG", subsampling=0),
    "restart markers": saved(LARGER, "JPEG", restart_marker_rows=1),
    "progressive": saved(LARGER, "JPEG", progressive=True),
    "turned": saved(LARGER, "JPEG", exif=turned()),
    "grey": saved(LARGER.convert("L"), "JPEG"),
    "truncated": saved(LARGER, "JPEG")[:-4000],
    "PNG": saved(LARGER, "PNG"),
}


@pytest.mark.parametrize("kind", FILES)
def test_training_crops_are_crops_of_the_fully_decoded_photo(tmp_path, kind):
    (tmp_path / "photo").write_bytes(FILES[kind])
    photos, whole = Photos.of(tmp_path, pd.DataFrame({"location": ["photo"]})), imaging.decode(FILES[kind])
    augment = PhotoAugmentation(tiny_config(crop_area=0.08, flip=0), (0, 0, 0))
    for epoch in range(40):
        ours = augment(photos, epoch, 0)
        np.testing.assert_array_equal(ours, augment(InMemory(whole), epoch, 0))
        seed_globals(0, epoch, 0)
        np.testing.assert_allclose(ours, RandomResizedCropAndInterpolation(32, interpolation="bicubic")(whole), atol=2)


def test_a_plain_jpeg_is_decoded_only_down_to_its_crop(monkeypatch):
    whole, heights, upright = np.asarray(imaging.decode(FILES["plain"])), [], imaging.upright_rgb
    monkeypatch.setattr(imaging, "upright_rgb", lambda photo: heights.append(photo.height) or upright(photo))
    for bottom in range(1, 158):
        box = slice(0, bottom), slice(3, 200)
        np.testing.assert_array_equal(imaging.decode_crop(FILES["plain"], lambda *_, box=box: box), whole[box])
    assert heights == [min(157, bottom + 4) for bottom in range(1, 158)]


def grey_tiff(data, bits, sample_format, photometric=1):
    """256 x 4 pixels. Pillow reads more kinds of TIFF than it writes."""
    tags = {256: 256, 257: 4, 258: bits, 262: photometric, 273: 8, 278: 4, 279: len(data), 339: sample_format}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


DEEP_RAMPS = {
    "float to 1": grey_tiff((RAMP / 255).astype("<f4").tobytes(), 32, 3),
    "float with NaN": grey_tiff(np.where(RAMP, RAMP / 255, np.nan).astype("<f4").tobytes(), 32, 3),
    "float to 255": grey_tiff(RAMP.astype("<f4").tobytes(), 32, 3),
    "float to 65535": grey_tiff((RAMP * 257).astype("<f4").tobytes(), 32, 3),
    "float around 0": grey_tiff((RAMP / 127.5 - 1).astype("<f4").tobytes(), 32, 3),
    "unsigned 32": grey_tiff((RAMP * 0x01010101).astype("<u4").tobytes(), 32, 1),
    "signed 32": grey_tiff((RAMP << 23).astype("<i4").tobytes(), 32, 2),
    "20 in 32": grey_tiff((RAMP << 12).astype("<i4").tobytes(), 32, 2),
    "16 in 32": grey_tiff((RAMP * 257).astype("<i4").tobytes(), 32, 2),
    "signed 16": grey_tiff((RAMP * 257 - 2**15).astype("<i2").tobytes(), 16, 2),
    "white is zero": grey_tiff((65535 - RAMP * 257).astype("<u2").tobytes(), 16, 1, photometric=0),
    "packed 12": grey_tiff(bytes.fromhex("".join(f"{level:02x}0" for level in RAMP.ravel())), 12, 1),
}


@pytest.mark.parametrize("kind", DEEP_RAMPS)
def test_deep_grey_keeps_its_levels(kind):
    np.testing.assert_array_equal(np.asarray(imaging.decode(DEEP_RAMPS[kind]))[..., 0], RAMP)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_does_not_spoil_a_photo(kind):
    photo = Image.new("RGB", (30, 10))
    assert imaging.decode(saved(photo, kind, exif=b"Exif\0\0not a TIFF header")).size == (30, 10)
    # A good orientation, and text where the resolution's number belongs.
    entries = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    assert imaging.decode(saved(photo, kind, exif=exif)).size == (10, 30)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "TIFF", "HEIF", "BMP", "GIF"])
def test_a_truncated_photo_is_listed(kind, tmp_path):
    options = {"save_all": True, "append_images": [NOISE.resize((8, 8))]} if kind == "MPO" else {}
    whole = saved(NOISE, kind, **options)
    (tmp_path / "whole").write_bytes(whole)
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    assert imaging.check(tmp_path / "whole").problem == ""
    assert imaging.check(tmp_path / "cut").problem.startswith(("truncated", "unreadable"))


def test_a_video_after_a_jpeg_is_no_truncation(tmp_path):
    (tmp_path / "motion.jpg").write_bytes(saved(NOISE, "JPEG") + b"ftypmp42 \xff\xda")
    assert imaging.check(tmp_path / "motion.jpg").problem == ""


@pytest.mark.parametrize("size", [(12000, 1), (1, 12000)])
@pytest.mark.parametrize("settings", [{"crop_area": 1}, {"crop_area": 0.08}, {"squash": True}])
def test_a_strip_is_never_enlarged_whole(size, settings, monkeypatch):
    areas, interpolate = [0], torch_views.F.interpolate

    def measured(pixels, shape, **options):
        areas.append(max(pixels.shape[2], shape[0]) * shape[1])  # after the first pass or the second
        return interpolate(pixels, shape, **options)

    monkeypatch.setattr(torch_views.F, "interpolate", measured)
    photo, model = Image.new("RGB", size, (10, 200, 30)), tiny_config(**settings)
    cut = torch_views.cut_views(photo, model, [*cutting.PLACES, "whole", "centre-flip"])
    augmented = PhotoAugmentation(model, (0, 0, 0))(InMemory(photo), 0, 0)
    np.testing.assert_allclose([*cut, augmented], np.broadcast_to((10, 200, 30), (8, 32, 32, 3)), atol=1)
    assert max(areas) < 32 * 32**2


@pytest.mark.parametrize("size", [(1600, 8), (8, 1600), (4000, 80)])
def test_a_strips_views_show_what_resizing_all_of_it_would(size, monkeypatch):
    photo = NOISE.resize([max(2, side // 20) for side in size], Image.Resampling.NEAREST).resize(size)
    model, names = tiny_config(crop_fraction=0.8), [*cutting.PLACES, "whole", "top-right-flip"]
    cut = torch_views.cut_views(photo, model, names).astype(int)
    monkeypatch.setattr(cutting, "MAX_ASPECT", 10**6)
    assert np.abs(cut - torch_views.cut_views(photo, model, names)).mean((1, 2, 3)).max() < 2


def test_a_strip_too_long_for_a_jpeg_is_read_in_place(tmp_path):
    Image.new("RGB", (100_000, 48), "red").save(tmp_path / "strip.png")
    NOISE.save(tmp_path / "square.png")
    table = pd.DataFrame({"location": ["strip.png", "square.png"], "digest": ["a", "b"]})
    pack = ShrunkPhotos(tmp_path / "shrunk", 32, table)
    pack.write(tmp_path, Stop())
    photos = Photos.of(tmp_path, table, pack)
    assert [np.shape(photos.for_training(row)) for row in (0, 1)] == [(48, 100_000, 3), (32, 32, 3)]
