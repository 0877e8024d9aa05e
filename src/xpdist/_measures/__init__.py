"""The measures. Each module here registers its own when it is imported."""

from xpdist._measures import binary, inner_product, minkowski

__all__ = ["binary", "inner_product", "minkowski"]
