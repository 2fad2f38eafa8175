"""The `moekit` command."""

import argparse
import sys

from moekit import info
from moekit.bench import command as bench


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="moekit", description="Mixture-of-Experts kernels for PyTorch.")
    commands = parser.add_subparsers(required=True)

    summary = "Check moekit's results on this machine, then time it beside its peers and the hardware's limits."
    command = commands.add_parser("bench", help=summary, description=summary)
    bench.add_arguments(command)
    command.set_defaults(run=lambda args: bench.run(command, args))

    summary = "Print the versions, each card and the kernels that it gets, for a bug report."
    commands.add_parser("info", help=summary, description=summary).set_defaults(run=lambda args: _info())

    args = parser.parse_args(argv)
    args.run(args)


def _info() -> None:
    try:
        for line in info.lines():
            print(line)
    except ValueError as error:
        sys.exit(f"moekit info: {error}")
