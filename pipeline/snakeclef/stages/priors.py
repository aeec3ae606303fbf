"""Stage 5: count where each species was seen."""

from snakeclef.console import say
from snakeclef.scoring.priors import count_observations
from snakeclef.stages.run import Run
from snakeclef.tables.reading import UNKNOWN
from snakeclef.tables.scores import write_table


def priors(run: Run) -> bool:
    if run.is_done("priors", run.priors):
        return False
    with run.priors.making():
        counts = count_observations(run.train, run.prior_fields, run.dataset.ranges)
        write_table(run.priors.files[0], counts)
    values = counts[counts["value"] != UNKNOWN].groupby("field")["value"].nunique()
    say("Priors: " + (", ".join(f"{field} ({values.get(field, 0):,} values)" for field in run.prior_fields) or "none"))
    return True
