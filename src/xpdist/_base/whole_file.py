"""Replacing a file so that a crash, a kill or a full disk leaves either the old one or the new one."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends well.

    The earlier file is never written to, so whoever has it open or mapped goes on reading it.
    """
    if path.exists() and not path.is_file():
        # A named pipe or a device must not be replaced, and a folder fails here with the right message.
        with path.open("wb") as stream:
            yield stream
        return
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    target = path.resolve()
    unfinished = target.with_name(f".xpdist-{os.urandom(8).hex()}.part")
    try:
        # Unlike a file from tempfile, this gets the permissions that the umask gives.
        with unfinished.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        unfinished.replace(target)
        _flush_folder(target.parent)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(unfinished), str(target.parent)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _flush_folder(folder: Path) -> None:
    """Makes a renaming outlast a power cut. Windows and some network file systems have no way to."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
