"""The calls for a notebook. Each imports what it needs, so that the command line starts at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from snakeclef.workspace import Location

if TYPE_CHECKING:
    import pandas as pd

    from snakeclef.stages.identify import Identifier


def run(
    data: Location | None = None,
    recipe: Location | None = None,
    out: Location = ".",
    set: Mapping[str, object] | Sequence[str] = (),
    redo: Sequence[str] = (),
    export: Location | None = None,
) -> "pd.DataFrame":
    """As `snakeclef run`, and then `snakeclef export` if `export` names a folder.

    `set` is such as `{"members.*.epochs": 3}`. The result is the submission, with the report in `attrs["report"]`.
    """
    import json

    import pandas as pd

    from snakeclef.recipe import as_overrides
    from snakeclef.stages.opening import open_run
    from snakeclef.stages.sequence import STAGES, run_stages

    stages = [redo] if isinstance(redo, str) else redo
    opened = open_run(
        Path(data) if data else None, str(recipe) if recipe else None, Path(out), as_overrides(set), stages
    )
    run_stages(opened, list(STAGES))
    if export:
        from snakeclef.stages.export import export as write_export

        opened.redo.clear()
        write_export(opened, Path(export))
    form = opened.dataset.submission
    submission = pd.DataFrame(columns=list(form.header))
    if len(form.ids):
        text = dict.fromkeys(form.header[: 2 if len(form.header) == 2 else 1], str)
        submission = pd.read_csv(opened.submission_csv, dtype=text, keep_default_na=False)
    submission.attrs["report"] = json.loads(opened.report_files["json"].read_bytes())
    return submission


def load(folder: Location) -> "Identifier":
    """The model that `snakeclef export` wrote to `folder`. Its `identify` names the species in photos."""
    from snakeclef.stages.exported import Exported
    from snakeclef.stages.identify import Identifier

    return Identifier(Exported.open(Path(folder)))
