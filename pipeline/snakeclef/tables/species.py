"""Each species' genus, and whether its venom is medically important. One whose is not may still be dangerous."""

from pathlib import Path

import numpy as np
import pandas as pd

from snakeclef.console import some
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN, as_flags, as_ids, refuse_rows
from snakeclef.tables.csv_reader import read_table
from snakeclef.tables.photo_rows import LABEL_HEADERS

VENOM = "venomous_status_list.csv"
MEANING = "1 for a medically important venomous snake, and 0 for any other"
BINOMIAL = r"^([A-Z][a-z]+\d*)[ _]([a-z-]+)"
LATIN_ENDING = r"(?:[aimnorsx]|ae|nse|le)$"
ENGLISH = r"(?:cobra|mamba|boa|anaconda|viper|adder|racer|python|moccasin|taipan|warbler|iris|moss|grass)$"


def read_venom(path: Path, classes: pd.Index) -> np.ndarray:
    """[classes]: True for a medically important venomous snake, which the organisers' column MIVS marks with 1."""
    table = read_table(path, {"class_id": ("class_id", *LABEL_HEADERS), "MIVS": ("MIVS", "venomous")})
    flags = as_flags(path, table["MIVS"])
    refuse_rows(path, table["MIVS"], flags == UNKNOWN, f"is neither 1 nor 0. Write {MEANING}")
    pairs = pd.DataFrame({"class_id": as_ids(path, table["class_id"]), "MIVS": flags}).drop_duplicates()
    refuse_rows(path, pairs["class_id"], pairs["class_id"].duplicated(), "stands twice, with 1 and 0. Keep one")
    if ((rows := pd.Index(pairs["class_id"]).get_indexer(classes)) < 0).any():
        raise InputError(f"{path} has no row for class {some(classes[rows < 0])}. Add each, with {MEANING}.")
    return np.asarray((pairs["MIVS"] == "True").to_numpy()[rows])


def genera(names: pd.Series, known_binomials: bool) -> pd.Series | None:
    """Each name's genus, or None unless nearly all are Latin: `King cobra` has the same shape, and no genus."""
    genus, epithet = (words for _, words in names.str.extract(BINOMIAL).items())
    is_latin = epithet.str.contains(LATIN_ENDING, na=False) & ~epithet.str.contains(ENGLISH, na=False)
    return genus if (genus.notna() if known_binomials else is_latin).mean() >= 0.8 else None
