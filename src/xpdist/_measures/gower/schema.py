"""All the columns of a fitted measure, and how rows are matched with them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    device_of,
    in_inference_mode,
    is_transformed,
    namespace,
    to_library,
    tracks_gradient,
)
from xpdist._base.pickling import picklable
from xpdist._inputs.columns import NUMBERS, Column
from xpdist._inputs.labels import HostArray, Vocabulary
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table, as_table
from xpdist._inputs.windows import windows
from xpdist._measures.gower.attributes import Attribute
from xpdist._measures.registry import padded

# Each column of a window costs some Python calls, which fewer rows than this would not repay.
_LEAST_WINDOW_ROWS = 1024


@picklable("Gower.cache")
class Constants:
    """A cache. Above all it holds small arrays on a device, as sending one waits for that device."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Any] = {}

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
            # What is made inside a transform of torch.func or JAX belongs to it.
            if not tracks_gradient(*found) and not is_transformed(*found):
                self._kept[key] = found
        return found

    def beside(self, like: Array, numbers: tuple[Any, ...], dtype: str = "float64") -> Array:
        """`numbers` as an array where `like` is."""
        key = (numbers, dtype)
        return self.sent(namespace(like), device_of(like), key, lambda: [np.array(numbers, dtype=dtype)])[0]

    def columns(self, values: Array, places: Sequence[int]) -> Array:
        """Those columns of `values`."""
        if len(places) == values.shape[-1] and all(map(operator.eq, places, range(len(places)))):
            return values
        indices = self.beside(values, tuple(places), "int64")
        return namespace(values).take(values, indices, axis=values.ndim - 1)


@picklable("Gower.schema")
@dataclass(frozen=True, eq=False)
class Schema:
    attributes: tuple[Attribute, ...]
    named: bool
    """Whether the columns have names. Otherwise, and in any array, they go by position."""
    skipped: frozenset[Hashable]
    """The columns that do not count, which a table need not have."""
    min_shared: float = 0.0

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def places(self) -> Sequence[int]:
        """The positions of the columns that count, which are those that are not ignored and have weight."""
        places = [place for place, attribute in enumerate(self.attributes) if attribute.counts]
        return range(len(places)) if len(places) == len(self.attributes) else places

    @cached_property
    def counted(self) -> tuple[Attribute, ...]:
        return tuple(self.attributes[place] for place in self.places)

    @cached_property
    def ranked(self) -> list[int]:
        """The positions, among the columns that count, of those with levels."""
        return [place for place, attribute in enumerate(self.counted) if attribute.levels is not None]

    @cached_property
    def levels(self) -> list[HostArray]:
        return [attribute.levels.labels for attribute in self.counted if attribute.levels is not None]

    @cached_property
    def constants(self) -> Constants:
        return Constants()

    @cached_property
    def encoded_width(self) -> int:
        """Where raw rows could be an array of numbers too, one more column tells the two apart."""
        could_be_numbers = all(a.content in (*NUMBERS, "mixed values", "nothing") for a in self.counted)
        return len(self.attributes) + could_be_numbers

    def is_encoded(self, rows: Rows) -> bool:
        return rows.width == self.encoded_width and is_numeric_array(rows)

    def check_width(self, rows: Rows) -> None:
        by_name = self.named and isinstance(rows, Table)
        if not by_name and rows.width != len(self.attributes) and not self.is_encoded(rows):
            raise ValueError(
                f"{rows.name} has {rows.width} columns, but this measure was fitted on "
                f"{len(self.attributes)}; pass the same columns, or fit it on these"
            )

    def __str__(self) -> str:
        table = [("column", "kind", "weight", "values")]
        for a in self.attributes:
            table.append((str(a.name), a.kind, f"{a.weight:g}" * (a.kind != "ignore"), a.summary()))
        lines = ["  ".join(cells).rstrip() for cells in padded(table)]
        return "\n".join(lines + [f"min_shared={self.min_shared:g}"] * bool(self.min_shared))

    def with_counted(self, counted: Sequence[Attribute]) -> Schema:
        attributes = list(self.attributes)
        for place, attribute in zip(self.places, counted, strict=True):
            attributes[place] = attribute
        made = Schema(tuple(attributes), self.named, self.skipped, self.min_shared)
        # Fitting changes neither which columns count nor which have levels, and small calls fit each time.
        vars(made).update(places=self.places, ranked=self.ranked, counted=tuple(counted))
        return made

    def columns(self, rows: Rows) -> list[Column]:
        """The columns of `rows` that count."""
        if self.named and isinstance(rows, Table):
            names = [attribute.name for attribute in self.attributes]
            table = rows if list(rows.names) == names else rows.expecting(names, "the fitted data")
            return table.columns(self.skipped)
        table = as_table(rows)
        return table.columns({table.names[place] for place, a in enumerate(self.attributes) if not a.counts})

    def checked(self, rows: Rows) -> list[Column]:
        """As `columns`, in the form in which they are read. Raises for a value that has no meaning."""
        each = zip(self.counted, self.columns(rows), strict=True)
        return [attribute.checked(column, rows.name) for attribute, column in each]

    def labels_in(self, rows: Rows) -> list[Vocabulary | None]:
        """The labels that `rows` hold in each column that counts and is compared by label."""
        found: dict[int, list[Column]] = {place: [] for place, a in enumerate(self.counted) if a.by_label}
        # Only an array of numbers gives every window the same types.
        parts = windows(rows, at_least=_LEAST_WINDOW_ROWS) if is_numeric_array(rows) else [rows]
        for part in parts if found else ():
            columns = self.columns(part)
            for place, seen in found.items():
                column = self.counted[place].checked(columns[place], rows.name)
                seen.append(Column(column.name, column.content, column.distinct()))
        labels: list[Vocabulary | None] = [None] * len(self.counted)
        for place, (first, *later) in found.items():
            labels[place] = Vocabulary(first.joined(later).distinct() if later else first.pool)
        return labels


def is_numeric_array(rows: Rows) -> bool:
    dtype = getattr(rows.storage, "dtype", None)
    return dtype is not None and not (isinstance(dtype, np.dtype) and dtype.kind in "OUSTMm")
