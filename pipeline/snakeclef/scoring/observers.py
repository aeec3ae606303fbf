"""Keep observers apart in validation, without touching the folds that the models trained on.

One person sees the same species at the same spot again and again. A prior that had counted their other sightings
would look far better than it is for anyone else, and tuning would trust it too much.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from snakeclef.scoring.observations import OWNER, PARTS
from snakeclef.tables.columns import is_blank, places
from snakeclef.tables.csv_reader import find_headers
from snakeclef.tables.sightings import DATES, LATITUDES, OBSERVERS, PLACE, SEASON, as_days


def with_parts(train: pd.DataFrame, fields: Sequence[str]) -> pd.DataFrame:
    """With OWNER, and the `part` that an owner's photos share. It is the observer, or else the day, or the spot."""
    ties = [train[header].str.lower() for header in find_headers(train, OBSERVERS)] if fields else []
    # An `author` that the class decides is the species' describer. Leaving one out would leave out whole classes.
    ties = [tie for tie in ties if tie.mask(is_blank(tie)).groupby(train["class_id"]).nunique().max() > 1]
    if PLACE in fields or SEASON in fields:
        ties += [as_days(train[header]) for header in find_headers(train, DATES)[:1]]
        ties += [train[header] for header in find_headers(train, LATITUDES)[:1]]
    if not (ties := [tie for tie in ties if tie[~is_blank(tie)].nunique() > 1]):
        return train
    owners = train["observation_id"]
    for tie in reversed(ties):
        owners = tie.mask(is_blank(tie), owners)
    owner, names = pd.factorize(owners.iloc[places(train["observation_id"], train["observation_id"])])
    # The owners are lined up in an order that the rows' order does not change, and the line is cut into equal parts.
    order, sizes = np.argsort(pd.util.hash_array(names.to_numpy(object))), np.bincount(owner)
    parts = np.empty(len(names), int)
    parts[order] = PARTS * (sizes[order].cumsum() - sizes[order] / 2) // len(train)
    return train.assign(part=parts[owner], **{OWNER: owner})
