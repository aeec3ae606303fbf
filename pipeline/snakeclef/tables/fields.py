"""Which columns become priors."""

from snakeclef.config.recipe import PriorsConfig
from snakeclef.errors import InputError
from snakeclef.tables.columns import UNKNOWN
from snakeclef.tables.csv_reader import plain
from snakeclef.tables.dataset import Dataset
from snakeclef.tables.sightings import HEADERS, PLACE

DATE = r"\d{4}[-/:.]\d\d?[-/:.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"


def choose_fields(dataset: Dataset, settings: PriorsConfig) -> list[str]:
    if settings.fields is not None:
        return list(dict.fromkeys(_named_field(dataset, name) for name in settings.fields))
    found = [field for field in HEADERS if field in dataset.photos and settings.kind == "smoothed"]
    splits = [split for split in (dataset.train, dataset.test) if len(split)]
    return [*dataset.default_fields, *(one for one in found if all((split[one] != UNKNOWN).any() for split in splits))]


def _named_field(dataset: Dataset, name: str) -> str:
    """Coordinates and dates are never categories, which would learn nothing, and would be exported as they are."""
    for field, headers in HEADERS.items():
        if plain(name) in map(plain, (field, *headers)):
            if field not in dataset.photos:
                needed = "columns latitude and longitude" if field == PLACE else "column date"
                raise InputError(f"priors.fields names {name!r}, which needs the {needed}.")
            return field
    column = dataset.column(name, "priors.fields")
    if dataset.train[column].str.match(DATE).mean() > 0.1:
        raise InputError(f"priors.fields names {name!r}, which holds dates. Rename that column to date, and name that.")
    return column
