"""The commands and their flags. Each imports what it needs, so that `--help` starts at once."""

import argparse
import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from snakeclef.errors import InputError

if TYPE_CHECKING:
    from snakeclef.runtime.context import Context

STAGES = {
    "prepare": "find the data, check every photo and print an audit",
    "folds": "split the training photos",
    "train": "train every member",
    "predict": "store each model's logits for test and validation photos",
    "priors": "count where each species was seen",
    "ensemble": "combine members and priors into probabilities",
    "submit": "write the submission and its report",
}
USUAL_FIELDS = {
    "code": "the country, as two ISO letters or by name",
    "country": "the region, as SnakeCLEF 2022 writes it",
    "endemic": "True or False, if you know",
    "lat": "the latitude in degrees, negative in the south (default: from EXIF; unknown uses none)",
    "lon": "the longitude in degrees, negative in the west",
    "date": "such as 2024-03-01 (default: from EXIF; unknown uses none)",
}


def _context(options: argparse.Namespace, more: Sequence[str] = ()) -> "Context":
    from snakeclef.runtime.context import ONE_OF_SEVEN, open_context

    context = open_context(options.data, options.recipe, options.out, [*options.set, *more], options.redo)
    # run_all.sh gives each stage the same flags, and a --redo is meant for one of them.
    redo = [pair for pair in context.redo if pair[0] == options.command or not os.environ.get(ONE_OF_SEVEN)]
    return replace(context, redo=tuple(redo), validation_only=options.validation_only)


def _run(options: argparse.Namespace) -> None:
    from snakeclef.pipeline import Pipeline

    wanted = list(STAGES) if options.command == "run" else [options.command]
    Pipeline(_context(options)).run(wanted, options.lock_is_held)


def _ablate(options: argparse.Namespace) -> None:
    from snakeclef.commands.ablate import ablate

    if options.redo:
        raise InputError("ablate takes no --redo. Renew the stage first: snakeclef run --redo STAGE")
    ablate(partial(_context, options), options.vary)


def _compare(options: argparse.Namespace) -> None:
    from snakeclef.commands.compare import compare
    from snakeclef.workspace import Workspace

    compare(Workspace(options.out), options.numbers)


def _export(options: argparse.Namespace) -> None:
    from snakeclef.deploy.export import export
    from snakeclef.pipeline import Pipeline

    export(Pipeline(_context(options)), options.folder, options.member, options.onnx)


def _identify(options: argparse.Namespace) -> None:
    began = time.time()
    from snakeclef.api import load
    from snakeclef.deploy.identify import deadline
    from snakeclef.deploy.output import print_candidates, write_predictions

    metadata = {name: getattr(options, name) for name in USUAL_FIELDS}
    for field in options.field:
        name, equals, metadata[name] = field.partition("=")
        if not equals:
            raise InputError(f"--field {field}: write NAME=VALUE, such as habitat=forest.")
    identifier, until = load(options.model).limited_to(options.species), deadline(began, options.minutes)
    query = identifier.query(options.photos, metadata, options.photo_folder, options.sample)
    if query.form:
        out = options.out or Path("predictions.csv")
        write_predictions(identifier, query, options.photos[0], out, until, options.json)
    elif options.out or until:
        raise InputError("--out and --minutes are for a folder or a table. One observation's prediction is printed.")
    else:
        print_candidates(identifier, query, options.json)


def _serve(options: argparse.Namespace) -> None:
    if not find_spec("gradio"):
        raise InputError('serve needs Gradio. Install snakeclef with that extra; in a clone: pip install -e ".[serve]"')
    from snakeclef.api import load
    from snakeclef.deploy.web.server import serve

    serve(load(options.model).limited_to(options.species), options.host, options.port)


def _status(options: argparse.Namespace) -> int:
    from snakeclef.commands.status import status

    text, is_finished = status(_context(options))
    if is_finished or not options.check:
        print(text)
    return int(options.check and not is_finished)


def _score(options: argparse.Namespace) -> None:
    from snakeclef.commands.score import score
    from snakeclef.reporting.validation import describe_metrics, describe_tracks

    scores = score(
        options.submission, options.answers, options.venom, options.costs, options.metric, options.positive_class
    )
    text = "macro F1 {macro_f1:.4f}, accuracy {accuracy:.4f}, on {observations:,} observations".format(**scores)
    lines = [text, *describe_metrics(scores.get("metrics", {})), *([describe_tracks(scores)] if options.venom else [])]
    print(json.dumps(scores) if options.json else "\n".join(lines))


def _explain(options: argparse.Namespace) -> None:
    from snakeclef.deploy.explain import explain

    explain(options.model, options.photos, options.out)


def _clean(options: argparse.Namespace) -> None:
    from snakeclef.commands.clean import clean
    from snakeclef.workspace import Workspace

    clean(Workspace(options.out), options.unused, options.all)


def create_parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--data", type=Path, metavar="DIR", help="the download, or your own photos (default: data/)")
    flags.add_argument("--recipe", metavar="NAME|FILE", help="built in, or a TOML file (default: by data and GPU)")
    flags.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="holds folds/, submissions/ and runs/")
    flags.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE",
        help="change a setting, such as priors.kind=masks or 'members.*.epochs=3'",
    )  # fmt: skip
    flags.add_argument(
        "--redo", action="append", default=[], metavar="STAGE[:MEMBER]",
        help="run a stage even if it is done; train:NAME and predict:NAME do so for one member",
    )  # fmt: skip
    for flag in ("--lock-is-held", "--validation-only"):  # for the ranks that we start
        flags.add_argument(flag, action="store_true", help=argparse.SUPPRESS)

    parser = argparse.ArgumentParser(prog="snakeclef", description="From photos to a submission.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {"run": "run every stage that is out of date", **STAGES}.items():
        commands.add_parser(name, parents=[flags], help=summary, description=summary).set_defaults(action=_run)

    status = commands.add_parser("status", parents=[flags], help="show what is done and what is not")
    status.add_argument("--check", action="store_true", help="print nothing and exit with 1 if there is work to do")
    status.set_defaults(action=_status)

    score = commands.add_parser("score", help="score a submission against the true labels")
    score.add_argument("submission", type=Path)
    score.add_argument("--answers", type=Path, required=True, metavar="FILE", help="a CSV of ids and labels")
    score.add_argument("--venom", type=Path, metavar="FILE", help="the organisers' venom list, for their two metrics")
    score.add_argument("--costs", type=Path, metavar="FILE", help="a cost matrix, with a row for each true class")
    score.add_argument(
        "--metric", action="extend", nargs="+", default=[], metavar="NAME",
        help="such as top-5-accuracy, map@5, log-loss, roc-auc or balanced-accuracy (default: by its cells)",
    )  # fmt: skip
    score.add_argument("--positive-class", metavar="LABEL", help="whose probability a single column holds (default: 1)")
    score.add_argument("--json", action="store_true", help="print the scores as JSON")
    score.set_defaults(action=_score)

    ablate = commands.add_parser("ablate", parents=[flags], help="show what each choice is worth on validation data")
    ablate.add_argument(
        "--vary", action="extend", nargs="+", default=[], metavar="KEY=VALUE",
        help="also try each of these settings on its own, such as 'members.*.beta=0.99'",
    )  # fmt: skip
    ablate.set_defaults(action=_ablate)

    compare = commands.add_parser("compare", help="list the finished runs, each against the best")
    compare.add_argument("numbers", type=int, nargs="*", metavar="NUMBER", help="only these experiments")
    compare.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="holds submissions/")
    compare.set_defaults(action=_compare)

    export = commands.add_parser("export", parents=[flags], help="write a trained recipe as a self-contained folder")
    export.add_argument("folder", type=Path, metavar="FOLDER")
    export.add_argument("--member", default="", metavar="NAME", help="only this one, such as a distilled member")
    export.add_argument("--onnx", action="store_true", help="write ONNX graphs, which run on a CPU without torch")
    export.set_defaults(action=_export)

    identify = commands.add_parser("identify", help="name the species in photos, with an exported model")
    identify.add_argument("model", type=Path, metavar="MODEL", help="an exported folder")
    identify.add_argument("photos", type=Path, nargs="+", metavar="PHOTO", help="of one animal; or a folder, or a CSV")
    for name, meaning in USUAL_FIELDS.items():
        identify.add_argument(f"--{name}", help=meaning)
    identify.add_argument("--field", action="append", default=[], metavar="NAME=VALUE", help="any other metadata")
    identify.add_argument("--species", type=Path, metavar="FILE", help="name only the species of this checklist")
    identify.add_argument("--json", action="store_true", help="print the result as JSON")
    identify.add_argument("--out", type=Path, metavar="FILE", help="for a folder or table (default: predictions.csv)")
    identify.add_argument("--photos", dest="photo_folder", type=Path, metavar="DIR", help="holds a table's photos")
    identify.add_argument("--sample", type=Path, metavar="FILE", help="a sample submission (default: one nearby)")
    identify.add_argument("--minutes", type=float, metavar="N", help="finish a folder or table within this time")
    identify.set_defaults(action=_identify)

    serve = commands.add_parser("serve", help="serve a web page that names the species, with an exported model")
    serve.add_argument("model", type=Path, metavar="MODEL", help="an exported folder")
    serve.add_argument("--species", type=Path, metavar="FILE", help="name only the species of this checklist")
    serve.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets the network in (default: this computer only)")
    serve.add_argument("--port", type=int, default=7860, help="0 takes a free one (default: 7860)")
    serve.set_defaults(action=_serve)

    explain = commands.add_parser("explain", help="draw where a trained model looks")
    explain.add_argument("model", type=Path, metavar="MODEL", help="an exported folder, or one in runs/models")
    explain.add_argument("photos", type=Path, nargs="+", metavar="PHOTO")
    explain.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="where the sheets go")
    explain.set_defaults(action=_explain)

    clean = commands.add_parser("clean", help="delete caches and, if asked, models, of every recipe")
    clean.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="holds runs/")
    clean.add_argument("--unused", action="store_true", help="also delete the models that no report or recipe uses")
    clean.add_argument("--all", action="store_true", help="delete every model, score and cache in runs/")
    clean.set_defaults(action=_clean)
    return parser
