"""Finding measures by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

from xpdist._base.arrays import is_trained, untraced
from xpdist._base.hosting import to_host
from xpdist._base.options import Options
from xpdist._base.pickling import picklable
from xpdist._measures.base import Measure, MeasureInfo

M = TypeVar("M", bound=type[Measure])

_BY_NAME: dict[str, type[Measure]] = {}


def register(name: str, *aliases: str, **facts: Any) -> Callable[[M], M]:
    """Class decorator that makes a measure known to every call, to `measures` and to the tests."""

    def enrol(kind: M) -> M:
        taken = inspect.signature(kind).parameters.values()
        parameters = tuple(p.name for p in taken if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        kind.info = MeasureInfo(name, aliases=aliases, parameters=parameters, **facts)
        _BY_NAME.update(dict.fromkeys((name, *aliases), kind))
        return picklable(f"measure.{name}")(kind)

    return enrol


@picklable("measures")
class MeasureTable(dict[str, MeasureInfo]):
    """Facts by the name of their measure. It prints as a Markdown table."""

    def __repr__(self) -> str:
        table = [("name", "aliases", "distance", "range", "parameters", "properties")]
        for info in self.values():
            held = info.symmetric, info.true_metric, info.has_similarity, info.sparse
            flags = ", ".join(compress(("symmetric", "metric", "similarity", "sparse"), held))
            formula, ends = info.formula.replace("|", "\N{DIVIDES}"), "{:.4g} to {:.4g}".format(*info.range)
            aliases, parameters = ", ".join(info.aliases), ", ".join(info.parameters)
            table.append((info.name, aliases, formula, ends, parameters, flags))
        lines = padded(table)
        lines.insert(1, ["-" * len(cell) for cell in lines[0]])
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def padded(table: Sequence[Sequence[str]]) -> list[list[str]]:
    """The cells of each row, all as wide as the widest in their column."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in table]


def measures() -> MeasureTable:
    """The built-in measures by name, each with its formula, range, aliases, parameters and properties."""
    return MeasureTable({kind.info.name: kind.info for kind in _BY_NAME.values()})


@untraced
def measure(name: str, **params: Any) -> Measure:
    """The measure of that name with those parameters, as an object that can be fitted and reused."""
    if not isinstance(name, str):
        raise TypeError(f"name must be that of a measure, as in xd.measures(), not {name!r}")
    kind = _BY_NAME.get(name.lower())
    if kind is None:
        raise ValueError(f"unknown metric {name!r}.{suggestion(name.lower(), _BY_NAME)} See xd.measures().")
    for parameter in params:
        if parameter not in kind.info.parameters:
            known = ", ".join(kind.info.parameters) or "none"
            takers = [info.name for info in measures().values() if parameter in info.parameters]
            keywords = (*kind.info.parameters, *Options._fields, "metric")
            hint = f" It belongs to {', '.join(takers)}." if takers else suggestion(parameter, keywords)
            raise TypeError(f"{kind.info.name} has no parameter {parameter!r} (it takes: {known}).{hint}")
    return kind(**{name: own if is_trained(own) else to_host(own) for name, own in params.items()})


def suggestion(word: str, known: Any) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
