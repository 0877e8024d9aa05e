"""C structures that Python fills in as a `Record`, and that kernels access through a `RecordView`."""

from __future__ import annotations

import ctypes
from typing import Any

from xpdist._llvm.values import I8, I64, LaneType, Pointer, Value


class Record(ctypes.Structure):
    """A structure with a 64-bit integer or address for each annotation of a subclass. All start as 0."""


def record(fields: type[Any]) -> Any:
    """Gives a subclass of `Record` the fields that it annotates."""
    fields._fields_ = [(name, ctypes.c_int64) for name in fields.__annotations__]
    return fields


class RecordView:
    """A `Record` as a kernel sees it. Each access is a load or a store."""

    def __init__(self, layout: type[Record], base: Pointer) -> None:
        self._layout, self.base = layout, base.cast(I64)

    def place(self, name: str) -> Pointer:
        return self.base + getattr(self._layout, name).offset // I64.size

    def __getitem__(self, name: str) -> Value:
        return self.place(name)[0]

    def __setitem__(self, name: str, value: Value) -> None:
        self.place(name)[0] = value

    def end(self) -> Pointer:
        """Returns the address just past the record."""
        return self.base.cast(I8) + ctypes.sizeof(self._layout)

    def pointer(self, name: str, kind: LaneType = I8) -> Pointer:
        return self.base.builder.at(self[name], kind)
