"""What `identify` prints and writes."""

import json
from pathlib import Path

import pandas as pd

from snakeclef.console import say
from snakeclef.errors import InputError
from snakeclef.stages.identify import Identifier
from snakeclef.tables.queries import Query
from snakeclef.tables.submission import write_answers, write_for_people
from snakeclef.workspace import make_folder


def tell_one(identifier: Identifier, query: Query, as_json: bool) -> None:
    candidates = identifier.answer_one(query)
    facts = candidates.attrs
    if as_json:
        return say(json.dumps({"candidates": candidates.to_dict("records"), **facts}))
    if not facts["sure"]:
        genus = (
            f" The likeliest genus is {facts['genus']} ({_percent(facts['genus_probability'])})."
            if "genus" in facts
            else ""
        )
        say(f"Not sure of the species.{genus}")
    for class_id, name, probability in candidates.itertuples(index=False):
        say(f"{_percent(probability):>9}  {name}" + f" (class {class_id})" * (name != class_id))
    if not facts["calibrated"]:
        say("These probabilities are not calibrated: the model fitted no decisions on held-out photos.")
    if "medically_important" in facts:
        say(f"Chance of a medically important species: {_percent(facts['medically_important'])}")
    return say(str(facts["caution"]))


def tell_all(identifier: Identifier, query: Query, source: Path, out: Path, until: float | None, as_json: bool) -> None:
    form = query.form
    assert form
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out {out} is not a CSV file. Name one, such as predictions.csv.")
    details = out.with_name(f"{out.stem}-details.csv")
    if source.resolve() in (out.resolve(), details.resolve()):
        raise InputError(f"{out} would replace the table that is read. Name another file with --out.")
    make_folder(out.parent)

    def write(answers: pd.DataFrame) -> None:
        if source.is_dir():
            write_for_people(out, answers[["observation_id", "class_id"]].set_axis(form.header, axis=1))
        else:  # A submission's cells must stay exactly as they are.
            write_answers(out, form, answers.set_index("observation_id")["class_id"].to_frame(form.header[1]))
        write_for_people(details, answers)

    answers = identifier.answer_all(query, until, write)
    facts = {
        "predictions": str(out),
        "details": str(details),
        "rows": len(form.ids),
        "sure": int(answers["sure"].sum()),
    }
    text = "Wrote {rows:,} predictions to {predictions}. {sure:,} are sure; names and probabilities are in {details}."
    say(json.dumps(facts) if as_json else text.format(**facts))


def _percent(probability: float) -> str:
    """Never 0% or 100%, which no model knows."""
    return "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"
