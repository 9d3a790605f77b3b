"""The `autopar` command."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from autopar.errors import AutoparError
from autopar.runtime.checkpoint.convert import convert
from autopar.runtime.launch import launch_script


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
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
    run.set_defaults(command=_run)

    summary = "turn a checkpoint's weights into safetensors"
    converting = commands.add_parser("convert", help=summary, description=f"{summary.capitalize()}, without the model.")
    converting.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder that program.save wrote")
    converting.add_argument("out", metavar="OUT", help="a .safetensors file, or a folder to put model.safetensors in")
    converting.set_defaults(command=_convert)
    return parser


def _convert(options: argparse.Namespace) -> None:
    print(f"wrote {convert(options.checkpoint, options.out)}")


def _run(options: argparse.Namespace) -> None:
    launch_script(options.script, options.nprocs, options.args)
