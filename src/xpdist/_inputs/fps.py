"""Reading and writing FPS files: a header of `#` lines, then hex digits, a tab and an id on each line."""

from __future__ import annotations

import binascii
import os
import re
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from xpdist._base.arrays import to_numpy
from xpdist._base.options import flag
from xpdist._base.spans import spans
from xpdist._inputs.bits import Bits, common_type
from xpdist._inputs.rows import BitRows

# Characters to parse at a time: few enough to stay in the cache through each step.
CHUNK = 2**18
# These would end an id, be stripped from it, or have no spelling in UTF-8.
_UNWRITABLE = re.compile(r"[\t\n\r\ud800-\udfff]|\A\s|\s\Z")


def read_fps(path: str | os.PathLike[str], *, ignore_type: bool = False) -> tuple[Bits, list[str]]:
    """The fingerprints in an FPS file, which may be compressed with gzip, and their ids.

    Their length is the header's ``num_bits``, or else four bits for each hex digit. Its ``type`` becomes
    their `fps_type`, unless `ignore_type` is true, so joined files whose types differ are refused. Other
    header lines, blank lines and any fields after the id are passed over. A malformed line is reported by
    its number.
    """
    path, ignore_type = _file_name(path), flag("ignore_type", ignore_type)
    records = _Records(path)
    for lines in _chunks(path):
        records.add(lines)
    if records.n_bits is None:
        raise ValueError(f"{path} has no fingerprints and no #num_bits line; is it an FPS file?")
    packed = np.frombuffer(records.packed, np.uint8).reshape(len(records.ids), (records.n_bits + 7) // 8)
    fps_type = None if ignore_type else common_type(records.types)
    return Bits(packed, records.n_bits, bitorder="little", fps_type=fps_type), records.ids


def write_fps(path: str | os.PathLike[str], bits: Bits, ids: Iterable[object]) -> None:
    """Writes fingerprints with one id each as an FPS file, compressed if `path` ends in ``.gz``.

    Ids are written as text. One that `read_fps` would not give back is refused before the file is touched.
    """
    import gzip

    path = _file_name(path)
    if not isinstance(bits, Bits):
        raise TypeError(f"bits must be Bits, not {type(bits).__name__}; use xd.pack_bits or Bits.from_rdkit")
    if bits.ndim != 2 or not bits.n_bits:
        raise ValueError(f"bits must have shape (rows, bits), with at least one bit, not {bits.shape}")
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"ids must be a list with one id for each row, not {ids!r:.60}")
    names = list(map(str, ids.tolist() if hasattr(ids, "tolist") else ids))
    if len(names) != len(bits):
        raise ValueError(f"ids has {len(names)} entries but bits has {len(bits)} rows; give one for each")
    if odd := next(filter(_UNWRITABLE.search, names), None):
        raise ValueError(
            f"ids[{names.index(odd)}] is {odd!r:.60}, but an FPS file cannot keep a tab, a line break, a "
            "lone surrogate or a space at either end; remove it"
        )
    rows, size = BitRows(bits, "bits"), bits.packed.shape[-1]
    header = (f"#FPS1\n#num_bits={bits.n_bits}\n" + f"#type={bits.fps_type}\n" * bool(bits.fps_type)).encode()
    with gzip.open(path, "wb", compresslevel=6) if path.endswith(".gz") else open(path, "wb") as file:
        file.write(header)
        for span in spans(len(names), CHUNK // size + 1):
            digits = to_numpy(rows.window(span).packed("little")).tobytes().hex(" ", size).split()
            file.write("".join(map("{}\t{}\n".format, digits, names[span])).encode())


def _file_name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the name of an FPS file, not {type(path).__name__}")
    return os.fsdecode(path)


def _chunks(path: str) -> Iterator[list[str]]:
    import gzip
    import io
    import zlib

    with open(path, "rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                while chunk := text.read(CHUNK):
                    yield (chunk + text.readline()).removesuffix("\n").split("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged or incomplete gzip file: {error}") from None


class _Records:
    def __init__(self, path: str) -> None:
        self.path, self.lines_read = path, 0
        self.n_bits: int | None = None
        self.packed = bytearray()
        self.ids: list[str] = []
        self.types: dict[str, str] = {}
        """The text of each `#type=` line, by its place."""

    def add(self, lines: list[str]) -> None:
        if self.n_bits is None or not self._add_all(lines, self.n_bits):
            for number, line in enumerate(lines, self.lines_read + 1):
                try:
                    self._add_one(line, number)
                except ValueError as error:
                    raise ValueError(f"{self.path}, line {number}: {error}") from None
        self.lines_read += len(lines)

    def _add_all(self, lines: list[str], n_bits: int) -> bool:
        """Adds the lines at once if all are flawless records."""
        size = (n_bits + 7) // 8
        digits = 2 * size
        try:
            packed = binascii.unhexlify("".join([line[:digits] for line in lines]))
            fields = [line[digits:].split("\t", 2) for line in lines]
            ids = [parts[1].strip() for parts in fields if not parts[0]]
        except (ValueError, IndexError):
            return False
        if len(ids) != len(lines) or _overflows(packed[size - 1 :: size], n_bits):
            return False
        self.packed += packed
        self.ids += ids
        return True

    def _add_one(self, line: str, number: int) -> None:
        if (text := line.strip()).startswith("#"):
            key, _, value = text[1:].partition("=")
            if key.strip() == "num_bits":
                self._set_length(value.strip())
            elif key.strip() == "type":
                self.types[f"{self.path}, line {number}"] = value.strip()
        elif text:
            self._add_record(*(field.strip() for field in line.split("\t")[:2]))

    def _set_length(self, value: str) -> None:
        if not value.isdecimal() or not int(value):
            raise ValueError(f"num_bits must be a positive whole number, not {value!r}")
        if int(value) > sys.maxsize:
            raise ValueError(f"num_bits={value} is more than an array can hold")
        if self.n_bits not in (None, int(value)):
            raise ValueError(f"num_bits={value} follows fingerprints of {self.n_bits} bits; split the file")
        self.n_bits = int(value)

    def _add_record(self, digits: str, name: str | None = None) -> None:
        shown = digits if len(digits) <= 40 else f"{digits[:20]}...{digits[-17:]}"
        if name is None:
            raise ValueError(f"expected hex digits, a tab and an id, but no tab and id follow {shown!r}")
        if not digits:
            raise ValueError(f"the fingerprint of {name!r:.60} is empty; make it again, or delete the line")
        try:
            packed = binascii.unhexlify(digits)
        except ValueError:
            raise ValueError(f"the fingerprint {shown!r} is not an even number of hex digits") from None
        self.n_bits = self.n_bits or 8 * len(packed)
        if len(packed) != (size := (self.n_bits + 7) // 8):
            raise ValueError(
                f"the fingerprint has {len(digits)} hex digits, but {self.n_bits} bits take {2 * size}"
            )
        if _overflows(packed[-1:], self.n_bits):
            raise ValueError(f"the fingerprint has bits set beyond num_bits={self.n_bits}")
        self.packed += packed
        self.ids.append(name)


def _overflows(last_bytes: bytes, n_bits: int) -> bool:
    return bool(n_bits % 8 and max(last_bytes) >> n_bits % 8)
