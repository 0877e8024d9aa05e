"""Fingerprints stored eight to a byte."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from xpdist._base.arrays import Array, Device, device_of, dtype_name, is_array, library, namespace, to_library
from xpdist._base.hosting import hosted
from xpdist._base.options import whole_number
from xpdist._base.packing import BitOrder, reverse_bit_order, unpack
from xpdist._base.pickling import picklable
from xpdist._inputs.packing import packed
from xpdist._inputs.plain import is_real, plain_array


@picklable("Bits")
class Bits:
    """Packed binary rows, which go wherever an array goes.

    Parameters
    ----------
    packed
        uint8 array ``(..., rows, bytes)`` of any library. It is not copied.
    n_bits
        The length of a row. The spare bits of its last byte must be 0.
    bitorder
        ``"big"`` if bit 0 is the high bit of byte 0, as from ``np.packbits``; ``"little"`` if it is the
        low bit, as in RDKit and FPS files.
    fps_type
        How the fingerprints were made, as on the ``#type=`` line of an FPS file. Rows of different types are
        refused in one call. Those with none go with any.
    """

    fps_type: str | None = None

    def __init__(
        self, packed: Array, n_bits: int, *, bitorder: BitOrder, fps_type: str | None = None
    ) -> None:
        if not isinstance(fps_type, str | None):
            raise TypeError(f"fps_type must be the text of a #type= line, or None, not {fps_type!r:.60}")
        if bitorder not in ("big", "little"):
            raise ValueError(
                f"bitorder must be 'big' (np.packbits) or 'little' (RDKit, FPS), not {bitorder!r}"
            )
        if (dtype := is_array(packed) and dtype_name(packed.dtype)) == "int8":
            raise TypeError(
                "packed is int8, which has two readings, so convert it to uint8. For bytes minus 128, as "
                "from sentence-transformers' precision='binary', pass packed.view(uint8) ^ 128 with "
                "bitorder='big'. For bytes that are merely signed, pass packed.view(uint8)."
            )
        if dtype != "uint8" or packed.ndim == 0:
            found = f"{packed.ndim}-d {dtype}" if dtype else type(packed).__name__
            raise TypeError(
                f"packed must be a uint8 array of rows, not {found}. View wider words as uint8, "
                "or use xd.pack_bits(x) for one value a bit."
            )
        xp, n_bits = namespace(packed), whole_number("n_bits", n_bits, 0, "the length of a row")
        packed = plain_array(packed, "packed")
        if packed.shape[-1] != (n_bits + 7) // 8:
            raise ValueError(
                f"n_bits={n_bits} does not fit packed rows of {packed.shape[-1]} bytes, which hold "
                f"{max(8 * packed.shape[-1] - 7, 0)} to {8 * packed.shape[-1]} bits"
            )
        if spare := -n_bits % 8:
            padding = (1 << spare) - 1 if bitorder == "big" else 0xFF << (8 - spare) & 0xFF
            if xp.any((packed[..., -1] & padding) != 0):
                raise ValueError(
                    f"packed has bits set beyond n_bits={n_bits} with bitorder={bitorder!r}; "
                    "check both, or clear the padding"
                )
        self.packed, self.n_bits = packed, n_bits
        self.fps_type = " ".join((fps_type or "").split()) or None
        self.bitorder: BitOrder = bitorder

    @classmethod
    def from_rdkit(cls, fingerprints: Any) -> Bits:
        """RDKit's `ExplicitBitVect` fingerprints, all of one length, as rows. A single one is one row."""
        from rdkit import DataStructs

        listed = [fingerprints] if hasattr(fingerprints, "ToBinary") else list(fingerprints)
        if not listed:
            raise ValueError("fingerprints is empty, so their length is unknown; pass at least one")
        for place, vector in enumerate(listed):
            if not isinstance(vector, DataStructs.ExplicitBitVect):
                raise TypeError(
                    f"fingerprints[{place}] is {type(vector).__name__}, not ExplicitBitVect. Use a "
                    "generator's GetFingerprint(mol), or pass a list of count or unfolded fingerprints as "
                    "it is, with metric='ruzicka'."
                )
            if len(vector) != len(listed[0]):
                raise ValueError(
                    f"fingerprints[{place}] has {len(vector)} bits, but the first has {len(listed[0])}; "
                    "make all with one generator"
                )
        packed = np.frombuffer(bytearray().join(map(DataStructs.BitVectToBinaryText, listed)), np.uint8)
        return cls(packed.reshape(len(listed), -1), len(listed[0]), bitorder="little")

    @staticmethod
    def concatenate(parts: Iterable[Bits]) -> Bits:
        """The rows of all `parts`, in the bit order of the first. A single fingerprint counts as one row."""
        if not (listed := list(parts)):
            raise ValueError("parts is empty, so the length of a row is unknown; pass at least one Bits")
        first, arrays, types = listed[0], [], {}
        for place, part in enumerate(listed):
            if not isinstance(part, Bits):
                raise TypeError(f"parts[{place}] is {type(part).__name__}, not Bits; use xd.pack_bits on it")
            if part._layout() != first._layout():
                raise ValueError(
                    f"parts[{place}] has {part._layout()}, but the first has {first._layout()}; "
                    "make all in one way, and keep them in one place"
                )
            rows = part.packed if part.ndim > 1 else part.packed[None, :]
            arrays.append(rows if part.bitorder == first.bitorder else reverse_bit_order(rows))
            types[f"parts[{place}]"] = part.fps_type
        joined = namespace(first.packed).concat(arrays, axis=-2)
        return _unchecked(joined, first.n_bits, first.bitorder, common_type(types))

    def _layout(self) -> str:
        batches = f" in batches of shape {self.shape[:-2]}" * (self.ndim > 2)
        return f"{self.n_bits} bits a row{batches}, in {library(namespace(self.packed))} on {self.device}"

    def like(self, packed: Array) -> Bits:
        """Other rows of the same layout, such as a selection of these. They are not checked again."""
        return _unchecked(packed, self.n_bits, self.bitorder, self.fps_type)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], self.n_bits)

    @property
    def ndim(self) -> int:
        return self.packed.ndim

    @property
    def device(self) -> Device:
        return device_of(self.packed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Bits:
        key = rows if isinstance(rows, tuple) else (rows,)
        key = key[:-1] if key and key[-1] is Ellipsis else key
        if any(part is Ellipsis for part in key) or sum(part is not None for part in key) >= self.ndim:
            raise IndexError("Bits can be indexed by row only; use .unpack() to reach single bits")
        return self.like(self.packed[(*key, ...)])

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        # NumPy would otherwise take these for a sequence of empty rows.
        raise TypeError("Bits is no array; use .unpack() for its booleans, or .packed for its bytes")

    def unpack(self) -> Array:
        """The rows as booleans."""
        return unpack(self.packed, self.n_bits, self.bitorder)

    def to_device(self, device: Device) -> Bits:
        """The same rows on another device. NumPy rows go to a GPU as a torch tensor or a CuPy array."""
        xp = namespace(self.packed)
        if library(xp) in ("numpy", "cupy") and isinstance(device, str):
            from xpdist._base.devices import find_device

            xp, device = find_device(device, prefer=xp)
        return self.like(to_library(self.packed, xp, device))

    def __repr__(self) -> str:
        return f"Bits(shape={self.shape}, bitorder={self.bitorder!r}, device={self.device!r})"


def _unchecked(packed: Array, n_bits: int, bitorder: BitOrder, fps_type: str | None = None) -> Bits:
    bits = object.__new__(Bits)
    bits.packed, bits.n_bits, bits.bitorder, bits.fps_type = packed, n_bits, bitorder, fps_type
    return bits


def common_type(types: Mapping[str, str | None]) -> str | None:
    """The one `fps_type` that some named sources state, if any does. Raises if they disagree."""
    (source, first), *others = [each for each in types.items() if each[1]] or [("", "")]
    for name, other in others:
        # A type is a name and parameters, whose order means nothing.
        if set(str(other).split()) != set(str(first).split()):
            raise ValueError(
                f"{source} has #type={first!r} but {name} has #type={other!r}, so their bits mean different "
                "things; make all in one way, or insist with read_fps(ignore_type=True)"
            )
    return first or None


@hosted()
def pack_bits(x: Any) -> Bits:
    """Packs rows into `Bits`, in their own library and device. Any value other than zero is a set bit."""
    if isinstance(x, Bits):
        return x
    x = plain_array(x, "x")
    if x.ndim == 0 or not is_real(x.dtype):
        raise TypeError(f"x must be rows of booleans or numbers, not {x.ndim}-d {dtype_name(x.dtype)}")
    return _unchecked(packed(x, "big"), x.shape[-1], "big")
