"""The calls for a notebook. Each imports what it needs, so that the command line starts at once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from snakeclef.workspace import Location

if TYPE_CHECKING:
    import pandas as pd

    from snakeclef.deploy.identify import Identifier


def run(
    data: Location | None = None,
    recipe: Location | None = None,
    out: Location = ".",
    set: Mapping[str, object] | Sequence[str] = (),
    redo: Sequence[str] = (),
    export: Location | None = None,
    onnx: bool = False,
) -> "pd.DataFrame":
    """As `snakeclef run`, and then `snakeclef export` if `export` names a folder, with `--onnx` if `onnx`.

    `set` is such as `{"members.*.epochs": 3}`. The result is the submission, with the report in `attrs["report"]`.
    """
    import json

    import pandas as pd

    from snakeclef.config.loading import as_overrides
    from snakeclef.pipeline import Pipeline
    from snakeclef.runtime.context import open_context

    context = open_context(data, recipe, out, as_overrides(set), [redo] if isinstance(redo, str) else redo)
    pipeline = Pipeline(context)
    pipeline.run()
    if export:
        from snakeclef.deploy.export import export as write_export

        write_export(Pipeline(replace(context, redo=())), Path(export), onnx=onnx)
    form, files = pipeline.dataset.submission, pipeline.submit.files
    submission = pd.DataFrame(columns=list(form.header))
    if len(form.ids):
        text = dict.fromkeys(form.header[: 1 if form.cells.classes else 2], str)
        submission = pd.read_csv(files["csv"], dtype=text, keep_default_na=False)
    submission.attrs["report"] = json.loads(files["json"].read_bytes())
    return submission


def load(folder: Location) -> "Identifier":
    """The model that `snakeclef export` wrote to `folder`. Its `identify` names the species in photos."""
    from snakeclef.deploy.bundle import Bundle
    from snakeclef.deploy.identify import Identifier

    return Identifier(Bundle.open(Path(folder)))
