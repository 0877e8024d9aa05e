"""Pickles that hold a format version and name no private class, so that those classes are free to move."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, TypeVar, cast

T = TypeVar("T", bound=type)

# Raise this when the attributes of a picklable class change, and convert the old ones in its __setstate__.
FORMAT_VERSION = 2

_CLASSES: dict[str, type] = {}

# Release 0.1.0 pickled each class under its private path. These are the tags of those that have since moved.
_MOVED = {
    "_calls": {},
    "_calls.contingency": {"Contingency": "Contingency"},
    "_calls.explain": {"Explanation": "Explanation"},
    "_calls.index": {"Index": "Index"},
    "_calls.results": {"Matches": "Matches", "Neighbours": "Neighbours"},
    "_knowing": {},
    "_knowing.axioms": {"MetricCheck": "check_metric"},
    "_knowing.data": {"Layout": "prepare.layout"},
    "_knowing.describe": {"Description": "describe", "Summary": "describe.summary"},
    "_measures.correlation": {"Correlation": "measure.correlation"},
    "_measures.gower.constants": {"Constants": "Gower.cache"},
}


def picklable(tag: str) -> Callable[[T], T]:
    """Class decorator that makes pickles refer to the class by `tag`, which must then never change.

    The tag starts with the public name whose import defines the class, as in "prepare.scaling".
    """

    def decorate(cls: T) -> T:
        def reduce(self: Any, protocol: int) -> Any:
            # A user's subclass is pickled under its own name.
            if type(self) is not cls:
                return object.__reduce_ex__(self, protocol)
            _, arguments, *state = cast(tuple[Any, ...], object.__reduce_ex__(self, 2))
            return unpickle, (FORMAT_VERSION, tag, *arguments[1:]), *state

        _CLASSES[tag], cls.__reduce_ex__ = cls, reduce  # type: ignore[assignment]
        return cls

    return decorate


def unpickle(version: int, tag: str, *arguments: Any) -> Any:
    """Creates an object for `pickle`, which then fills it in. Every pickle of xpdist's objects calls this."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this pickle has format version {version}, but this release of xpdist reads only up to "
            f"{FORMAT_VERSION}; upgrade xpdist to open it"
        )
    cls = class_of(tag)
    return cls.__new__(cls, *arguments)


unpickle.__module__ = "xpdist"


def tag_of(cls: type) -> str | None:
    """None if the class is not `picklable` itself, as a user's subclass is not."""
    return next((tag for tag, known in _CLASSES.items() if known is cls), None)


def class_of(tag: str) -> Any:
    if tag not in _CLASSES:
        __import__("xpdist", fromlist=[tag.partition(".")[0]])
    return _CLASSES[tag]


def _moved_class(tags: dict[str, str], name: str) -> Any:
    if name not in tags:
        raise AttributeError(name)
    return class_of(tags[name])


for _path, _tags in _MOVED.items():
    _stand_in = sys.modules[f"xpdist.{_path}"] = ModuleType(f"xpdist.{_path}")
    vars(_stand_in)["__getattr__"] = partial(_moved_class, _tags)
