"""Every speed target, each against its baseline in the same run. Run it with nothing else on the machine."""

import argparse
import importlib
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from measure import Row, apart


def call(module: str, function: str, *arguments: object) -> list[Row]:
    with redirect_stdout(sys.stderr):
        return getattr(importlib.import_module(module), function)(*arguments)


def main() -> None:
    parts = ["baseline", "schedule", "step", "loader", "tables", "sightings", "commands"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"some of {', '.join(parts)}")
    parser.add_argument("--data", type=Path, help="cub50, for the baseline")
    parser.add_argument("--photos", type=Path, help="a folder of 1024 px JPEGs for the loader; else synthetic ones")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if strangers := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(strangers)}")
    calls = {
        "baseline": ("baseline", "rows", options.data),
        "schedule": ("steps", "schedule_rows"),
        "step": ("steps", "step_rows"),
        "loader": ("loader", "rows", options.photos),
        "tables": ("tabular_stages", "rows"),
        "sightings": ("sightings", "rows"),
        "commands": ("commands", "rows"),
    }
    results = []
    for part in options.parts:
        if part == "baseline" and not options.data:
            print("The baseline is left out: it needs --data.", file=sys.stderr)
            continue
        for row in apart(call, *calls[part]):
            results.append(asdict(row) | {"part": part, "holds": row.holds})
            print(row, file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
