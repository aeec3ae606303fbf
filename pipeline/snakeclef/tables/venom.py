"""Which species are medically important. One that is not may still be dangerous."""

from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.photo_rows import LABEL_HEADERS
from snakeclef.tables.reading import UNKNOWN, as_flags, as_ids, read_table, refuse_rows

VENOM = "venomous_status_list.csv"


def read_venom(path: Path, classes: pd.Index) -> np.ndarray:
    """[classes]: True where MIVS is 1."""
    table = read_table(path, {"class_id": ("class_id", *LABEL_HEADERS), "MIVS": ("MIVS", "venomous")})
    flags = as_flags(path, table["MIVS"])
    refuse_rows(path, table["MIVS"], flags == UNKNOWN, "is neither 1 nor 0. Write one of them")
    pairs = pd.DataFrame({"class_id": as_ids(path, table["class_id"]), "MIVS": flags}).drop_duplicates()
    refuse_rows(path, pairs["class_id"], pairs["class_id"].duplicated(), "stands twice, with 1 and 0. Keep one")
    place = pd.Index(pairs["class_id"]).get_indexer(classes)
    if (place < 0).any():
        raise InputError(f"{path} has no row for class {some(classes[place < 0])}. Add each, with its MIVS.")
    return np.asarray((pairs["MIVS"] == "True").to_numpy()[place])
