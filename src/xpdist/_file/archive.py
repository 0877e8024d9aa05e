"""The container: an uncompressed .npz of aligned arrays, and a description in JSON that refers to them.

`zipfile` writes the archive, with a CRC-32 of each entry, and reads its directory. The entries are read here,
so that they can be mapped, or go straight into their arrays.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import json
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from xpdist._base.whole_file import whole_file
from xpdist._inputs.labels import HostArray

Plain: TypeAlias = Any
"""What JSON can hold."""
Use: TypeAlias = Literal["copy", "view", "bulk"]
"""With `mmap`, a view is mapped. So is bulk, whose checksum is then verified only if it is small."""

# Raise this only if a reader that passes over what is new would give wrong answers.
VERSION = 1
DESCRIPTION = "xpdist.json"

# Each array starts at a multiple of this, which is a cache line and the widest vector.
ALIGNMENT = 64
# A piece of this size is still in the cache when its checksum is taken.
PIECE_BYTES = 2**20

# The dtypes that mean the same on every processor, and hold no pointers.
_DTYPES = re.compile(r"\|(b1|[iu]1|S[1-9]\d*)|<([iuf][248]|c8|c16|U[1-9]\d*|[Mm]8(\[\d*[A-Za-z]+\])?)")

# Of an entry's own header, only the lengths of the name and of the extra fields that follow it are needed.
_ENTRY_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES, _COMMENT_BYTES = 20, 8
# Without a comment, an archive ends with this record.
_END_MARK, _END_BYTES = b"PK\5\6", 22
# The extra field with which Android's zipalign pads: its number, its length and the alignment.
_PADDING_FIELD, _PADDING_NUMBER = struct.Struct("<HHH"), 0xD935


class UnreadableError(ValueError):
    """A file that is foreign, damaged or too new. Its message follows the name of the file."""


def damaged(reason: str) -> UnreadableError:
    return UnreadableError(f"is damaged or truncated ({reason}); restore it from a copy, or save it again")


def too_new(reason: str) -> UnreadableError:
    return UnreadableError(f"was saved by a newer xpdist ({reason}); upgrade xpdist to open it")


class Writer:
    """A file that is being written. For each array it gives the reference that the description holds."""

    def __init__(self, stream: BinaryIO, archive: zipfile.ZipFile) -> None:
        self._stream, self._archive = stream, archive
        self._starts: dict[str, int] = {}

    def array(self, name: str, array: HostArray) -> Plain:
        return self.joined(name, array.dtype, array.shape, [array])

    def joined(self, name: str, dtype: Any, shape: Sequence[int], blocks: Iterable[HostArray]) -> Plain:
        """Writes an array that is never held whole, from `blocks` of it along its first axis."""
        dtype, shape, name = np.dtype(dtype).newbyteorder("<"), tuple(map(int, shape)), f"{name}.npy"
        if not _DTYPES.fullmatch(dtype.str):
            raise TypeError(
                f"an array of dtype {dtype} cannot be saved, as it does not mean the same on every "
                "processor; convert it, for example to float64"
            )
        with _aligned_entry(self._archive, name) as entry:
            # NumPy pads its header to a multiple of 64 bytes.
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(entry, header)
            self._starts[name] = self._stream.tell()
            for block in blocks:
                for piece in _pieces(np.asarray(block, dtype, order="C")):
                    entry.write(piece)
        return {"type": "array", "entry": name, "dtype": dtype.str, "shape": list(shape)}

    def mapped(self, reference: Plain) -> HostArray:
        """A read-only view of an array that has been written, and is not empty."""
        self._stream.flush()
        with open(self._stream.name, "rb") as stream:
            start = self._starts[reference["entry"]]
            return np.memmap(stream, reference["dtype"], "r", start, tuple(reference["shape"]))


def write(path: str, describe: Callable[[Writer], Plain]) -> None:
    """Replaces the file by one with the contents that `describe` gives, or else leaves it as it was."""
    with whole_file(Path(path)) as stream:
        with zipfile.ZipFile(stream, "w") as archive:
            contents, archive.comment = describe(Writer(stream, archive)), bytes(_COMMENT_BYTES)
            description = {"format": "xpdist", "version": VERSION, "contents": contents}
            with _aligned_entry(archive, DESCRIPTION) as entry:
                entry.write(json.dumps(description, allow_nan=False).encode())
        stream.seek(-_COMMENT_BYTES, os.SEEK_END)
        with open(stream.name, "rb") as written:
            stream.write(_structure_checksum(written, archive.infolist()))


def _structure_checksum(stream: BinaryIO, entries: Iterable[zipfile.ZipInfo]) -> bytes:
    """The archive's comment, which ends the file: the CRC-32 of all that neither it nor an entry holds."""
    checksum, position, size = 0, 0, os.fstat(stream.fileno()).st_size
    contents = [(_start_of(stream, size, info), info.file_size) for info in entries]
    for start, length in [*contents, (size - _COMMENT_BYTES, 0)]:
        stream.seek(position)
        checksum = zlib.crc32(stream.read(max(start - position, 0)), checksum)
        position = max(start + length, position)
    return b"%08x" % checksum


def _start_of(stream: BinaryIO, size: int, info: zipfile.ZipInfo) -> int:
    """Moves to the first byte of an entry, having checked that all of it lies within the file's `size`."""
    if 0 <= info.header_offset <= size - _ENTRY_HEADER.size:
        stream.seek(info.header_offset)
        name_size, extra_size = _ENTRY_HEADER.unpack(stream.read(_ENTRY_HEADER.size))
        is_named = stream.read(name_size) == info.filename.encode()
        start = stream.seek(extra_size, os.SEEK_CUR)
        if is_named and start + info.file_size <= size:
            return start
    raise damaged(f"entry {info.filename!r:.80} is not where it is stated to be")


def _aligned_entry(archive: zipfile.ZipFile, name: str) -> Any:
    assert archive.fp is not None
    start = archive.fp.tell() + _ENTRY_HEADER.size + len(name) + _PADDING_FIELD.size + _ZIP64_FIELD_BYTES
    padding, info = -start % ALIGNMENT, zipfile.ZipInfo(name)
    info.extra = _PADDING_FIELD.pack(_PADDING_NUMBER, 2 + padding, ALIGNMENT) + bytes(padding)
    return archive.open(info, "w", force_zip64=True)


def _pieces(array: HostArray) -> Iterator[memoryview]:
    """The memory of a contiguous array."""
    memory = array.reshape(-1).view(np.uint8).data
    return (memory[start : start + PIECE_BYTES] for start in range(0, len(memory), PIECE_BYTES))


class Check(NamedTuple):
    """An entry whose checksum is to be verified."""

    entry: str
    memory: HostArray
    header_checksum: int
    checksum: int

    def verify(self, pieces: Iterable[memoryview] | None = None) -> None:
        """`pieces` are those of the memory, if it is still being filled."""
        found = self.header_checksum
        for piece in _pieces(self.memory) if pieces is None else pieces:
            found = zlib.crc32(piece, found)
        if found != self.checksum:
            raise damaged(f"entry {self.entry!r} does not match its checksum")

    def fill(self, source: Any) -> None:
        """Reads the entry from a stream and verifies it. Each takes about as long, so they overlap."""

        def filled(piece: memoryview) -> memoryview:
            source.readinto(piece)
            return piece

        if len(self.memory) <= PIECE_BYTES:
            return self.verify(map(filled, _pieces(self.memory)))
        reading = concurrent.futures.ThreadPoolExecutor(1)
        try:
            return self.verify(reading.map(filled, _pieces(self.memory)))
        finally:
            reading.shutdown(cancel_futures=True)


class Reader:
    """An open file. With `mmap`, those of its arrays that may be large are read-only views of it."""

    def __init__(self, stream: BinaryIO, *, mmap: bool) -> None:
        self._stream, self.mmap = stream, mmap
        self.unverified: list[Check] = []
        self._size = os.fstat(stream.fileno()).st_size
        if stream.read(2) not in (b"PK", b"P", b""):
            raise UnreadableError("is not a file from xd.save or Index.save, or its start is damaged")
        with zipfile.ZipFile(stream) as archive:
            self._entries = {info.filename: info for info in archive.infolist()}
        if DESCRIPTION not in self._entries:
            raise UnreadableError(
                f"is not a file from xd.save or Index.save, or is damaged: no {DESCRIPTION}"
            )
        # As each entry is also read only once, a small file cannot ask for much memory.
        if sum(info.file_size for info in self._entries.values()) > self._size:
            raise damaged("its entries are larger than it is")
        size = self._find(DESCRIPTION).file_size
        description = json.loads(self._read(DESCRIPTION, np.dtype(np.uint8), (size,), "copy").tobytes())
        if description["version"] > VERSION:
            raise too_new(f"it has format version {description['version']}, and this reads up to {VERSION}")
        # An archive that another program has packed anew has no comment.
        stream.seek(-_END_BYTES, os.SEEK_END)
        end = stream.read()
        is_bare = end.startswith(_END_MARK) and end.endswith(b"\0\0")
        if not is_bare and end[-_COMMENT_BYTES:] != _structure_checksum(stream, archive.infolist()):
            raise damaged("its directory does not match its checksum")
        self.contents: Plain = description["contents"]

    def array(self, reference: Plain, use: Use = "copy") -> HostArray:
        # The header of a .npy entry is for other programs, as a checksum does not always vouch for it.
        name, dtype, shape = reference["entry"], reference["dtype"], tuple(reference["shape"])
        if not _DTYPES.fullmatch(dtype) or not all(type(size) is int and size >= 0 for size in shape):
            raise damaged(f"entry {name!r:.80} has dtype {dtype!r:.80} and shape {shape!r:.80}")
        return self._read(name, np.dtype(dtype), shape, use)

    def _find(self, name: str) -> zipfile.ZipInfo:
        if name not in self._entries:
            raise damaged(f"entry {name!r:.80} is missing")
        return self._entries[name]

    def _read(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], use: Use) -> HostArray:
        """The array with which an entry ends."""
        info, stream, size = self._find(name), self._stream, math.prod(shape) * dtype.itemsize
        del self._entries[name]
        start = _start_of(stream, self._size, info)
        header_size = info.file_size - size
        if info.compress_type or info.compress_size != info.file_size or not 0 <= header_size < 2**16:
            raise damaged(f"entry {name!r} does not have the size that is stated for it")
        header = stream.read(header_size)
        if name != DESCRIPTION and (header[:6], header[-1:]) != (np.lib.format.MAGIC_PREFIX, b"\n"):
            raise damaged(f"entry {name!r} is not where it is stated to be")
        # Another program that has packed the archive anew will not have aligned it.
        is_mapped = self.mmap and use != "copy" and size > 0 and (start + header_size) % ALIGNMENT == 0
        memory = self._map[start + header_size :][:size] if is_mapped else _aligned_empty(size)
        check = Check(name, memory, zlib.crc32(header), info.CRC)
        if not is_mapped:
            check.fill(stream)
        elif use == "bulk" and size > PIECE_BYTES:
            self.unverified.append(check)
        else:
            check.verify()
        return np.ndarray(shape, dtype, memory)

    @cached_property
    def _map(self) -> HostArray:
        # The open file is mapped, as its name may by now belong to a newer one.
        return np.memmap(self._stream, np.uint8, "r", shape=self._size)


def _aligned_empty(size: int) -> HostArray:
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


@contextlib.contextmanager
def faults_named(path: str) -> Iterator[None]:
    """A block in which any fault of a file, whoever finds it, becomes a ValueError that names the file."""
    try:
        yield
    except UnreadableError as error:
        raise ValueError(f"{path} {error}") from None
    except (OSError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{path} {damaged(f'{type(error).__name__}: {error}')}") from error
