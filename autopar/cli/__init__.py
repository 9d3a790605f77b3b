"""The `autopar` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from autopar.calibrate import calibrate
from autopar.cli.dry_run import explain_script
from autopar.errors import AutoparError, SpecError
from autopar.rank.writing import check_free, replacing_together
from autopar.runtime.checkpoint.convert import convert
from autopar.runtime.launch import launch_script

_CLUSTER = "cluster.json"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(_options_first(list(sys.argv[1:] if argv is None else argv)))
    try:
        options.command(options)
    except AutoparError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar", description="A static-graph auto-parallel compiler for PyTorch.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "run a script on several processes of this host"
    run = commands.add_parser("run", help=summary, description=f"{summary.capitalize()}, one for each rank.")
    run.add_argument("-n", "--nprocs", type=int, required=True, metavar="N", help="the number of processes")
    run.add_argument("script", help="the Python file that every rank runs")
    arguments = run.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    arguments.required = False  # Else argparse lists them as missing whenever the script is.
    run.set_defaults(command=lambda options: launch_script(options.script, options.nprocs, options.args))

    summary = "show the plan of a script's first compile, without training"
    explaining = commands.add_parser(
        "explain",
        help=summary,
        description=f"{summary.capitalize()}. The options may also come straight after the script.",
        parents=[_explain_options()],
    )
    explaining.add_argument("script", help="the Python file, which runs in this one process")
    explaining.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script").required = False
    explaining.set_defaults(command=_explain)

    summary = "measure this machine for the cost model"
    measuring = commands.add_parser("calibrate", help=summary, description=f"{summary.capitalize()}.")
    measuring.add_argument("-n", "--nprocs", type=int, metavar="N", help="the ranks (default: 2, or 1 with one GPU)")
    measuring.add_argument("-o", "--out", metavar="FILE", help=f"default: {_CLUSTER}, unless that has been edited")
    measuring.set_defaults(command=_calibrate)

    summary = "turn a checkpoint's weights into safetensors"
    converting = commands.add_parser("convert", help=summary, description=f"{summary.capitalize()}, without the model.")
    converting.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder that program.save wrote")
    converting.add_argument("out", metavar="OUT", help="a .safetensors file, or a folder to put model.safetensors in")
    converting.set_defaults(command=lambda options: print(f"wrote {convert(options.checkpoint, options.out)}"))
    return parser


def _explain_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar explain", add_help=False, allow_abbrev=False)
    ranks = "the world size to assume, for a mesh with -1 and for ap.world_size() (default: 1)"
    parser.add_argument("-n", "--nprocs", type=int, default=1, metavar="N", help=ranks)
    parser.add_argument("--html", metavar="FILE", help="also write the report, as one HTML page")
    tried = "also run one rank here, with collectives that only copy, and print its step time and peak memory"
    parser.add_argument("--measure", action="store_true", help=tried)
    parser.add_argument("--rank", type=int, metavar="R", help="the rank to measure (default: 0)")
    return parser


def _explain(options: argparse.Namespace) -> None:
    if options.rank is not None and not options.measure:
        raise SpecError("--rank says which rank to measure", fix="add --measure")
    measured_rank = (options.rank or 0) if options.measure else None
    explain_script(options.script, options.args, options.nprocs, options.html, measured_rank)


def _options_first(argv: list[str]) -> list[str]:
    """Move the options of `explain` that follow the script before it. The script's own begin at any other, or `--`."""
    if argv[:1] != ["explain"]:
        return argv
    own, script, rest = argv[:1], list[str](), argv[1:]
    measures = "--measure" in argv[: argv.index("--") if "--" in argv else None]
    while rest:
        ranks = ["--rank"] if measures or not script else []  # Otherwise it is the script's, as for LoRA.
        if rest[0].partition("=")[0] in ("-n", "--nprocs", "--html", "--measure", *ranks):
            count = 1 if "=" in rest[0] or rest[0] == "--measure" else 2
            own, rest = own + rest[:count], rest[count:]
        elif script or rest[0].startswith("-"):
            break
        else:
            script = [rest.pop(0)]
    return own + script + rest


def _calibrate(options: argparse.Namespace) -> None:
    path = Path(options.out or _CLUSTER).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):  # Before the long wait.
        raise SpecError(f'"{path}" cannot be written', fix="-o with a file in a folder that exists")
    if options.out:
        calibrate(options.nprocs).save(path)
    else:  # The user has not named the file, which may be one of their own.
        check_free(Path(), [_CLUSTER], "calibrate")
        cluster = calibrate(options.nprocs)
        with replacing_together(Path(), "calibrate") as draft:
            cluster.save(draft / _CLUSTER)
    print(f"wrote {options.out or _CLUSTER}")
