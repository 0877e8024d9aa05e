"""The measures. Each module here registers its own when it is imported."""

from xpdist._measures import (
    abundance,
    binary,
    correlation,
    gower,
    haversine,
    inner_product,
    minkowski,
    missing,
    nominal,
    standardised,
)

__all__ = [
    "abundance",
    "binary",
    "correlation",
    "gower",
    "haversine",
    "inner_product",
    "minkowski",
    "missing",
    "nominal",
    "standardised",
]
