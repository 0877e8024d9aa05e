"""The public class."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from xpdist._base.arrays import Array, detached, plain_arithmetic, to_library, to_numpy
from xpdist._base.hosting import hosted
from xpdist._base.options import flag
from xpdist._inputs.columns import blank_column
from xpdist._inputs.new_frames import Style
from xpdist._inputs.reading import check_together, paired_shape, read, with_row_axis
from xpdist._inputs.rows import ArrayRows, Rows
from xpdist._inputs.tables import Table, stored_values
from xpdist._measures.base import Binding, Measure, Setting
from xpdist._measures.gower import formula
from xpdist._measures.gower.attributes import Kind
from xpdist._measures.gower.binding import bind, portable_floats
from xpdist._measures.gower.comparing import comparison
from xpdist._measures.gower.declarations import Declarations, declare, places_of
from xpdist._measures.gower.fitting import extremes, fit, outline
from xpdist._measures.gower.schema import Schema, is_numeric_array
from xpdist._measures.registry import register


@register("gower", formula="Σ w δ term / Σ w δ", range=(0, 1), has_similarity=True)
class Gower(Measure):
    """The weighted mean of one term a column, over the columns in which two rows can be compared.

    Columns are names in a data frame, and positions in an array. Those not declared are numeric in an
    array. In a frame, numbers and times are numeric, ordered categories ordinal, and the rest nominal.

    Parameters
    ----------
    nominal
        Columns whose term is 0 for equal labels and otherwise 1.
    ordinal
        The levels of each ordinal column, in order. The term is the difference in rank over the greatest.
    asymmetric
        Columns of true or 1 for present, which do not count for two rows that both lack the trait.
    numeric, log
        Columns whose term is the difference of the values, or of their logarithms, over its range.
    ignore
        Columns to leave out.
    weights
        The weight of any column for which it is not 1.
    ranges
        ``(low, high)`` for any numeric or log column whose range is not to come from the data.
    min_shared
        Two rows have no distance, but NaN, if the columns in which both have a value hold less than this
        share of all the weight.

    Examples
    --------
    >>> rows = [[0, "x"], [1, "y"], [4, None]]
    >>> xd.pdist(rows, xd.Gower(nominal=[1]))
    array([0.625, 1.   , 0.75 ])
    """

    sealed = True

    def __init__(
        self,
        nominal: Iterable[Hashable] = (),
        ordinal: Mapping[Any, Iterable[Any]] | None = None,
        asymmetric: Iterable[Hashable] = (),
        numeric: Iterable[Hashable] = (),
        log: Iterable[Hashable] = (),
        ignore: Iterable[Hashable] = (),
        weights: Mapping[Any, float] | None = None,
        ranges: Mapping[Any, tuple[Any, Any]] | None = None,
        min_shared: float = 0.0,
    ) -> None:
        kinds = {"nominal": nominal, "asymmetric": asymmetric, "numeric": numeric, "log": log}
        self._declared = declare({**kinds, "ignore": ignore}, ordinal, weights, ranges, min_shared)
        self._schema: Schema | None = None

    @property
    def fitted(self) -> bool:
        return self._schema is not None

    @hosted("data")
    def fit(self, data: Any) -> Self:
        """A copy with the kinds, ranges and labels of the columns of `data`. It prints as a table of them."""
        rows = read(data, "data")
        if is_numeric_array(rows):
            rows.require_numbers()
        return self._fitted_on([rows], keep_labels=True)

    def learn(self, operands: Sequence[Rows]) -> Self:
        # A frame's labels are at hand, so the measure of an `Index` of one can `encode`.
        return self._fitted_on(operands, keep_labels=len(operands) == 1 and not is_numeric_array(operands[0]))

    def needs_data(self, operands: Sequence[Rows]) -> bool:
        attributes = () if self.fitted else outline(self._declared, operands).counted
        return any(attribute.measured and attribute.bounds is None for attribute in attributes)

    def digest(self, rows: Rows) -> Rows:
        return extremes(rows) if is_numeric_array(rows) else rows

    def _fitted_on(self, operands: Sequence[Rows], keep_labels: bool) -> Self:
        twin = copy.copy(self)
        with np.errstate(all="ignore"):
            twin._schema = fit(outline(self._declared, operands), operands, keep_labels)
        return twin

    def grown(self, corpus: Sequence[Rows], added: Rows) -> Self:
        """This measure, having learnt the kinds and ranges that `corpus` lacked, if `added` supplies any."""
        schema = self.schema
        if not (unsettled := {a.name for a in schema.counted if a.unsettled or not corpus}):
            return self
        declared = self.declared
        each = zip(schema.counted, schema.columns(added), strict=True)
        asked = (pair for pair in each if pair[0].name in unsettled and pair[0].name not in declared.ranges)
        checked = ((a.bounds, a.checked(column, added.name)) for a, column in asked)
        if corpus and all(new.is_blank() or (bounds and new.bounds() == bounds) for bounds, new in checked):
            return self
        settled: dict[Hashable, Kind] = dict.fromkeys(set(self.columns) - unsettled, "ignore")
        declared = replace(declared, kinds=declared.kinds | settled)
        operands = [self._as_fitted(rows) if isinstance(rows, Table) else rows for rows in (*corpus, added)]
        with np.errstate(all="ignore"):
            found = fit(outline(declared, operands), operands, not is_numeric_array(operands[0]))
        twin, learnt = copy.copy(self), {attribute.name: attribute for attribute in found.counted}
        twin._schema = schema.with_counted([learnt.get(a.name, a) for a in schema.counted])
        return twin

    def _as_fitted(self, rows: Table) -> Table:
        """The fitted columns under their fitted names, with blanks in those that do not count."""
        counted = iter(self.schema.columns(rows))
        columns = [
            replace(next(counted), name=a.name) if a.counts else blank_column(a.name, rows.count)
            for a in self.schema.attributes
        ]
        return Table.of(rows.name, rows.count, columns)

    def without_ignored(self, rows: Rows) -> Rows:
        """`rows` with blanks in the columns that do not count."""
        schema = self.schema
        if len(schema.places) == len(schema.attributes):
            return rows
        if isinstance(rows, Table):
            # Queries are matched with a table by its own names, even if the measure goes by position.
            names = self.columns if schema.named else rows.names
            columns = zip(names, self._as_fitted(rows).columns(), strict=True)
            return Table.of(rows.name, rows.count, [replace(column, name=name) for name, column in columns])
        values = detached(stored_values(rows))
        ignored = [place for place, attribute in enumerate(schema.attributes) if not attribute.counts]
        blank = to_library(np.isin(np.arange(rows.width), ignored), rows.xp, rows.device)
        return ArrayRows(rows.xp.where(blank, rows.xp.zeros_like(values), values), rows.name)

    def check(self, rows: Rows) -> None:
        if is_numeric_array(rows):
            rows.require_numbers()
        if self._schema is not None:
            self._schema.check_width(rows)

    def bind(self, setting: Setting) -> Binding:
        return bind(self._fitted_schema("bind"), setting)

    def _fitted_schema(self, method: str) -> Schema:
        if self._schema is None:
            raise ValueError(f"{method}() needs a fitted measure; call .fit(data), which returns one")
        return self._schema

    @hosted("data")
    def encode(self, data: Any) -> Array:
        """`data` as a float64 array that this measure accepts in any library, also narrowed to float32.

        The columns are in the fitted order. NaN is a missing value, and a label that `fit` did not see
        is infinity, which matches nothing. If the data could itself be an array of numbers, one more
        column of NaN marks the result as encoded.
        """
        schema, rows = self._fitted_schema("encode"), read(data, "data")
        self.check(rows)
        if schema.is_encoded(rows):
            return rows.numbers("float64")
        result = np.full((*rows.shape[:-1], schema.encoded_width), np.nan)
        result[..., schema.places] = portable_floats(schema, rows)
        return to_library(result, rows.xp, rows.device)

    @hosted("a", "b")
    def terms(self, a: Any, b: Any, *, columns: Any = None, as_frame: bool = False) -> Any:
        """Each column's part in the distance of row i of `a` to row i of `b`, in the fitted order.

        The parts of a pair add up to its distance, and are NaN for the columns that do not count for it.
        `columns` picks some of the parts, and `as_frame` gives them under their names.
        """
        schema, as_frame = self._fitted_schema("terms"), flag("as_frame", as_frame)
        names = self.columns
        chosen = range(len(names)) if columns is None else places_of("columns", columns, names, schema.named)
        given = [read(data, name, allow_vector=True) for data, name in ((a, "a"), (b, "b"))]
        operands = [with_row_axis(rows) for rows in given]
        check_together(*operands)
        for rows in operands:
            self.check(rows)
        shape = paired_shape(*given)
        xp, device = operands[0].xp, operands[0].device
        dtype = max(rows.precision for rows in operands)
        with plain_arithmetic(xp, device):
            binding = bind(schema, Setting(tuple(operands), xp, device, dtype, False))
            shares = formula.shares(xp, *map(binding.encode, operands), **binding.formula.parameters)
        shares = xp.astype(shares, getattr(xp, dtype))
        blank = xp.full((*shares.shape[:-1], 1), xp.nan, dtype=shares.dtype, device=device)
        source = {place: index for index, place in enumerate(schema.places)}
        order = [source.get(place, len(source)) for place in chosen]
        ordered = schema.constants.columns(xp.concat([shares, blank], axis=-1), order)
        if not as_frame:
            return xp.reshape(ordered, (*shape, len(order)))
        matrix = to_numpy(detached(ordered)).reshape(math.prod(shape), len(order))
        # The pairs take their labels from the first frame that has a row for each.
        labelled = (
            Style.of(data) for data, rows in zip((a, b), given, strict=True) if rows.shape[:-1] == shape != ()
        )
        style = next(
            (own for own in labelled if own.library), Style(Style.of(a).library or Style.of(b).library)
        )
        return style.frame([names[place] for place in chosen], matrix.T)

    @hosted("data")
    def compare(self, data: Any, a: Any, b: Any) -> Any:
        """Which columns make two rows near: a frame with a row for each column, the most alike first.

        It holds the `column`, the values in `a` and `b` as text, their `difference`, which is 1 across the
        column's range, and its weighted `term` in the distance. Those that do not count come last, with NaN.

        Parameters
        ----------
        data
            The rows on which the measure is fitted, unless it already is.
        a, b
            Each is a row of `data`, by its label in a pandas index or else its position, or a row itself.
        """
        return comparison(self if self.fitted else self.fit(data), data, a, b)

    @property
    def schema(self) -> Schema:
        """What was fitted of each column."""
        return self._fitted_schema("schema")

    @property
    def declared(self) -> Declarations:
        """What the user said of the fitted columns, under the names that `columns` gives them."""
        return self._declared.resolved(self.columns, set(), self.schema.named)

    @property
    def columns(self) -> list[Hashable]:
        """The fitted columns, in the order of `encode` and `terms`."""
        return [attribute.name for attribute in self._fitted_schema("columns").attributes]

    def __repr__(self) -> str:
        return f"Gower({self._declared})" if self._schema is None else str(self._schema)
