"""What every measure is: parameters, what it learns from data, and a formula for each call."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from xpdist._base.arrays import (
    Array,
    Device,
    Namespace,
    Precision,
    contiguous,
    library,
    namespace,
    to_library,
    tracks_gradient,
    untraced,
)
from xpdist._base.handles import Findable
from xpdist._base.hosting import hosted
from xpdist._base.options import plain_number
from xpdist._base.pickling import picklable
from xpdist._inputs.reading import read
from xpdist._inputs.rows import Rows
from xpdist._inputs.sparse import SparseRows
from xpdist._ir.formula import Formula


@picklable("measures.info")
@dataclass(frozen=True)
class MeasureInfo:
    """The facts about a measure's distance that `xd.measures()` lists, if they hold for all parameters."""

    name: str
    formula: str
    aliases: tuple[str, ...] = ()
    range: tuple[float, float] = (0, math.inf)
    parameters: tuple[str, ...] = ()
    symmetric: bool = True
    true_metric: bool = False
    has_similarity: bool = False
    sparse: bool = False
    """Whether the measure takes SciPy's sparse matrices."""


@dataclass(frozen=True)
class Setting:
    """The call for which a measure is asked for its formula."""

    operands: tuple[Rows, ...]
    """The corpus comes last. Rows that are encoded later are only ever compared with these."""
    xp: Namespace
    device: Device
    dtype: Precision
    similarity: bool

    @property
    def width(self) -> int:
        return self.operands[-1].width

    def per_feature(self, values: Any) -> Array:
        """A parameter with one number for each feature, in the library, device and dtype of this call."""
        if tracks_gradient(values) and namespace(values) is not self.xp:
            raise TypeError(
                f"a parameter of the measure requires a gradient, which a result in {library(self.xp)} "
                "cannot carry; pass the rows as tensors, or .detach() the parameter"
            )
        return contiguous(to_library(values, self.xp, self.device, getattr(self.xp, self.dtype)))


@dataclass(frozen=True)
class Binding:
    """A formula, and the way to turn the user's rows into the rows that it reads."""

    formula: Formula
    encode: Callable[[Rows], Array]
    """Gives a contiguous array (..., rows, features). It is applied to a block of rows at a time."""
    is_ready: Callable[[Rows], bool] = lambda rows: False
    """Whether `encode` would copy nothing, so that the rows need not be split into blocks."""
    lasting: bool = True
    """Whether a later call on the same rows may use it again."""
    general: bool = False
    """Whether it neither holds nor depends on the operands' values, and so can be cached for later calls."""


class OwnValues:
    """The encoding that neither looks at the values nor changes them."""

    def __init__(self, dtype: Precision) -> None:
        self.dtype = dtype

    def __call__(self, rows: Rows) -> Array:
        return rows.numbers(self.dtype)


def on_numbers(formula: Formula, setting: Setting) -> Binding:
    """The binding of a formula that reads the rows' own values."""
    dtype = setting.dtype
    return Binding(formula, OwnValues(dtype), lambda rows: rows.is_numbers(dtype), general=True)


class Measure(Findable, ABC):
    """A distance between rows, which any call accepts as its `metric`. Measures never change."""

    info: ClassVar[MeasureInfo]
    sealed: ClassVar[bool] = False
    """Whether it holds nothing that its user could change, so that calls need not look at its parameters."""

    @property
    def fitted(self) -> bool:
        """Whether nothing is left to learn from data."""
        return True

    def needs_data(self, operands: Sequence[Rows]) -> bool:
        """Whether what `learn` gives for `operands` would depend on their values."""
        return not self.fitted

    @untraced
    @hosted("data")
    def fit(self, data: Any) -> Self:
        """A copy with whatever this measure learns from data fixed on `data`, so that all calls agree."""
        rows = read(data, "data")
        if rows.sparse and not self.info.sparse:
            raise ValueError(f"data is sparse, which {self.info.name} cannot read; pass data.toarray()")
        self.check(rows)
        return self.learn([rows])

    def learn(self, operands: Sequence[Rows]) -> Self:
        """As `fit`, on the rows of all `operands` together."""
        return self

    def digest(self, rows: Rows) -> Any:
        """What `learn` needs of one part of data that is too large to bring together. By default, all."""
        return rows

    def learn_digests(self, digests: Sequence[Any]) -> Self:
        """As `learn`, from the `digest` of each part."""
        return self.learn(digests)

    def arranged(self, operands: Sequence[Rows]) -> Self:
        """This measure with what it holds for each feature in the order of the columns of `operands`."""
        return self

    @property
    def outgrows_float32(self) -> bool:
        """Whether its parameters are so large or small that it must work in float64."""
        return False

    def check(self, rows: Rows) -> None:
        """Raises if this measure cannot read `rows`. Float values are for the binding's `encode` to check."""
        rows.require_numbers()

    def distance_at(self, similarity: float) -> float:
        """The distance of a pair with that similarity."""
        return 1 - similarity

    @abstractmethod
    def bind(self, setting: Setting) -> Binding:
        """The formula of the distance or, if `setting` asks for it, of the similarity."""


def adapted(measure: Measure, setting: Setting) -> Binding:
    """The measure's binding, in float64 if its parameters need that, and sparse if either operand is."""
    widened = setting.dtype == "float32" and measure.outgrows_float32
    binding = measure.bind(replace(setting, dtype="float64") if widened else setting)
    if not (setting.operands[0].sparse or setting.operands[-1].sparse):
        return replace(binding, formula=replace(binding.formula, double=True)) if widened else binding
    for rows in setting.operands:
        if len(rows.shape) > 2:
            raise ValueError(
                f"{rows.name} has shape {rows.shape}, but rows that are compared with sparse ones have no "
                "leading axes; pass one batch at a time"
            )
    formula = replace(binding.formula, sparse=True)
    return Binding(formula, lambda rows: binding.encode(SparseRows.of(rows)), lambda rows: rows.sparse)


def real_parameter(name: str, value: Any) -> float:
    return float(plain_number(name, value))
