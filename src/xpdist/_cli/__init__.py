"""The `xpdist` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from xpdist import __version__
from xpdist._cli import cluster, demo, describe, duplicates, index, info, search
from xpdist._cli.measure import in_flags

# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xpdist", description="Distances, neighbour search and clustering.")
    parser.add_argument("--version", action="version", version=f"xpdist {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in cluster, demo, describe, duplicates, index, info, search:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, parser=command)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        status = args.run(args)
        _flush_output()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except OSError as error:
        _discard_output()
        return _fail(f"{error.filename}: " * bool(error.filename) + (error.strerror or str(error)))
    except (ValueError, TypeError, MemoryError, ImportError) as error:
        return _fail(in_flags(str(error)) or "out of memory")
    return status


def _flush_output() -> None:
    # Python sets a standard stream to None if the program was started with it closed.
    if sys.stdout is not None:
        sys.stdout.flush()


def _discard_output() -> None:
    """If standard output cannot be written, keeps Python from trying again on exit and complaining."""
    try:
        _flush_output()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str) -> int:
    if sys.stderr is not None:
        print("xpdist: error:", *message.splitlines(), file=sys.stderr)
    return 1
