"""What `identify` prints and writes."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from snakeclef.artifacts import file_digest
from snakeclef.console import say
from snakeclef.deploy.bundle import Bundle
from snakeclef.deploy.identify import Identifier
from snakeclef.errors import InputError
from snakeclef.tables.queries import Query
from snakeclef.tables.submission import as_cells, write_answers, write_for_people
from snakeclef.workspace import make_folder, write_text

ALARM = 0.5


def print_candidates(identifier: Identifier, query: Query, as_json: bool) -> None:
    candidates = identifier.predict_one(query)
    facts = as_object(candidates)
    if as_json:
        return say(json.dumps(facts))
    rows = [
        f"{percent(probability):>9}  {name}" + (f" (class {class_id})" if name != class_id else "")
        for class_id, name, probability in candidates.itertuples(index=False)
    ]
    return say("\n".join([*doubts(facts, identifier.bundle), *rows, *notes(facts), facts["caution"]]))


def as_object(candidates: pd.DataFrame) -> dict[str, Any]:
    """What `--json` prints."""
    return {"candidates": candidates.to_dict("records"), **{str(key): fact for key, fact in candidates.attrs.items()}}


def doubts(facts: Mapping[str, Any], bundle: Bundle) -> Iterator[str]:
    """What to read before the candidates. Nothing for a sure prediction."""
    if facts.get("unlisted_probability", 0) > facts["candidates"][0]["probability"]:
        yield f"This may be a species that is not on the checklist ({percent(facts['unlisted_probability'])})."
    if bundle.open_set and not facts["familiar"]:
        known = facts["known_species"]
        yield f"Unfamiliar: this may be none of the {known:,} species that the model knows. If it is one of them:"
    elif not facts["sure"] and "genus" in facts:
        genus = f"{facts['genus']} ({percent(facts['genus_probability'])})"
        yield f"Not sure of the species. The likeliest genus is {genus}."
    elif not facts["sure"]:
        yield "Not sure of the species."


def notes(facts: Mapping[str, Any]) -> Iterator[str]:
    """What to read after them."""
    if not facts["calibrated"]:
        yield "These probabilities are not calibrated: the model was not tuned on validation photos."
    if facts.get("medically_important", 0) > ALARM:
        yield f"Chance of a medically important or unknown species: {percent(facts['medically_important'])}"
    elif "medically_important" in facts:  # The line may raise the alarm and never lower it, so it has no number.
        yield "A medically important species is not ruled out."


def write_predictions(
    identifier: Identifier, query: Query, source: Path, out: Path, until: float | None, as_json: bool
) -> None:
    form = query.form
    assert form
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out {out} is not a CSV file. Name one, such as predictions.csv.")
    details = out.with_name(f"{out.stem}-details.csv")
    if source.resolve() in (out.resolve(), details.resolve()):
        raise InputError(f"{out} would replace the table that is read. Name another file with --out.")
    digests = out.with_name(f".{out.name}.digests")  # Of the files that identify last wrote under this name.
    ours = digests.read_text("utf-8").split() if digests.exists() else []
    for path in (out, details):
        if path.exists() and (path.is_dir() or file_digest(path) not in ours):
            raise InputError(f"{path} is there, and is not as identify wrote it. Name another --out, or delete it.")
    make_folder(out.parent)
    cells = form.cells
    if identifier.listed is not None:
        cells = cells._replace(ranks=min(cells.ranks, int(identifier.listed.sum())))

    def write(predictions: pd.DataFrame, probabilities: np.ndarray) -> None:
        if not query.is_table:
            write_for_people(out, predictions[["observation_id", "class_id"]].set_axis(form.header, axis=1))
        else:  # A submission's cells must stay exactly as they are.
            labels = predictions.set_index("observation_id")["class_id"]
            write_answers(out, form, as_cells(cells, identifier.bundle.classes, labels, probabilities))
        write_for_people(details, predictions)
        write_text(digests, f"{file_digest(out)} {file_digest(details)}\n")

    sure = int(identifier.predict_all(query, until, write)["sure"].sum())
    facts = {"predictions": str(out), "details": str(details), "rows": len(form.ids), "sure": sure}
    text = "Wrote {rows:,} predictions to {predictions}. {sure:,} are sure; names and probabilities are in {details}."
    if query.sample:
        facts["sample"], text = str(query.sample), text + " Their form is that of {sample}."
    say(json.dumps(facts) if as_json else text.format(**facts))


def percent(probability: float) -> str:
    """Never 0% or 100%, which no model knows."""
    return "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"
