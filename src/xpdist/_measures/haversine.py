"""The angle between places on a sphere."""

from __future__ import annotations

import math
import re

from xpdist._base.arrays import Array, Namespace, contiguous
from xpdist._inputs.rows import Rows
from xpdist._inputs.tables import Table
from xpdist._ir.formula import Formula
from xpdist._measures.arithmetic import angle_of, squared_distance, value_below
from xpdist._measures.base import Binding, Measure, Setting
from xpdist._measures.registry import register

# A right angle that was rounded to float32 is still a latitude.
_POLE = math.pi / 2 + 1e-6
# Beyond this squared chord the arcsine is too steep, and the angle is taken from the antipode.
_NEARLY_OPPOSITE = 3.9999


def _fast_path(xp: Namespace, a: Array, b: Array) -> tuple[Array, Array]:
    squared_chord = squared_distance(xp, a, b)
    return angle_of(xp, squared_chord, _NEARLY_OPPOSITE), squared_chord >= _NEARLY_OPPOSITE


def _definition(xp: Namespace, a: Array, b: Array) -> Array:
    angle, opposite = _fast_path(xp, a, b)
    return xp.where(opposite, math.pi - angle_of(xp, squared_distance(xp, a, -b), _NEARLY_OPPOSITE), angle)


def _surrogate_bound(xp: Namespace, limit: Array) -> Array:
    chord = 2 * xp.sin(xp.clip(limit, 0.0, 3.0) * 0.5)
    return xp.where(limit < 3, chord * chord * (1 + 1e-13) + 1e-300, math.inf)


_FORMULA = Formula(
    _definition, fast_path=_fast_path, monotone=True, surrogate_bound=_surrogate_bound, double=True
)


def _is_latitude(name: object) -> bool | None:
    """True or False if a word of the name, as in pickup_lat or decimalLongitude, tells which it is."""
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", str(name))}
    latitude, longitude = words & {"lat", "latitude"}, words & {"lon", "lng", "long", "longitude"}
    return None if bool(latitude) == bool(longitude) else bool(latitude)


def _check_order(rows: Table) -> None:
    """A frame is read in the column order of the one it is compared with, which must start with latitude."""
    first, second = map(_is_latitude, rows.names)
    if first != second and (first is False or second):
        raise ValueError(
            f"the columns are in the order {list(rows.names)}, but haversine takes the latitude first; "
            f"select {list(rows.names[::-1])} from each frame"
        )
    if first == second and rows.held == rows.names[::-1]:
        raise ValueError(
            f"{rows.name} has the columns {list(rows.held)} and the other frame {list(rows.names)}, so it is "
            "unclear which is the latitude; put the latitude first in both"
        )


@register(
    "haversine",
    formula="the angle between (latitude, longitude) rows, all in radians",
    range=(0, math.pi),
    true_metric=True,
)
class Haversine(Measure):
    """Multiply by 6371 for kilometres on Earth."""

    def check(self, rows: Rows) -> None:
        super().check(rows)
        if rows.width != 2:
            raise ValueError(
                f"{rows.name} has {rows.width} features, but haversine takes two: latitude and longitude"
            )

    def bind(self, setting: Setting) -> Binding:
        xp, dtype = setting.xp, setting.dtype

        def on_sphere(rows: Rows) -> Array:
            if isinstance(rows, Table):
                _check_order(rows)
            # As points in space, places need no sine for each pair, and search is Euclidean.
            angles = xp.astype(rows.numbers(dtype), xp.float64)
            latitude, longitude = angles[..., 0], angles[..., 1]
            if (beyond := value_below(-xp.abs(latitude), -_POLE)) is not None:
                raise ValueError(
                    f"{rows.name} has a latitude of size {-beyond:g}, but haversine takes radians, with the "
                    "latitude (at most pi / 2) first; convert degrees with np.radians"
                )
            ring = xp.where(xp.abs(latitude) > _POLE, math.nan, xp.cos(latitude))
            axes = ring * xp.cos(longitude), ring * xp.sin(longitude), xp.sin(latitude)
            return contiguous(xp.stack(axes, axis=-1))

        return Binding(_FORMULA, on_sphere, general=True)
