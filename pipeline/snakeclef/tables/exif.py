"""Where and when a photo was taken, by its EXIF."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd
from PIL.ExifTags import GPS, IFD, Base

from snakeclef.imaging import open_file

AXES = {"latitude": (GPS.GPSLatitude, GPS.GPSLatitudeRef), "longitude": (GPS.GPSLongitude, GPS.GPSLongitudeRef)}
# A clock that was never set starts at New Year.
UNSET = r"^(19[0-8]|\d{4}:01:01 00).*"


def read_exif(paths: Iterable[Path]) -> pd.DataFrame:
    """latitude, longitude and date, as a table would have them, with a row for each photo."""
    table = pd.DataFrame(map(_tags, paths), columns=[*AXES, "date"], dtype=str)
    return table.assign(date=table["date"].str.replace(UNSET, "", regex=True))


def _tags(path: Path) -> dict[str, str]:
    tags = dict.fromkeys([*AXES, "date"], "")
    # Pillow raises many kinds of error on damaged EXIF. A photo that cannot be read is reported when it is decoded.
    with suppress(Exception), path.open("rb") as file:
        exif = open_file(file).getexif()
        tags["date"] = str(exif.get_ifd(IFD.Exif).get(Base.DateTimeOriginal, ""))
        gps = exif.get_ifd(IFD.GPSInfo)
        for name, (angle, side) in AXES.items():
            degrees, minutes, seconds = map(float, gps[angle])
            tags[name] = f"{degrees + minutes / 60 + seconds / 3600:.6f} {gps[side][0]}"
    return tags
