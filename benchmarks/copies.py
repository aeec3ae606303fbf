"""Near-duplicates: how many are found, how many photos are linked wrongly, and what the search costs.

cost uses generated photos. The others use the photos under --photos, or else synthetic drawings.
"""

import argparse
import resource
import tempfile
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageOps

from measure import apart, run_snakeclef
from snakeclef import imaging
from snakeclef.tables.data_folder import list_photos
from snakeclef.tables.dataset import Dataset, Submission
from snakeclef.tables.photo_checks import with_checks
from snakeclef.tables.synthetic import draw_snake
from wide import MEMBERS, SHARED, write_photos

Photo = Image.Image
rng = np.random.default_rng(0)


def shifted(photo: Photo, pixels: int) -> Photo:
    return ImageChops.offset(photo, *(pixels * rng.choice([-1, 1], 2)).tolist())


def turned(photo: Photo, degrees: float) -> Photo:
    return photo.rotate(degrees * rng.choice([-1, 1]), Image.Resampling.BILINEAR)


def cropped(photo: Photo, kept: float) -> Photo:
    corner = rng.uniform(0, 1 - kept, 2)
    return photo.crop(tuple((np.array([corner, corner + kept]) * photo.size).ravel().astype(int).tolist()))


def exposed(photo: Photo, gain: float) -> Photo:
    return ImageEnhance.Brightness(photo).enhance(gain)


def noisy(photo: Photo, deviation: float) -> Photo:
    return Image.fromarray((photo + rng.normal(0, deviation, np.shape(photo))).clip(0, 255).astype(np.uint8))


CHANGES: dict[str, Callable[[Photo], Photo]] = {
    "resized to 60%": lambda photo: ImageOps.scale(photo, 0.6),
    "shifted 2 px": lambda photo: shifted(photo, 2),
    "shifted 5%": lambda photo: shifted(photo, min(photo.size) // 20),
    "turned 3 degrees": lambda photo: turned(photo, 3),
    "turned 10 degrees": lambda photo: turned(photo, 10),
    "cropped to 90% a side": lambda photo: cropped(photo, 0.9),
    "cropped to 80% a side": lambda photo: cropped(photo, 0.8),
    "cropped to 70% a side": lambda photo: cropped(photo, 0.7),
    "mirrored": ImageOps.mirror,
    "15% brighter": lambda photo: exposed(photo, 1.15),
    "40% brighter": lambda photo: exposed(photo, 1.4),
    "40% darker": lambda photo: exposed(photo, 0.6),
    "gamma 0.7": lambda photo: photo.point(lambda level: round(255 * (level / 255) ** 0.7)),
    "2 px, 15% brighter, noise": lambda photo: noisy(exposed(shifted(photo, 2), 1.15), 4),
    "3 degrees, 90%, mirrored, 15% brighter": lambda photo: exposed(
        ImageOps.mirror(cropped(turned(photo, 3), 0.9)), 1.15
    ),
}


def originals(folder: Path) -> pd.Series:
    """By file name."""
    names = sorted(path.name for path in folder.iterdir())
    dataset = Dataset(folder, "", pd.DataFrame({"location": names}), Submission((), np.empty(0), np.empty(0)))
    with tempfile.TemporaryDirectory() as cache:
        return with_checks(dataset, Path(cache)).photos.set_index("location")["original"]


def opened(path: Path) -> Photo:
    return imaging.decode(path.read_bytes())


def link_all(paths: list[Path], folder: Path) -> None:
    for number, path in enumerate(paths):
        (folder / f"{number}.jpg").symlink_to(path.resolve())


def recall(paths: list[Path], folder: Path, buried: int) -> None:
    """A photo gets one changed copy at most, so that no third photo can link the two."""
    link_all(paths, folder)
    for number in range(buried):  # Collages have the photos' colours and textures, but are copies of none.
        collage = Image.new("RGB", (128, 128))
        for quarter, source in enumerate(rng.integers(len(paths), size=4)):
            piece = cropped(imaging.decode(paths[source].read_bytes(), 96), 0.6).resize((64, 64))
            collage.paste(piece, (64 * (quarter % 2), 64 * (quarter // 2)))
        collage.save(folder / f"collage {number}.jpg")
    chosen = dict(zip(CHANGES, np.array_split(rng.permutation(len(paths))[:1500], len(CHANGES)), strict=True))
    for name, numbers in chosen.items():
        for number in numbers:
            CHANGES[name](opened(paths[number])).save(folder / f"{number} copy.jpg")
    found = originals(folder)
    print(f"Copies found, among {len(found):,} photos:")
    for name, numbers in chosen.items():
        hits = [found[f"{number}.jpg"] == found[f"{number} copy.jpg"] for number in numbers]
        print(f"  {name:40}{np.mean(hits):5.0%} of {len(hits)}")


def trap_frame(scene: Photo, animal: Photo | None, size: float, number: int) -> Photo:
    """Synthetic: an oval cut from another photo, on a fixed scene, with new exposure and noise, and an info strip."""
    frame = scene.resize((640, 480))
    if animal:
        shape = round(640 * size), round(640 * size * 0.7)
        oval = Image.new("L", shape)
        ImageDraw.Draw(oval).ellipse((0, 0, *shape), fill=255)
        place = int(rng.integers(640 - shape[0])), int(rng.integers(450 - shape[1]))
        frame.paste(cropped(animal, 0.6).resize(shape), place, oval)
    frame = noisy(exposed(frame, rng.uniform(0.85, 1.15)), 4)
    pen = ImageDraw.Draw(frame)
    pen.rectangle((0, 450, 640, 480), fill="black")
    pen.text((10, 456), f"CAM 1    21 C    2024-05-01  {number // 60:02d}:{number % 60:02d}:00", font_size=16)
    return frame


def look_alikes(paths: list[Path]) -> Iterator[tuple[str, list[Photo]]]:
    """Synthetic sets of 200 photos, in which none is a copy."""

    unused = cycle(rng.permutation(len(paths)))

    def pick() -> Photo:
        return opened(paths[next(unused)])

    for size in (0.3, 0.15, 0.08, 0.05, 0.03):
        scenes = [pick() for _ in range(5)]
        frames = [trap_frame(scenes[number % 5], pick(), size, number) for number in range(200)]
        yield f"camera traps, animal {size:.0%} of the width", frames
    dark = ImageOps.invert(Image.radial_gradient("L")).point(lambda level: level // 8).convert("RGB")
    yield "dark frames with an info strip", [trap_frame(dark, None, 0, number) for number in range(200)]
    yield "blanks", [noisy(Image.new("RGB", (320, 240), (level,) * 3), level % 3) for level in range(56, 256)]
    specimens = [Image.new("RGB", (320, 240), "white") for _ in range(200)]
    for specimen in specimens:
        specimen.paste(pick().resize((100, 70)), (110, 85))
    yield "specimens in one place on white", specimens


def false_links(paths: list[Path], folder: Path) -> None:
    link_all(paths, folder)
    found = originals(folder)
    groups = [names for names in found.groupby(found).groups.values() if len(names) > 1]
    print(f"The {len(paths):,} photos as they are have {len(groups)} groups, to be looked at:")
    for names in groups:
        print("  ", *(paths[int(Path(name).stem)] for name in names))
    print("Synthetic look-alikes that were linked:")
    for name, photos in look_alikes(paths):
        with tempfile.TemporaryDirectory() as temporary:
            for number, photo in enumerate(photos):
                photo.save(Path(temporary, f"{number}.jpg"), quality=85)
            sizes = originals(Path(temporary)).value_counts()
        print(f"  {name:42}{sizes[sizes > 1].sum():4} of {len(photos)}; largest group {sizes.max()}", flush=True)


def trap_copies(paths: list[Path], folder: Path) -> None:
    """The hardest search: each frame's copies lie among 199 other frames of its scene."""
    scene, *animals = (opened(paths[number]) for number in rng.permutation(len(paths))[:201])
    names = "shifted 2 px", "15% brighter"
    for number, animal in enumerate(animals):
        frame = trap_frame(scene, animal, (0.05, 0.15)[number % 2], number)
        frame.save(folder / f"{number}.jpg")
        for name in names:
            CHANGES[name](frame).save(folder / f"{number} {name}.jpg")
    found = originals(folder)
    print("Copies found, among synthetic frames of one camera trap:")
    for name in names:
        hits = [found[f"{number}.jpg"] == found[f"{number} {name}.jpg"] for number in range(len(animals))]
        print(f"  {name:40}{np.mean(hits):5.0%} of {len(hits)}")


def cost(folder: Path, photos: int) -> None:
    apart(write_photos, folder / "data", photos)
    (folder / "wide.toml").write_text(f"{SHARED}[members.vit]\n{MEMBERS['vit']}\n")
    for step in ("first run", "nothing new", "one new photo"):
        if step == "one new photo":
            draw_snake(0, 72, rng).save(folder / "data/test/new.jpg")
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        usage = run_snakeclef("prepare", "--data", folder / "data", "--recipe", folder / "wide.toml", "--out", folder)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"prepare, {photos:,} photos, {step:15}{seconds:6.1f} CPU s{usage.peak_gib:6.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recall", "trap-copies", "false-links", "cost"])
    parser.add_argument("--photos", type=Path, help="a folder of real photos")
    parser.add_argument("--count", type=int, default=3000, help="how many photos to draw or generate")
    parser.add_argument("--buried", type=int, default=0, help="how many collages to add, for recall")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as drawn:
        if options.what == "cost":
            cost(Path(work), options.count)
            return
        if not options.photos:
            print("The photos are synthetic drawings.")
            for number in range(options.count):
                draw_snake(number % 24, 72, rng).save(Path(drawn, f"{number}.jpg"), quality=90)
        source = options.photos or Path(drawn)
        paths = [source / name for name in sorted(list_photos(source))]
        if options.what == "recall":
            recall(paths, Path(work), options.buried)
        elif options.what == "trap-copies":
            trap_copies(paths, Path(work))
        else:
            false_links(paths, Path(work))


if __name__ == "__main__":
    main()
