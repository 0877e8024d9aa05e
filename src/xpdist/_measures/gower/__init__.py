"""Gower's measure for tables whose columns are of mixed kinds.

`declarations` holds what the user said of the columns, and `fitting` completes that from data as a `schema`
of `attributes`. `binding` chooses how `arrays` or `tables` encode rows as floats for the `formula`.
"""

from xpdist._measures.gower.measure import Gower

__all__ = ["Gower"]
