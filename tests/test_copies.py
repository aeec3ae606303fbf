"""Near-duplicates and bursts, on synthetic drawings."""

import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image, ImageChops, ImageDraw, ImageEnhance, ImageOps

from helpers import ROOT
from snakeclef import imaging
from snakeclef.tables.dataset import Dataset, Submission
from snakeclef.tables.photo_checks import Unchecked, with_checks, without_checks
from snakeclef.tables.synthetic import draw_snake

Tag = ExifTags.Base
START = datetime(2024, 5, 17, 9, 30)


def drawing(number, side=96):
    return draw_snake(number % 4, side, np.random.default_rng(number))


def brighter(photo, gain=1.15):
    return ImageEnhance.Brightness(photo).enhance(gain)


def cropped(photo):
    return photo.crop((photo.width // 10, 2, photo.width, photo.height * 9 // 10))


def noisy(photo, rng, deviation=3):
    return Image.fromarray((photo + rng.normal(0, deviation, np.shape(photo))).clip(0, 255).astype(np.uint8))


CHANGES = {
    "shifted": lambda photo: ImageChops.offset(photo, 2, -2),
    "rotated": lambda photo: photo.rotate(4, Image.Resampling.BILINEAR),
    "cropped": cropped,
    "mirrored": ImageOps.mirror,
    "brighter": brighter,
    "darker": lambda photo: brighter(photo, 0.7),
    "all": lambda photo: brighter(ImageOps.mirror(cropped(photo.rotate(-3, Image.Resampling.BILINEAR)))),
}


def trap_frame(number, animal_side):
    """One scene and an info strip, with an animal, an exposure and noise of its own."""
    ground = np.random.default_rng(0).integers(60, 170, (30, 40, 3), np.uint8)
    frame, rng = Image.fromarray(ground).resize((256, 192), Image.Resampling.BICUBIC), np.random.default_rng(number)
    if animal_side:
        place = int(rng.integers(256 - animal_side)), int(rng.integers(176 - animal_side))
        frame.paste(drawing(number).resize((animal_side, animal_side)), place)
    frame = noisy(brighter(frame, rng.uniform(0.9, 1.1)), rng)
    pen = ImageDraw.Draw(frame)
    pen.rectangle((0, 176, 256, 192), fill="black")
    pen.text((4, 178), f"CAM 1   {number * 7919:08d}")
    return frame


def exif_of(time, camera="Trail", serial="1", fraction=""):
    exif = Image.Exif()
    exif[Tag.Model] = camera
    text = time if isinstance(time, str | bytes) else f"{START + timedelta(seconds=time):%Y:%m:%d %H:%M:%S}"
    tags = {Tag.DateTimeOriginal: text, Tag.BodySerialNumber: serial, Tag.SubsecTimeOriginal: fraction}
    exif.get_ifd(ExifTags.IFD.Exif).update(tags)
    return exif.tobytes()


class Album:
    def __init__(self, folder):
        self.folder, self.caches, self.names = folder / "photos", folder / "caches", []
        self.folder.mkdir()

    def add(self, *photos, exif=b"", kind="jpg"):
        for photo in photos:
            self.names.append(f"{len(self.names)}.{kind}")
            photo.save(self.folder / self.names[-1], exif=exif, quality=85)

    def add_taken(self, *exifs):
        for exif in exifs:
            self.add(drawing(len(self.names), 40), exif=exif)

    @property
    def dataset(self):
        photos = pd.DataFrame({"location": self.names, "file_path": self.names})
        return Dataset(self.folder, "", photos, Submission((), np.empty(0), np.empty(0)))

    def checked(self, **options):
        return with_checks(self.dataset, self.caches, **options).photos

    def groups(self, column="original"):
        """The photos that share a value, by their numbers."""
        values = self.checked()[column]
        return sorted(list(rows) for value, rows in values.groupby(values).groups.items() if value and len(rows) > 1)


@pytest.fixture
def album(tmp_path):
    return Album(tmp_path)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_shares_its_original(album, change):
    for number in range(12):
        album.add(drawing(number), CHANGES[change](drawing(number)))
    assert album.groups() == [[row, row + 1] for row in range(0, 24, 2)]


def test_many_frames_of_one_photo_are_one_group(album):
    rng = np.random.default_rng(0)
    album.add(*(noisy(change(drawing(0)), rng) for change in CHANGES.values() for _ in range(4)), drawing(4))
    assert album.groups() == [list(range(28))]


def test_copies_are_found_when_the_search_is_split_into_cells(album, monkeypatch):
    monkeypatch.setattr("snakeclef.tables.duplicates.neighbours.MAX_CELL", 100)
    for number in range(200):
        album.add(drawing(number, 64), ImageOps.mirror(CHANGES["shifted"](drawing(number, 64))))
    assert album.groups() == [[row, row + 1] for row in range(0, 400, 2)]


@pytest.mark.parametrize("animal_side", [14, 28, 64])
def test_camera_trap_frames_are_copies_only_of_their_own_animal(album, animal_side):
    album.add(*(trap_frame(number, animal_side) for number in range(30)), trap_frame(30, 0))
    album.add(brighter(trap_frame(0, animal_side)))
    assert album.groups() == [[0, 31]]


def test_a_shifted_camera_trap_frame_finds_its_own_animal(album):
    album.add(*(trap_frame(number, 48) for number in range(30)), CHANGES["shifted"](trap_frame(1, 48)))
    assert album.groups() == [[1, 30]]


def test_blanks_and_dark_frames_are_not_copies(album):
    rng = np.random.default_rng(0)
    album.add(*(Image.new("RGB", (96, 64), (level,) * 3) for level in range(0, 256, 15)))
    for number in range(12):
        frame = trap_frame(number, 0)
        frame.paste(noisy(Image.new("RGB", (256, 176), (12, 12, 12)), rng, 6))
        album.add(frame)
    assert album.groups() == []


def test_specimens_that_differ_in_colour_or_pattern_are_not_copies(album):
    for colour in ("red", "green", "blue", "gold"):
        for spot in range(3):
            photo = Image.new("RGB", (160, 120), "white")
            pen = ImageDraw.Draw(photo)
            pen.ellipse((40, 35, 120, 85), colour, "black", 2)
            pen.ellipse((51 + 12 * spot, 55, 61 + 12 * spot, 65), "black")
            album.add(photo)
    assert album.groups() == []


def test_a_fixed_scene_never_becomes_one_group(album):
    for number in range(150):
        album.add(trap_frame(number, 0), exif=exif_of(100 * (number // 3) + number % 3))
    assert album.groups("burst") == [[row, row + 1, row + 2] for row in range(0, 150, 3)]
    assert album.checked().groupby("original")["burst"].nunique().max() == 1


def test_a_group_of_look_alikes_is_capped(album):
    album.add(*(trap_frame(number, 0) for number in range(100)))
    assert 32 < max(map(len, album.groups())) <= 64


def test_a_new_photo_opens_only_itself_and_its_copy_and_order_does_not_matter(album, monkeypatch):
    for number in range(20):
        album.add(drawing(number), cropped(drawing(number)))
    album.add(drawing(20))
    album.checked()
    album.add(brighter(drawing(20)))
    opened, open_photo = set(), imaging.open_photo
    monkeypatch.setattr(imaging, "open_photo", lambda content: opened.add(content) or open_photo(content))
    grown = album.checked()
    assert opened == {(album.folder / name).read_bytes() for name in album.names[-2:]}
    assert album.groups() == [[row, row + 1] for row in range(0, 42, 2)]
    album.names.reverse()
    assert album.checked(again=True)["original"].tolist() == grown["original"].tolist()[::-1]


def test_removing_the_photo_that_linked_two_others_parts_them(album):
    halves = [drawing(0, 160).crop((left, 0, left + 110, 160)) for left in (0, 12, 24, 36, 48)]
    album.add(*halves)
    assert album.groups() == [[0, 1, 2, 3, 4]]
    del album.names[1:4]
    assert album.groups() == []


def test_frames_seconds_apart_from_one_camera_are_a_burst(album):
    album.add_taken(*map(exif_of, [0, 2, 9, 60, 300, 300]))
    album.add_taken(exif_of(1, camera="Other"), exif_of(1, serial="2"), b"")
    assert album.groups("burst") == [[0, 1, 2], [4, 5]]
    assert album.checked()["burst"][[3, 6, 7, 8]].tolist() == [""] * 4
    assert album.groups() == []


@pytest.mark.parametrize("kind", ["png", "webp", "tiff", "heic"])
def test_a_burst_is_read_from_any_format(album, kind):
    for number, time in enumerate([0, 1, 500]):
        album.add(drawing(number), exif=exif_of(time), kind=kind)
    assert album.groups("burst") == [[0, 1]]


def test_a_fast_burst_is_no_stuck_clock(album):
    album.add_taken(*(exif_of(0, fraction=f"{5 * frame:02d}") for frame in range(20)))
    assert album.groups("burst") == [list(range(20))]


@pytest.mark.parametrize(
    "times",
    [
        [0] * 13,
        ["2024:05:17 00:00:00"] * 3,
        ["2024:05:17"] * 3,
        ["2000:01:01 00:00:07", "2000:01:01 00:00:09"],
        ["1970:01:02 10:00:07", "1970:01:02 10:00:09"],
        ["0000:00:00 00:00:00", "    :  :     :  :  ", "2024:13:45 99:00:00", "9999:99", "", b"\xff\xfe\0"] * 2,
    ],
    ids=["stuck", "midnight", "date", "reset", "epoch", "garbage"],
)
def test_a_clock_that_tells_nothing_makes_no_burst(album, times):
    album.add_taken(*map(exif_of, times))
    assert album.checked()[["burst", "usable"]].to_numpy().tolist() == [["", True]] * len(times)


def test_an_editors_export_times_make_no_burst(album):
    exif = Image.Exif()
    exif[Tag.DateTime] = "2024:05:17 09:30:00"
    album.add_taken(exif, exif)
    assert album.groups("burst") == []


def test_a_time_lapse_is_cut_into_minutes(album):
    album.add_taken(*map(exif_of, range(0, 480, 5)))
    groups = album.groups("burst")
    assert [row for group in groups for row in group] == list(range(96))
    assert {len(group) for group in groups} <= set(range(6, 14))


def test_a_session_at_a_bench_is_cut_at_its_pauses(album):
    album.add_taken(*(exif_of(10 * specimen + frame) for specimen in range(20) for frame in range(3)))
    groups = album.groups("burst")
    assert sum(map(len, groups)) == 60
    assert all(group[0] % 3 == 0 and len(group) <= 18 for group in groups)


def test_unchecked_photos_have_the_same_columns(album):
    album.add(drawing(0))
    assert without_checks(album.dataset).photos["burst"].tolist() == [""]
    assert list(without_checks(album.dataset).photos) == list(album.checked())


def test_the_audit_counts_bursts_and_does_not_call_them_copies(project):
    for row in range(3):
        path = project.photo("train", row)
        Image.open(path).save(path, exif=exif_of(row))
    output = project.run("prepare")
    assert "3 photos were taken seconds apart, in 1 series" in output
    assert "near-duplicate" not in output


def test_a_damaged_cache_is_made_again(album):
    album.add(drawing(0), cropped(drawing(0)), drawing(1))
    expected = album.checked()
    (cache,) = album.caches.glob("checks-*.parquet")
    whole, digest = cache.read_bytes(), expected["digest"][2].encode()
    foreign = pd.DataFrame({"location": album.names}).to_parquet()
    for damaged in (b"", whole[: len(whole) // 2], whole[:-1], foreign, whole.replace(digest[:8], b"00000000")):
        cache.write_bytes(damaged)
        with pytest.raises(Unchecked):
            album.checked(may_check=False)
        pd.testing.assert_frame_equal(album.checked(), expected)
    (pairs,) = album.caches.glob("pairs-*.parquet")
    pairs.write_bytes(pairs.read_bytes()[:100])
    shutil.copy(album.folder / "2.jpg", album.folder / "3.jpg")
    album.names.append("3.jpg")
    assert album.groups() == [[0, 1], [2, 3]]


def test_a_stopped_check_goes_on_from_its_cache(album, monkeypatch):
    album.add(drawing(0), drawing(1), cropped(drawing(0)))
    monkeypatch.setattr("snakeclef.tables.photo_checks.CHUNK", 2)
    monkeypatch.setattr("snakeclef.tables.photo_checks.SAVE_SECONDS", -1)
    checked, check = [], imaging.check

    def stopping_once(path):
        checked.append(path.name)
        if len(checked) == 3:
            raise KeyboardInterrupt
        return check(path)

    monkeypatch.setattr(imaging, "check", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        album.checked()
    assert album.groups() == [[0, 2]]
    assert sorted(checked) == ["0.jpg", "1.jpg", "2.jpg", "2.jpg"]


def test_status_says_that_a_cut_cache_leaves_photos_to_check(project):
    project.run("prepare")
    (cache,) = project.files("checks-*.parquet")
    cache.write_bytes(cut := cache.read_bytes()[:1000])
    assert "there are photos to check" in project.run("status")
    assert cache.read_bytes() == cut
    project.run("prepare")
    assert "there are photos to check" not in project.run("status")


def test_prepare_imports_no_torch_and_with_nothing_to_do_no_opencv(project):
    script = "import sys; from snakeclef.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "prepare", *project.flags()]
    first, second = (subprocess.check_output(command, cwd=ROOT / "pipeline", text=True).split() for _ in range(2))
    assert "cv2" in first
    assert "torch" not in first
    assert not {"cv2", "scipy", "torch"} & set(second)
