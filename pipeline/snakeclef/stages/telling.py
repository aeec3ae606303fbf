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

ALARM = 0.5
FIRST_DETAILS = ["observation_id", "class_id", "name", "probability", "sure"]


def tell_one(identifier: Identifier, query: Query, as_json: bool) -> None:
    candidates = identifier.answer_one(query)
    facts = candidates.attrs
    if as_json:
        return say(json.dumps({"candidates": candidates.to_dict("records"), **facts}))
    if identifier.exported.open_set and not facts["familiar"]:
        known = facts["known_species"]
        say(f"Unfamiliar: this may be none of the {known:,} species that the model knows. If it is one of them:")
    elif not facts["sure"] and "genus" in facts:
        genus = f"{facts['genus']} ({_percent(facts['genus_probability'])})"
        say(f"Not sure of the species. The likeliest genus is {genus}.")
    elif not facts["sure"]:
        say("Not sure of the species.")
    for class_id, name, probability in candidates.itertuples(index=False):
        say(f"{_percent(probability):>9}  {name}" + f" (class {class_id})" * (name != class_id))
    if not facts["calibrated"]:
        say("These probabilities are not calibrated: the model fitted no decisions on held-out photos.")
    if "medically_important" in facts:
        say(_venom_line(facts["medically_important"]))
    return say(str(facts["caution"]))


def tell_all(identifier: Identifier, query: Query, source: Path, out: Path, until: float | None, as_json: bool) -> None:
    form = query.form
    assert form
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise InputError(f"--out {out} is not a CSV file. Name one, such as predictions.csv.")
    details = out.with_name(f"{out.stem}-details.csv")
    if source.resolve() in (out.resolve(), details.resolve()):
        raise InputError(f"{out} would replace the table that is read. Name another file with --out.")
    if stranger := _not_ours(out, details):
        raise InputError(f"{stranger} is there, and is not as identify wrote it. Name another --out, or delete it.")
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


def _venom_line(chance: float) -> str:
    """It may raise the alarm and never lower it, so a low chance is not printed."""
    if chance > ALARM:
        return f"Chance of a medically important or unknown species: {_percent(chance)}"
    return "A medically important species is not ruled out."


def _not_ours(out: Path, details: Path) -> Path | None:
    """The file that must not be replaced. Our own two agree with each other, unless the user has edited one."""
    detailed, written = _read(details), _read(out)
    if details.exists() and list(detailed.columns[: len(FIRST_DETAILS)]) != FIRST_DETAILS:
        return details
    if not out.exists():
        return None
    if not details.exists() or written.shape[1] != 2:
        return out
    ours, theirs = (labels.str.removeprefix("'").tolist() for labels in (detailed["class_id"], written.iloc[:, 1]))
    # A submission may have a row for each photo, where the details have one for each observation.
    return None if ours == theirs or (len(theirs) > len(ours) and set(ours) == set(theirs)) else out


def _read(path: Path) -> pd.DataFrame:
    try:
        return pd.read_csv(path, dtype=str, keep_default_na=False)
    except (OSError, ValueError):
        return pd.DataFrame()


def _percent(probability: float) -> str:
    """Never 0% or 100%, which no model knows."""
    return "under 1%" if probability < 0.01 else "over 99%" if probability > 0.99 else f"{probability:.0%}"
