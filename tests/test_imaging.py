import io

import numpy as np
import pytest
from PIL import Image

from snakeclef import imaging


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
    exif = Image.Exif()
    exif[0x0112] = 6
    assert imaging.decode(saved(Image.new("RGB", (30, 10)), "JPEG", exif=exif)).size == (10, 30)


def test_the_check_tells_faults_apart(tmp_path, monkeypatch):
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
    monkeypatch.setattr(imaging, "MAX_PIXELS", 1000)
    assert "over the limit" in imaging.check(tmp_path / "whole.").problem


def test_the_pixel_limit_is_above_a_phones_and_is_applied_before_decoding(tmp_path, monkeypatch):
    def claiming(width, height):
        content = saved(Image.new("L", (8, 8)), "JPEG")
        at = content.index(b"\xff\xc0") + 5
        return content[:at] + height.to_bytes(2) + width.to_bytes(2) + content[at + 4 :]

    assert imaging.open_photo(claiming(16320, 12240)).size == (16320, 12240)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("decoded"))
    (tmp_path / "huge.jpg").write_bytes(claiming(60000, 60000))
    assert "over the limit of 250 megapixels" in imaging.check(tmp_path / "huge.jpg").problem
