"""Stage 5: count where each species was seen."""

import pyarrow as pa
import pyarrow.parquet as pq

from snakeclef.artifacts import FORMAT
from snakeclef.console import say
from snakeclef.scoring.priors import count_photos
from snakeclef.stages.run import Run
from snakeclef.tables.scores import VERSION_KEY
from snakeclef.workspace import atomic


def priors(run: Run) -> bool:
    if run.is_done("priors", run.priors):
        return False
    with run.priors.making(), atomic(run.priors.files[0]) as draft:
        counts = count_photos(run.train, run.prior_fields, run.dataset.ranges)
        table = pa.Table.from_pandas(counts, preserve_index=False)
        pq.write_table(table.replace_schema_metadata({VERSION_KEY: str(FORMAT)}), draft)
    values = counts.groupby("field")["value"].nunique()
    say("Priors: " + (", ".join(f"{field} ({values.get(field, 0):,} values)" for field in run.prior_fields) or "none"))
    return True
