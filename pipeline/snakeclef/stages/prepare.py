"""Stage 1: find the data, check every photo once, and audit it."""

import shutil
import time

from snakeclef.console import say
from snakeclef.stages.run import Run
from snakeclef.tables.audit import audit, describe, list_problems, refuse_too_many_bad_photos
from snakeclef.tables.submission import write_for_people
from snakeclef.tables.synthetic import write_download
from snakeclef.workspace import write_json


def prepare(run: Run) -> bool:
    began = time.monotonic()
    if run.is_synthetic and not run.data.exists():
        draft = run.data.with_name(".synthetic.partial")
        shutil.rmtree(draft, ignore_errors=True)
        write_download(draft)
        draft.rename(run.data)
    run.data_names.record(run.dataset)
    report, listing = run.audit.files
    is_new = not run.is_done("prepare", run.audit)
    if is_new:
        reading = time.monotonic() - began
        with run.audit.making() as manifest:
            problems = list_problems(run.dataset)
            facts = audit(run.dataset, problems) | {"synthetic": run.is_synthetic}
            write_json(report, facts)
            write_for_people(listing, problems)
            manifest["seconds"] = reading
        say(f"Recipe: {run.name}")
        if run.is_synthetic:
            say("The data are SYNTHETIC drawings, made here. For real photos, fill data/ or pass --data.")
        say(describe(facts, run.dataset, problems, listing))
    refuse_too_many_bad_photos(run.dataset, run.recipe.data.max_bad_photos, listing)
    run.check_settings()
    return is_new
