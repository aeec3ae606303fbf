"""Photos for a loader: read in place, or shrunk once into memory-mapped Arrow shards."""

import io
import math
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from snakeclef import imaging
from snakeclef.artifacts import FORMAT, fingerprint
from snakeclef.config.member import MemberConfig
from snakeclef.console import progress
from snakeclef.errors import InputError, Stopped
from snakeclef.runtime.host import cores
from snakeclef.stopping import Stop
from snakeclef.tables.columns import places
from snakeclef.vision.data.torch_views import resize_short_side
from snakeclef.workspace import atomic

SHARD_PHOTOS = 1024
QUALITY = 90  # 95 takes a sixth longer to decode
MAX_JPEG_SIDE = 65_500  # libjpeg's limit
BYTES_PER_SQUARE_SIDE = 0.6  # a 4:3 JPEG of that quality, over its short side squared


@dataclass(frozen=True)
class Photos:
    """Arrow arrays, since each worker would slowly copy a list of Python strings by counting references."""

    folder: Path
    paths: pa.Array
    shards: tuple[Path, ...] = ()
    place_in_shrunk: np.ndarray | None = None

    @classmethod
    def of(cls, folder: Path, table: pd.DataFrame, shrunk_photos: "ShrunkPhotos | None" = None) -> Self:
        paths = pa.array(table["location"].tolist(), pa.string())
        if shrunk_photos is None:
            return cls(folder, paths)
        shards = tuple(shrunk_photos.shards.values())
        return cls(folder, paths, shards, places(table["digest"], shrunk_photos.table["digest"]))

    @cached_property
    def shrunk(self) -> pa.ChunkedArray:
        """Each worker maps the shards itself, since pickling would copy them."""
        return pa.concat_tables(map(_read_shard, self.shards))["jpeg"]

    def for_training(self, index: int, choose: imaging.ChooseCrop | None = None) -> np.ndarray:
        """uint8 [height, width, 3]: the photo, or a crop of it. OpenCV decodes a shrunk one straight to an array."""
        import cv2

        if self.place_in_shrunk is not None and self.place_in_shrunk[index] >= 0:
            jpeg = np.frombuffer(self.shrunk[self.place_in_shrunk[index]].as_buffer(), np.uint8)
            if len(jpeg):
                pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))
                return pixels[choose(*pixels.shape[:2])] if choose else pixels
        return self._read(index, imaging.decode_crop, choose) if choose else np.asarray(self.open(index))

    def open(self, index: int, least_side: int | None = None) -> Image.Image:
        return self._read(index, imaging.decode, least_side)

    def _read(self, index: int, decode: Callable[..., imaging.Result], argument: object) -> imaging.Result:
        path = self.folder / self.paths[index].as_py()
        try:
            return decode(path.read_bytes(), argument)
        except OSError as error:
            raise InputError(f"{path} changed during the run ({error}). Run the same command again.") from None


@dataclass(frozen=True)
class ShrunkPhotos:
    """The training photos that are much larger than a member needs."""

    folder: Path
    side: int
    table: pd.DataFrame

    @classmethod
    def plan(cls, cache: Path, train: pd.DataFrame, config: MemberConfig) -> Self | None:
        """Unless the member names the side, the smallest random crop still has a pixel for each of the input's."""
        shrink, least_share = config.augmentation.shrink, math.sqrt(config.augmentation.crop_area)
        if config.trains_on_views:
            least_share = min(least_share, config.tta.crop_fraction)
        if config.augmentation.zoom:  # A subject's box is usually over half as wide as the photo is short.
            least_share /= 2
        side = 32 * math.ceil(config.model.size / least_share / 32) if isinstance(shrink, bool) else shrink
        large = train[train["usable"] & (train["short_side"] > 1.25 * side)].drop_duplicates("digest")
        if config.steps.frozen or not shrink or large.empty:
            return None
        return cls(cache / f"shrunk-{side}-{fingerprint(FORMAT, large['digest'].tolist())}", side, large)

    @property
    def shards(self) -> dict[int, Path]:
        return {start: self.folder / f"{start:08d}.arrow" for start in range(0, len(self.table), SHARD_PHOTOS)}

    def bytes_to_write(self) -> float:
        unwritten = sum(_read_shard(path) is None for path in self.shards.values()) / len(self.shards)
        return unwritten * len(self.table) * self.side**2 * BYTES_PER_SQUARE_SIDE

    def has_room(self, reserved: float) -> bool:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        needed = self.bytes_to_write()
        return not needed or 1.5 * needed + reserved < shutil.disk_usage(self.folder.parent).free

    def write(self, data: Path, stop: Stop) -> None:
        shrink = partial(_shrink, Photos.of(data, self.table), self.side)
        with ThreadPoolExecutor(cores()) as pool, progress("shrinking photos", len(self.table)) as bar:
            for start, path in self.shards.items():
                rows = range(start, min(start + SHARD_PHOTOS, len(self.table)))
                if stop.is_due():
                    raise Stopped
                if _read_shard(path) is None:
                    shard = pa.table({"jpeg": pa.array(pool.map(shrink, rows), pa.large_binary())})
                    with atomic(path) as draft, draft.open("wb") as file, pa.ipc.new_file(file, shard.schema) as out:
                        out.write_table(shard)
                bar.update(len(rows))


def _read_shard(path: Path) -> pa.Table | None:
    """Mapped, not copied. None for a shard that is missing, or was cut off and has lost its footer."""
    with suppress(OSError, pa.ArrowInvalid), pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).read_all()
    return None


def _shrink(photos: Photos, side: int, index: int) -> bytes:
    """Empty for a strip that is too long for a JPEG. Training reads that one in place."""
    photo = photos.open(index, side)
    if max(photo.size) * side // min(photo.size) > MAX_JPEG_SIDE:
        return b""
    jpeg = io.BytesIO()
    Image.fromarray(resize_short_side(photo, side)).save(jpeg, "JPEG", quality=QUALITY)
    return jpeg.getvalue()
