"""The command line. Each command imports what it needs, so that `--help` starts at once."""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from snakeclef.console import is_first_rank, under_torchrun
from snakeclef.errors import RunError, Stopped
from snakeclef.stopping import interrupting_on_sigterm

STAGES = {
    "prepare": "find the data, check every photo and print an audit",
    "folds": "split the training photos",
    "train": "train every member",
    "predict": "store each model's logits for test and held-out photos",
    "priors": "count where each species was seen",
    "ensemble": "combine members and priors into probabilities",
    "submit": "write the submission and its report",
}
# Known by their text, since torch, gloo and safetensors wrap the system's error in their own.
SYSTEM_FAILURES = {
    "No space left": "The disk is full: make room.",
    "Disk quota exceeded": "The disk quota is used up: make room.",
    "CUDA out of memory": "A card is full: free it, or choose a smaller size or backbone.",
    "closed by peer": "Another rank has stopped: see its message.",
    "reset by peer": "Another rank has stopped: see its message.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with interrupting_on_sigterm():
            return int(options.action(options) or 0)
    except KeyboardInterrupt:
        failure: RunError = Stopped()
    except RunError as error:
        failure = error
    except Exception as error:
        told = f"{error} {error.__context__}"
        if not (advice := next((advice for sign, advice in SYSTEM_FAILURES.items() if sign in told), None)):
            if under_torchrun():
                traceback.print_exc()
                os._exit(1)
            raise
        failure = RunError(f"{advice} All that was saved is whole, and the same command goes on from there.")
    if not is_first_rank():
        time.sleep(5)  # If the first rank has the same news, torchrun ends this one before it repeats it.
    if str(failure):
        # A loader's worker puts its traceback before the message.
        print(f"snakeclef: {str(failure).rpartition('errors.InputError: ')[2].strip()}", file=sys.stderr, flush=True)
    if under_torchrun():
        os._exit(failure.exit_code)  # An orderly exit would wait for the other ranks, which may wait for this one.
    return failure.exit_code


def _run(options: argparse.Namespace) -> None:
    from snakeclef.stages.opening import open_run
    from snakeclef.stages.sequence import run_stages

    run = open_run(options.data, options.recipe, options.out, options.set, options.redo)
    run_stages(run, list(STAGES) if options.command == "run" else [options.command], options.lock_is_held)


def _status(options: argparse.Namespace) -> int:
    from snakeclef.stages.opening import open_run
    from snakeclef.stages.status import status

    text, is_finished = status(open_run(options.data, options.recipe, options.out, options.set, options.redo))
    if is_finished or not options.check:
        print(text)
    return int(options.check and not is_finished)


def _score(options: argparse.Namespace) -> None:
    from snakeclef.stages.score import score

    scores = score(options.submission, options.answers)
    text = "macro F1 {macro_f1:.4f}, accuracy {accuracy:.4f}, on {observations:,} observations".format(**scores)
    print(json.dumps(scores) if options.json else text)


def _explain(options: argparse.Namespace) -> None:
    from snakeclef.stages.explain import explain

    explain(options.model, options.photos, options.out)


def _clean(options: argparse.Namespace) -> None:
    from snakeclef.stages.clean import clean
    from snakeclef.workspace import Workspace

    clean(Workspace(options.out), options.unused, options.all)


def _parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--data", type=Path, metavar="DIR", help="the download, or your own photos (default: data/)")
    flags.add_argument(
        "--recipe", metavar="NAME|FILE", help="a built-in recipe or a TOML file (default: by data and GPU)"
    )
    flags.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="holds folds/, submissions/ and runs/")
    flags.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE",
        help="change a setting, such as priors.kind=masks or 'members.*.epochs=3'",
    )  # fmt: skip
    flags.add_argument(
        "--redo", action="append", default=[], choices=STAGES, metavar="STAGE", help="run a stage even if it is done"
    )
    flags.add_argument("--lock-is-held", action="store_true", help=argparse.SUPPRESS)  # for the ranks that we start

    parser = argparse.ArgumentParser(prog="snakeclef", description="From photos to a submission.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {"run": "run every stage that is out of date", **STAGES}.items():
        commands.add_parser(name, parents=[flags], help=summary, description=summary).set_defaults(action=_run)

    status = commands.add_parser("status", parents=[flags], help="show what is done and what is not")
    status.add_argument("--check", action="store_true", help="print nothing and exit with 1 if there is work to do")
    status.set_defaults(action=_status)

    score = commands.add_parser("score", help="score a submission against answers")
    score.add_argument("submission", type=Path)
    score.add_argument("--answers", type=Path, required=True, metavar="FILE", help="a CSV of ids and labels")
    score.add_argument("--json", action="store_true", help="print the scores as JSON")
    score.set_defaults(action=_score)

    explain = commands.add_parser("explain", help="draw where a trained model looks")
    explain.add_argument("model", type=Path, metavar="MODEL", help="a model's folder in runs/models")
    explain.add_argument("photos", type=Path, nargs="+", metavar="PHOTO")
    explain.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="where the sheets go")
    explain.set_defaults(action=_explain)

    clean = commands.add_parser("clean", help="delete caches and, if asked, models, of every recipe")
    clean.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="holds runs/")
    clean.add_argument("--unused", action="store_true", help="also delete the models that no report or latest run uses")
    clean.add_argument("--all", action="store_true", help="delete every model, score and cache in runs/")
    clean.set_defaults(action=_clean)
    return parser
