"""The page. Its photos stay in the browser until a button sends them to one of the server's calls."""

import base64
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr
import pycountry
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from snakeclef.deploy.bundle import COUNTS, Bundle
from snakeclef.deploy.identify import CAUTION, Identifier
from snakeclef.deploy.output import doubts, notes, percent
from snakeclef.deploy.web.service import MOST_BYTES
from snakeclef.tables.columns import UNKNOWN
from snakeclef.tables.dataset import THEIRS
from snakeclef.tables.metadata import country_code
from snakeclef.tables.scores import read_small_table
from snakeclef.tables.sightings import PLACE, SEASON

FOLDER = Path(__file__).parent
STYLE, SCRIPT = FOLDER / "page.css", FOLDER / "page.js"
THEME = gr.themes.Default(
    primary_hue="emerald", neutral_hue="stone", font=["system-ui", "sans-serif"], font_mono=["monospace"]
).set(button_primary_background_fill="*primary_700", button_primary_background_fill_hover="*primary_800")
TEMPLATES = Environment(loader=FileSystemLoader(FOLDER), autoescape=True, undefined=StrictUndefined)
PARTS: Any = TEMPLATES.get_template("page.html.jinja").module
LABELS = {"code": "Country", "country": "Region"}
# The fields that are not categories: their inputs, with a hint for each.
TYPED = {PLACE: {"latitude": "such as -1.29", "longitude": "such as 36.82"}, SEASON: {"date": "YYYY-MM-DD"}}


def create_page(identifier: Identifier) -> gr.Blocks:
    bundle, listed = identifier.bundle, identifier.listed
    names = sorted(bundle.species["name"] if listed is None else bundle.species["name"][listed], key=str.casefold)
    with gr.Blocks(title="Name the species", analytics_enabled=False) as page:
        _html(PARTS.heading(bundle.description["report"], len(bundle.classes), None if listed is None else len(names)))
        with gr.Row():
            with gr.Column():
                _html(PARTS.picker(MOST_BYTES), SCRIPT.read_text("utf-8"))
                with gr.Row():
                    fields = _fields(bundle)
                with gr.Row():
                    one = gr.Button("Identify one animal", variant="primary", min_width=200)
                    each = gr.Button("Each photo to a CSV", min_width=200)
            with gr.Column():
                _html(PARTS.answer(CAUTION))
        _html(PARTS.species(names, listed is not None))
        changes = [(field.change, "fieldChanged") for field in fields.values()]
        for listen, action in [(one.click, "identifyOne"), (each.click, "identifyEach"), *changes]:
            script = f"(...values) => {{ snakeclef.{action}({json.dumps(list(fields))}, values); }}"
            listen(None, list(fields.values()), js=script)
    return page  # type: ignore[no-any-return]


def result(bundle: Bundle, metadata: Mapping[str, str], facts: Mapping[str, Any], looks: list[Image.Image]) -> str:
    given = {name for name, value in metadata.items() if value.strip().lower() not in ("", UNKNOWN)}
    unused = [one for one in bundle.fields if given.intersection(_input_names(one)) and one not in facts["fields"]]
    sentences = list(doubts(facts, bundle)), list(notes(facts))
    from_exif = [one for one in facts["fields"] if one in TYPED and given.isdisjoint(TYPED[one])]
    labels = [list(map(_label, fields)) for fields in (facts["fields"], unused, from_exif)]
    return str(PARTS.result(facts, *sentences, *labels, list(map(_as_address, looks)), percent))


def _html(text: str, script: str | None = None) -> None:
    gr.HTML(str(text), js_on_load=script, apply_default_css=False, elem_classes="ours")


def _fields(bundle: Bundle) -> dict[str, gr.Textbox | gr.Dropdown]:
    """Inputs for each field that the model has a prior for. A category offers the values that training saw."""
    counts, inputs = read_small_table(bundle.folder / COUNTS), dict[str, gr.Textbox | gr.Dropdown]()
    for field in bundle.fields:
        for name in _input_names(field):
            settings: dict[str, Any] = {"label": _label(name), "interactive": True, "min_width": 140}
            if field in TYPED:
                inputs[name] = gr.Textbox(placeholder=TYPED[field][name], max_lines=1, **settings)
            else:
                values = set(counts["value"][counts["field"] == field]) - {UNKNOWN}
                choices = sorted(map(_country_name, values) if field == "code" else values)
                inputs[name] = gr.Dropdown([UNKNOWN, *choices], allow_custom_value=True, **settings)
    return inputs


def _input_names(field: str) -> list[str]:
    return list(TYPED.get(field, [field.removesuffix(THEIRS)]))


def _label(field: str) -> str:
    return LABELS.get(field, field.removesuffix(THEIRS).replace("_", " ").capitalize())


def _country_name(code: str) -> str:
    country = pycountry.countries.get(alpha_2=code)
    name = getattr(country, "common_name", getattr(country, "name", code))
    return name if country_code(name) == code else code


def _as_address(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
