"""Reading rows from files, and writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from xpdist._inputs.fps import TypeLine, read_with_types


class Source(NamedTuple):
    rows: Any
    ids: Sequence[str] | None = None
    types: Sequence[TypeLine] = ()


def read_source(path: Path) -> Source:
    name = path.name.lower()
    if name.endswith((".fps", ".fps.gz")):
        return Source(*read_with_types(str(path)))
    if not name.endswith(".npy"):
        raise ValueError(f"{path}: the name must end in .npy (from numpy.save), .fps or .fps.gz")
    try:
        # Mapping refuses Python objects, so nothing is ever unpickled.
        with np.errstate(over="raise"):
            rows = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:
        # NumPy's parser lets errors of many types escape from a malformed header.
        raise ValueError(f"{path}: not a complete .npy file of numbers ({error})") from None
    # The file's size bounds the number of rows only if each row takes some bytes.
    if not rows.itemsize or 0 in rows.shape[1:]:
        raise ValueError(
            f"{path}: the rows hold no values (shape {rows.shape}, dtype {rows.dtype}); "
            "save an array with at least one feature"
        )
    return Source(rows)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well."""
    if path.exists() and not path.is_file():
        # A named pipe or a device must not be replaced, and a folder fails here with the right message.
        with path.open("wb") as stream:
            yield stream
        return
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target = path.resolve()
    unfinished = target.with_name(f".xpdist-{secrets.token_hex(8)}.part")
    try:
        # Unlike a file from tempfile, this gets the permissions that the umask gives.
        with _exit_on_termination(), unfinished.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """A block in which `kill`, or a job scheduler, lets `finally` clauses run."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
