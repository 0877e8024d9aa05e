"""Finding a function by its name or an object by its id, which is all that a compiled graph can hold."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from xpdist._base.arrays import untraced

T = TypeVar("T", bound=Callable[..., Any])

PUBLIC: dict[str, Any] = {}
ALIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def findable(public: T) -> T:
    """Enters a public function or class in `PUBLIC`, through which the torch operator calls it."""
    PUBLIC[public.__name__] = public
    return public


class Findable:
    """It is in `ALIVE` for as long as it exists, even if it was made by copying or unpickling."""

    @untraced
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        ALIVE[id(made)] = made
        return made
