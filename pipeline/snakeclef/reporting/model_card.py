"""The model card of an export."""

import re
from typing import Any

from snakeclef.reporting import TEMPLATES


def model_card(description: dict[str, Any]) -> str:
    TEMPLATES.filters["words"] = _words
    return TEMPLATES.get_template("card.md.jinja").render(description)


def _words(text: str) -> str:
    """So that Markdown shows it as it was written."""
    return re.sub(r"([\\`*\[\]|!])", r"\\\1", " ".join(text.split()))
