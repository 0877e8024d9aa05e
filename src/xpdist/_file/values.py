"""Measures, fitted transforms and all that they hold, as JSON that refers to arrays.

A file can only choose among the types that are listed here, and they are rebuilt by their constructors.
"""

from __future__ import annotations

import functools
import inspect
import math
from typing import Any

import numpy as np

from xpdist._base.arrays import is_array, to_numpy
from xpdist._base.pickling import class_of, tag_of
from xpdist._file.archive import Plain, Reader, Writer, too_new
from xpdist._file.labels import FORMS
from xpdist._measures.base import Measure
from xpdist._measures.gower.measure import Gower
from xpdist._measures.registry import measure, measures
from xpdist._measures.weights import PerFeature

# These classes go by the tags that they are pickled under, and hold the arguments of their constructors.
TRANSFORMS = (
    "impute",
    "prepare.binarize",
    "prepare.counts",
    "prepare.discretize",
    "prepare.one_hot",
    "prepare.pca",
    "prepare.rank_scale",
    "prepare.scaling",
    "prepare.select",
)
RECORDS = (
    *TRANSFORMS,
    "prepare.layout",
    "Gower.attribute",
    "Gower.declarations",
    "Gower.schema",
    "Gower.vocabulary",
    "Index.column",
)
# The attributes of a Gower measure, by their names in a file.
_GOWER = {"declarations": "_declared", "schema": "_schema"}


@functools.cache
def fields_of(tag: str) -> tuple[str, ...]:
    return tuple(inspect.signature(class_of(tag)).parameters)


def is_built_in(thing: Any) -> bool:
    """Whether it is a measure that holds no code of its user's."""
    return isinstance(thing, Measure) and tag_of(type(thing)) == f"measure.{thing.info.name}"


def described(value: Any, name: str, writer: Writer) -> Plain:
    """`value` as JSON. Its arrays go to `writer`, under names that begin with `name`."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        if set(map(type, value)) <= {str, int}:
            return value
        return [described(item, f"{name}/{place}", writer) for place, item in enumerate(value)]
    if (tag := tag_of(type(value))) in RECORDS:
        return {"type": tag} | _attributes(value, fields_of(tag), name, writer)
    if is_built_in(value):
        return {"type": "measure", "name": value.info.name} | _measure_fields(value, name, writer)
    for kind, form in FORMS.items():
        if form.holds(value):
            return {"type": kind, "value": described(form.parts(value), name, writer)}
    if not is_array(value) or isinstance(value, np.generic):
        raise TypeError(
            f"the {type(value).__name__} {value!r:.80} cannot be saved, as a file holds no code; use text, "
            "numbers, dates or tuples of them as labels and as names of columns"
        )
    if (array := to_numpy(value)).dtype.kind not in "OT":
        return writer.array(name, array)
    items = described(array.ravel().tolist(), name, writer)
    return {"type": "objects", "shape": list(array.shape), "value": items}


def _attributes(thing: Any, fields: tuple[str, ...], name: str, writer: Writer) -> dict[str, Plain]:
    return {field: described(getattr(thing, field), f"{name}/{field}", writer) for field in fields}


def _measure_fields(thing: Measure, name: str, writer: Writer) -> dict[str, Plain]:
    if isinstance(thing, Gower):
        return {key: described(vars(thing)[own], f"{name}/{key}", writer) for key, own in _GOWER.items()}
    names = described(getattr(thing, "feature_names", None), name, writer)
    return {"parameters": _attributes(thing, thing.info.parameters, name, writer), "feature_names": names}


def on_host(thing: Measure) -> Measure:
    """The measure as a file holds it, which is with a NumPy copy of any tensor."""
    if not isinstance(thing, PerFeature) or (value := getattr(thing, thing.parameter)) is None:
        return thing
    return thing if isinstance(value, np.ndarray) else thing.having(to_numpy(value), thing.feature_names)


def restored(plain: Plain, reader: Reader) -> Any:
    """The value that `described` was given."""
    if isinstance(plain, list):
        if set(map(type, plain)) <= {str, int}:
            return plain
        return [restored(item, reader) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if (kind := plain["type"]) == "array":
        return reader.array(plain)
    if kind == "objects":
        return np.fromiter(restored(plain["value"], reader), object).reshape(plain["shape"])
    if kind == "measure":
        return _restored_measure(plain, reader)
    if kind in RECORDS:
        fields = (field for field in fields_of(kind) if field in plain)
        return class_of(kind)(**{field: restored(plain[field], reader) for field in fields})
    if kind in FORMS:
        return FORMS[kind].whole(restored(plain["value"], reader))
    raise too_new(f"it holds a value of type {kind!r:.80}")


def _restored_measure(plain: Plain, reader: Reader) -> Measure:
    if (info := measures().get(plain["name"])) is None:
        raise too_new(f"it holds the measure {plain['name']!r:.80}")
    if info is Gower.info:
        gower = Gower()
        vars(gower).update({own: restored(plain[key], reader) for key, own in _GOWER.items()})
        return gower
    if unknown := [name for name in plain["parameters"] if name not in info.parameters]:
        raise too_new(f"it gives {info.name} the parameter {unknown[0]!r:.80}")
    made = measure(info.name, **{key: restored(value, reader) for key, value in plain["parameters"].items()})
    if isinstance(made, PerFeature) and (names := restored(plain["feature_names"], reader)) is not None:
        return made.having(getattr(made, made.parameter), names)
    return made
