"""The measures. Each module registers its own when it is imported, and imports those that it builds on."""

# `xd.measures()` lists them in this order.
from xpdist._measures import abundance, inner_product, gower, haversine, missing, nominal, standardised  # noqa: I001

__all__ = ["abundance", "gower", "haversine", "inner_product", "missing", "nominal", "standardised"]
