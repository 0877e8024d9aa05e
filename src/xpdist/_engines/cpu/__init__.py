"""The fused CPU engine."""

from xpdist._engines.base import Engine


def load() -> Engine | str:
    """The engine, or the reason why it cannot run here."""
    return "the CPU kernels are not built"
