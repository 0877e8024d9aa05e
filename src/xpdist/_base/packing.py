"""Packing booleans into bytes and back, in any array library."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from xpdist._base.arrays import (
    Array,
    contiguous,
    device_of,
    from_host,
    in_transform,
    is_host,
    namespace,
    to_library,
    to_numpy,
)

BitOrder: TypeAlias = Literal["big", "little"]


def _places(like: Array, bitorder: BitOrder) -> Array:
    """For each of a byte's eight bits in turn, how far it is shifted."""
    xp = namespace(like)
    places = xp.arange(8, dtype=xp.uint8, device=device_of(like))
    return 7 - places if bitorder == "big" else places


def pack(present: Array, bitorder: BitOrder) -> Array:
    """Booleans (..., bits) as uint8 (..., bytes), padded with zeros."""
    if isinstance(present, np.ndarray):
        return contiguous(np.packbits(present, -1, bitorder))
    xp, device = namespace(present), device_of(present)
    if is_host(xp, device) and not in_transform():
        return from_host(pack(to_numpy(present), bitorder), xp)
    *lead, n_bits = present.shape
    bits = xp.astype(present, xp.uint8)
    if n_bits % 8:
        bits = xp.concat([bits, xp.zeros((*lead, -n_bits % 8), dtype=xp.uint8, device=device)], axis=-1)
    shifted = xp.reshape(bits, (*lead, bits.shape[-1] // 8, 8)) << _places(bits, bitorder)
    return contiguous(xp.sum(shifted, axis=-1, dtype=xp.uint8))


def unpack(packed: Array, n_bits: int, bitorder: BitOrder) -> Array:
    """uint8 (..., bytes) as booleans (..., n_bits)."""
    xp, device = namespace(packed), device_of(packed)
    if is_host(xp, device):
        bits = np.unpackbits(to_numpy(packed), axis=-1, count=n_bits, bitorder=bitorder)
        return to_library(bits.view(np.bool_), xp, device)
    spread = ((packed[..., None] >> _places(packed, bitorder)) & 1) != 0
    return xp.reshape(spread, (*packed.shape[:-1], packed.shape[-1] * 8))[..., :n_bits]


def reverse_bit_order(packed: Array) -> Array:
    for shift, low in ((4, 0x0F), (2, 0x33), (1, 0x55)):
        packed = ((packed & low) << shift) | ((packed >> shift) & low)
    return packed
