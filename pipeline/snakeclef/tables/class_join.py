"""Which of the data's classes another table's or folder's labels mean."""

import re
import unicodedata

import pandas as pd

from snakeclef.tables.columns import is_blank, map_values
from snakeclef.tables.csv_reader import find_headers, plain
from snakeclef.tables.dataset import THEIRS

AN_ID = r"[A-Za-z]*[-_ ]?\d[\d.]*"  # such as 12, -1, c12 or class_12
NAME_COLUMNS = (
    "binomial_name", "species", "scientific_name", "species_name", "taxon_name", "taxon", "class_name", "label_name",
    "category_name", f"name{THEIRS}", "class", "category", "breed", "common_name",
)  # fmt: skip
MAY_BE_GROUPS = ("class", "category")  # such as Reptilia
LEAST_AGREEMENT = 0.8  # A column names the classes if this share of its rows have their class's usual value.


def class_names(photos: pd.DataFrame, labels: pd.Series, known: pd.Series) -> pd.Series:
    """By label: its `known` name, or for a bare id that in a column of names, or else the label."""
    distinct = pd.Index(labels.unique())
    names = known.reindex(distinct).fillna(distinct.to_series())
    for header in find_headers(photos, NAME_COLUMNS):
        pairs = pd.DataFrame({"label": labels, "name": photos[header]})[~is_blank(photos[header])].value_counts()
        usual = pairs.reset_index().drop_duplicates("label").set_index("label")
        is_coarser = plain(header) in MAY_BE_GROUPS and not usual["name"].is_unique
        if usual["count"].sum() >= LEAST_AGREEMENT * pairs.sum() and not is_coarser:
            is_bare = (names == distinct) & names.str.fullmatch(AN_ID)
            names = names.mask(is_bare, usual["name"].reindex(distinct).fillna(names))
    return names


def join_classes(theirs: pd.Series, ours: pd.Series) -> pd.Series:
    """Both are names by label. For each of their labels, our class id or "".

    Where both sides have names, they alone count, since ids change from year to year.
    """
    named = ours[[any(map(str.isalpha, name)) for name in ours]]
    by_name = _look_up(theirs, named)
    by_name = by_name.mask(by_name == "", _look_up(theirs.map(_plain_name), named.map(_plain_name)))
    by_id = _look_up(theirs.index.to_series().map(_plain_id), ours.index.to_series().map(_plain_id))
    our_names = by_id.map(ours).fillna("")
    lacks_a_name = (theirs == theirs.index) | (our_names == by_id)
    is_alike = our_names.map(_plain_name) == theirs.map(_plain_name)  # Several of our classes may have that name.
    return by_name.mask((by_name == "") & (lacks_a_name | is_alike), by_id)


def _look_up(words: pd.Series, known: pd.Series) -> pd.Series:
    """The label in `known` of each word that stands there just once."""
    labels = {word: label for label, word in known[~known.duplicated(keep=False)].items()}
    return map_values(words, lambda word: str(labels.get(word, "")))


def _plain_name(name: str) -> str:
    """`001.Laysan_Albatross` is `laysanalbatross`."""
    return plain(re.sub(r"^\d+[\W_]+(?=[^\W\d_]{2})", "", unicodedata.normalize("NFC", name)))


def _plain_id(label: str) -> str:
    """`007` and `7.0` are 7, but `-1` is not 1."""
    whole = re.fullmatch(r"(-?\d+)(\.0+)?", label)
    return str(int(whole[1])) if whole else label.casefold()
