"""One interface over every kind of rows, so that measures and calls need not tell them apart."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    Precision,
    compact_name,
    contiguous,
    copied,
    device_of,
    dtype_name,
    is_contiguous,
    is_memory_mapped,
    is_trained,
    namespace,
)
from xpdist._base.packing import BitOrder, reverse_bit_order
from xpdist._base.spans import broadcast_window
from xpdist._inputs.bits import Bits, common_type
from xpdist._inputs.packing import packed

_NARROW = frozenset(("bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32"))
_WIDE = frozenset(("int32", "uint32", "int64", "uint64", "longlong", "ulonglong", "float64", "longdouble"))


class Rows:
    """An operand of shape (..., rows, features), still in the form that the user gave it."""

    name: str
    """The argument it was passed as."""
    shape: tuple[int, ...]
    xp: Namespace
    device: Device
    precision: Precision
    """The dtype that it is worked in by default."""
    storage: Any
    """The array, or other object, that holds the values."""
    binary: bool = False
    """Whether its type allows only 0 and 1."""
    sparse: bool = False
    """Whether `numbers` and its kin give a `SparseView` in place of an array."""
    bitorder: BitOrder = "little"
    """The order in which it is cheapest to pack."""

    @property
    def count(self) -> int:
        return self.shape[-2]

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        """About the most that converting one row of every batch takes."""
        return math.prod(self.shape[:-2]) * max(self.width, 1) * 8

    @property
    def memory_mapped(self) -> bool:
        return is_memory_mapped(self.storage)

    @property
    def source(self) -> Any:
        """The rows as a user would pass them."""
        return self.storage

    @abstractmethod
    def window(self, rows: slice) -> Self:
        """Some consecutive rows, without a copy."""

    def take(self, numbers: Array) -> Self:
        """A copy of some rows. `numbers` is 1-D, in range, and in the library and on the device of these."""
        return self._holding(self.xp.take(self.storage, numbers, axis=-2))

    def in_batches(self, index: Sequence[slice]) -> Self:
        """A part of the leading axes, without a copy. Axes of length 1 broadcast, and stay whole."""
        if len(self.shape) < 3:
            return self
        return self._holding(broadcast_window(self.storage, *index[2 - len(self.shape) :]))

    def _holding(self, storage: Array) -> Self:
        """Like rows in another array. Only the kinds that can have leading axes need it."""
        raise NotImplementedError

    @abstractmethod
    def joined(self, later: Sequence[Self] = ()) -> Self:
        """A copy, with the rows of `later` appended."""

    @abstractmethod
    def numbers(self, dtype: Precision) -> Array:
        """The values as a contiguous array."""

    @abstractmethod
    def present(self) -> Array:
        """Booleans, true where a value is not zero."""

    def can_join(self, later: Rows) -> bool:
        """Whether `joined` would keep every value of both as it is."""
        return type(later) is type(self) and getattr(later.storage, "dtype", 0) == getattr(
            self.storage, "dtype", 0
        )

    def require_numbers(self) -> None:
        """Raises unless `numbers` would work."""

    def aligned_with(self, reference: Rows) -> Self:
        """These rows with their features in the order of `reference`. Raises if the features differ."""
        if self.width != reference.width:
            raise ValueError(
                f"{self.name} has {self.width} features (shape {self.shape}) but {reference.name} has "
                f"{reference.width} (shape {reference.shape}); rows are objects, and the last axis must match"
            )
        return self

    def is_numbers(self, dtype: Precision) -> bool:
        """Whether `numbers` would copy nothing."""
        return False

    @property
    def is_compact(self) -> bool:
        """Whether they are a contiguous array of a narrow dtype that a search can read as it is."""
        return False

    def presence(self, dtype: Precision) -> Array:
        """`present` as 0 and 1."""
        return contiguous(self.xp.astype(self.present(), getattr(self.xp, dtype)))

    def packed(self, bitorder: BitOrder) -> Array:
        """`present` as contiguous bytes."""
        return packed(self.present(), bitorder)

    def is_packed(self, bitorder: BitOrder) -> bool:
        """Whether `packed` would copy nothing."""
        return False


class ArrayRows(Rows):
    def __init__(self, array: Array, name: str) -> None:
        self.array = self.storage = array
        self.name, self.shape = name, tuple(array.shape)
        self.xp, self.device = namespace(array), device_of(array)
        self.dtype = dtype_name(array.dtype)
        self.precision = "float32" if self.dtype in _NARROW else "float64"
        self.binary = self.dtype == "bool"

    def window(self, rows: slice) -> Self:
        return self._holding(self.array[..., rows, :])

    def _holding(self, storage: Array) -> Self:
        return type(self)(storage, self.name)

    def joined(self, later: Sequence[Self] = ()) -> Self:
        if not later:
            return type(self)(copied(self.array), self.name)
        return type(self)(self.xp.concat([self.array, *(rows.array for rows in later)], axis=-2), self.name)

    def require_numbers(self) -> None:
        if self.dtype not in _NARROW and self.dtype not in _WIDE:
            raise TypeError(
                f"{self.name} has dtype {self.array.dtype}, but this measure needs real numbers or booleans. "
                "Convert it, or use metric='gower' for mixed columns or 'hamming' for labels."
            )

    def numbers(self, dtype: Precision) -> Array:
        if self.dtype == dtype:
            return contiguous(self.array)
        return contiguous(self.xp.astype(self.array, getattr(self.xp, dtype)))

    def is_numbers(self, dtype: Precision) -> bool:
        return self.dtype == dtype and is_contiguous(self.array)

    @property
    def is_compact(self) -> bool:
        # The gradient of a row that is found many times must be added up in the working dtype.
        return (
            bool(compact_name(self.array.dtype)) and is_contiguous(self.array) and not is_trained(self.array)
        )

    def present(self) -> Array:
        return self.array if self.binary else self.array != 0

    def packed(self, bitorder: BitOrder) -> Array:
        return packed(self.array, bitorder)


class BitRows(Rows):
    binary = True
    precision = "float32"

    def __init__(self, bits: Bits, name: str) -> None:
        self.bits, self.storage, self.bitorder = bits, bits.packed, bits.bitorder
        self.name, self.shape = name, bits.shape
        self.xp, self.device = namespace(bits.packed), bits.device

    @property
    def source(self) -> Bits:
        return self.bits

    def aligned_with(self, reference: Rows) -> Self:
        if isinstance(reference, BitRows):
            common_type({self.name: self.bits.fps_type, reference.name: reference.bits.fps_type})
        return super().aligned_with(reference)

    def window(self, rows: slice) -> Self:
        return self._holding(self.storage[..., rows, :])

    def _holding(self, storage: Array) -> Self:
        return type(self)(self.bits.like(storage), self.name)

    def joined(self, later: Sequence[Self] = ()) -> Self:
        parts = [rows.packed(self.bitorder) for rows in (self, *later)]
        return type(self)(self.bits.like(self.xp.concat(parts, axis=-2)), self.name)

    def numbers(self, dtype: Precision) -> Array:
        return self.presence(dtype)

    def present(self) -> Array:
        return self.bits.unpack()

    def packed(self, bitorder: BitOrder) -> Array:
        return contiguous(self.storage if bitorder == self.bitorder else reverse_bit_order(self.storage))

    def is_packed(self, bitorder: BitOrder) -> bool:
        return bitorder == self.bitorder and is_contiguous(self.storage)
