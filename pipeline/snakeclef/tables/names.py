"""What a class's name says."""

import pandas as pd

BINOMIAL = r"^([A-Z][a-z]+\d*)[ _]([a-z-]+)"
LATIN_ENDING = r"(?:[aimnorsx]|ae|nse|le)$"
ENGLISH = r"(?:cobra|mamba|boa|anaconda|viper|adder|racer|python|moccasin|taipan|warbler|iris|moss|grass)$"


def genera(names: pd.Series, known_binomials: bool) -> pd.Series | None:
    """Each name's genus, or None unless nearly all are Latin: `King cobra` has the same shape, and no genus."""
    genus, epithet = (words for _, words in names.str.extract(BINOMIAL).items())
    is_latin = epithet.str.contains(LATIN_ENDING, na=False) & ~epithet.str.contains(ENGLISH, na=False)
    return genus if (genus.notna() if known_binomials else is_latin).mean() >= 0.8 else None
