"""Gower's measure for tables whose columns are of mixed kinds.

`declarations` holds what the user said of the columns, `fitting` completes that from data as `attributes`,
and `layout` gives each a place on a line of floats. `arrays` and `tables` put rows there for the `formula`.
"""

from xpdist._measures.gower.measure import Gower

__all__ = ["Gower"]
