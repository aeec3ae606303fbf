"""Rewrite the reference in recipes.md from the types in snakeclef/config/."""

import json
from pathlib import Path

from snakeclef.config import member, pim, recipe

PAGE = Path(__file__).with_name("recipes.md")
HEADING = "## Every setting\n"
SECTIONS = {
    "`[data]`": recipe.DataConfig,
    "`[extra.NAME]`": recipe.ExtraConfig,
    "`[folds]`": recipe.FoldsConfig,
    "`[members.NAME]`: the model": member.ModelConfig,
    "`[members.NAME]`: folds and the ensemble": member.MemberConfig,
    "`[members.NAME]`: starting weights": member.StartConfig,
    "`[members.NAME]`: training steps": member.StepsConfig,
    "`[members.NAME]`: schedule and optimiser": member.TrainingConfig,
    "`[members.NAME]`: loss": member.LossConfig,
    "`[members.NAME]`: augmentation": member.AugmentationConfig,
    "`[members.NAME]`: test-time augmentation": member.TtaConfig,
    "`[[members.NAME.phases]]`": member.Phase,
    "`[members.NAME.pim]`": pim.PimConfig,
    "`[members.NAME]`: external predictions": member.ExternalMember,
    "`[pseudo_labels]`": recipe.PseudoLabelsConfig,
    "`[priors]`": recipe.PriorsConfig,
    "`[decisions]`": recipe.DecisionsConfig,
    "`[hardware]`": recipe.HardwareConfig,
}


def page() -> str:
    lines = ["\n`python docs/settings_table.py` writes this part from `pipeline/snakeclef/config/`."]
    for title, section in SECTIONS.items():
        lines += [f"\n### {title}\n", "| setting | default | meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            if name not in ("pim", *member.GROUPS) and (section is not recipe.ExtraConfig or name == "path"):
                given = "unset" if field.default is None else f"`{json.dumps(field.default, default=str)}`"
                lines.append(f"| `{name}` | {'required' if field.is_required() else given} | {field.description} |")
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
