"""Finding an object again from its id, which is all of it that a compiled graph can hold."""

from __future__ import annotations

import weakref
from typing import Any, Self

from xpdist._base.arrays import untraced

ALIVE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Findable:
    """It is in `ALIVE` for as long as it exists, even if it was made by copying or unpickling."""

    @untraced
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        ALIVE[id(made)] = made
        return made
