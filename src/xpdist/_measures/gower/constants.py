"""Small arrays that a measure needs on a device, sent there once because sending waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    device_of,
    in_inference_mode,
    namespace,
    to_library,
    tracks_gradient,
)
from xpdist._base.pickling import picklable
from xpdist._inputs.labels import HostArray


@picklable("Gower.cache")
class Constants:
    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_kept": {}}

    def kept(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = build()
        return self._kept[key]

    def sent(
        self, xp: Namespace, device: Device, key: Hashable, build: Callable[[], Sequence[HostArray]]
    ) -> list[Array]:
        """The arrays from `build`, which `key` identifies, on `device`."""
        key = (key, xp.__name__, str(device), in_inference_mode())
        if (found := self._kept.get(key)) is None:
            found = [to_library(array, xp, device) for array in build()]
            # What is made inside a torch.func transform belongs to it.
            if not tracks_gradient(*found):
                self._kept[key] = found
        return found

    def beside(self, like: Array, numbers: tuple[Any, ...], dtype: str = "float64") -> Array:
        """`numbers` as an array where `like` is."""
        key = (numbers, dtype)
        return self.sent(namespace(like), device_of(like), key, lambda: [np.array(numbers, dtype=dtype)])[0]

    def columns(self, values: Array, places: Sequence[int]) -> Array:
        """Those columns of `values`."""
        if list(places) == list(range(values.shape[-1])):
            return values
        return namespace(values).take(
            values, self.beside(values, tuple(places), "int64"), axis=values.ndim - 1
        )
