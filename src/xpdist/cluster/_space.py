"""What every algorithm starts from: rows of any kind, with their fitted measure and the call's options.

The algorithms keep their own records in NumPy. Only the rows stay in their library and on their device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from xpdist._api.matrices import cdist, paired
from xpdist._base.arrays import Array, detached, plain_arithmetic, to_library, to_numpy
from xpdist._base.hosting import mapped
from xpdist._base.options import current_options, split_options
from xpdist._inputs.labels import HostArray
from xpdist._inputs.reading import read
from xpdist._inputs.rows import BitRows, Rows
from xpdist._measures.base import Measure
from xpdist._measures.gower import Gower
from xpdist._measures.weights import Weighted
from xpdist._run.arguments import Metric, learnt, read_metric
from xpdist.cluster._copies import columns_of, first_equal

# A measure that may be asymmetric is tried both ways round on the pairs of this many rows.
_SYMMETRY_SAMPLE = 256


class Copies(NamedTuple):
    """How all rows map to the distinct ones, which are numbered in order of their first copy."""

    first: HostArray
    """The first copy of each distinct row."""
    inverse: HostArray
    """Which distinct row each row is."""
    counts: HostArray
    """How many copies each distinct row has, itself included."""

    @classmethod
    def of(cls, first: HostArray) -> Copies:
        """From the first row that each row equals."""
        is_first = first == np.arange(len(first))
        inverse = (np.cumsum(is_first) - 1)[first]
        return cls(np.flatnonzero(is_first), inverse, np.bincount(inverse))


@dataclass(frozen=True)
class Space:
    """Rows of shape (n, d), and the way to compare them."""

    rows: Rows
    measure: Measure
    options: dict[str, Any]

    @classmethod
    def read(cls, x: Any, metric: Metric, params: dict[str, Any], *, similarity: bool = False) -> Self:
        """The arguments of a public call. An asymmetric measure raises, as does a row that gives NaN."""
        rows = read_matrix(x, "x")
        options, params = split_options(params)
        measure = learnt(read_metric(metric, params, [rows], similarity), [rows], current_options(options))
        space = cls(rows, measure, options)
        if len(unfit := np.flatnonzero(np.isnan(space.own_distances()))):
            raise ValueError(
                f"row {unfit[0]} of x is at a distance of NaN from itself under {measure.info.name!r} "
                f"({len(unfit)} in all); drop such rows, fill their gaps with xd.impute, or use "
                "metric='gower' or 'nan_euclidean', which skip missing values"
            )
        space._require_symmetry()
        return space

    def _require_symmetry(self) -> None:
        if self.measure.info.symmetric:
            return
        numbers = np.random.default_rng(0).permutation(len(self))[:_SYMMETRY_SAMPLE]
        sample = self.take(numbers)
        values = sample.run(cdist, sample)
        # The two orders of a symmetric formula may round differently.
        slack = 1e-6 * np.abs(values[np.isfinite(values)]).max(initial=0)
        if len(unequal := np.argwhere(~np.isclose(values, values.T, 1e-4, slack, equal_nan=True))):
            i, j = unequal[0]
            raise ValueError(
                f"metric {self.measure.info.name!r} is not symmetric: row {numbers[i]} of x is "
                f"{values[i, j]:g} from row {numbers[j]}, but {values[j, i]:g} the other way round. Clusters "
                "need a symmetric measure, such as Tversky's with alpha equal to beta."
            )

    def __len__(self) -> int:
        return self.rows.count

    def take(self, numbers: HostArray) -> Self:
        """A copy of some rows."""
        with plain_arithmetic(self.rows.xp, self.rows.device):
            return replace(self, rows=self.rows.take(self.placed(numbers)))

    def window(self, span: slice) -> Self:
        """Some consecutive rows, without a copy."""
        return replace(self, rows=self.rows.window(span))

    def placed(self, array: HostArray) -> Array:
        """An array in the library and on the device of the rows."""
        return to_library(array, self.rows.xp, self.rows.device)

    def run(self, call: Callable[..., Any], other: Space | None = None, **arguments: Any) -> Any:
        """A public call on these rows and any `other`, with its result in NumPy and by default no bar."""
        operands = [self.rows.source] if other is None else [self.rows.source, other.rows.source]
        result = call(*operands, metric=self.measure, **self.options | {"progress": False} | arguments)
        return mapped(to_numpy, result)

    def own_distances(self) -> HostArray:
        """Each row's distance from itself, which need not be 0, as under ``"dot"``."""
        return self.run(paired, self)

    def copies(self, mergeable: HostArray | bool = True) -> Copies:
        """Which rows are equal in all the columns that the measure reads, if they are `mergeable`."""
        rows, measure = self.rows, self.measure
        columns = measure.schema.columns(rows) if isinstance(measure, Gower) else columns_of(rows)
        is_by_feature = not (rows.sparse or isinstance(rows, BitRows))
        if is_by_feature and isinstance(measure, Weighted) and measure.w is not None:
            weights = to_numpy(measure.arranged([rows]).w)
            columns = [column for column, weight in zip(columns, weights, strict=True) if weight]
        return Copies.of(np.where(mergeable, first_equal(columns, len(self)), np.arange(len(self))))

    @property
    def shows_progress(self) -> bool:
        return current_options(self.options).progress

    def progress(self, total: int | None, unit: str) -> Any:
        """A bar for a `with` block, which shows only under the option `progress`. It has `update(count)`."""
        return tqdm(total=total, unit=f" {unit}", unit_scale=True, disable=not self.shows_progress)


def read_matrix(data: Any, name: str) -> Rows:
    """Rows without leading axes or gradients."""
    rows = read(data, name)
    if len(rows.shape) != 2:
        raise ValueError(f"{name} must have shape (rows, features), not {rows.shape}")
    return read(detached(rows.source), name) if getattr(rows.source, "requires_grad", False) else rows
