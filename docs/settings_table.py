"""Rewrite the reference in recipes.md from the types in settings.py and members.py."""

import json
from pathlib import Path

from snakeclef import members, settings

PAGE = Path(__file__).with_name("recipes.md")
HEADING = "## Every setting\n"
SECTIONS = {
    "[data]": settings.Data,
    "[folds]": settings.Folds,
    "[members.NAME]": members.Model,
    "[[members.NAME.phases]]": members.Phase,
    "[members.NAME.pim]": members.Pim,
    "[members.NAME], outside": members.Outside,
    "[priors]": settings.Priors,
    "[decisions]": settings.Deciding,
    "[hardware]": settings.Hardware,
}


def page() -> str:
    lines = ["\n`python docs/settings_table.py` writes this part from `settings.py` and `members.py`."]
    for title, section in SECTIONS.items():
        lines += [f"\n### `{title}`\n", "| setting | default | meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            if name != "pim":
                given = "unset" if field.default is None else f"`{json.dumps(field.default, default=str)}`"
                lines.append(f"| `{name}` | {'required' if field.is_required() else given} | {field.description} |")
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
