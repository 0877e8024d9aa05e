"""The dtypes that a traced function sees."""

from __future__ import annotations

from typing import Any

import numpy as np

from xpdist._base.arrays import dtype_name

_BUILT_IN = {"int": "int64", "float": "float64", "longlong": "int64"}


def name_of(dtype: object) -> str:
    """NumPy's name for a dtype of any library, a Python type, or a text such as "f4"."""
    if isinstance(dtype, DType):
        return dtype.name
    name = dtype_name(np.dtype(dtype) if isinstance(dtype, str) else dtype)
    return _BUILT_IN.get(name, name)


class DType:
    """A dtype that equals its counterpart in every library, as one trace serves all. NumPy accepts it."""

    def __init__(self, name: str) -> None:
        self.name, self.dtype = name, np.dtype(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dtype"), name)

    def __eq__(self, other: object) -> bool:
        return name_of(other) == self.name

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.name


BOOL, INT64, FLOAT32, FLOAT64 = map(DType, ("bool", "int64", "float32", "float64"))
