"""The fused GPU engine."""

from xpdist._arrays import Device, Namespace
from xpdist._engines.base import Engine


def load(xp: Namespace, device: Device) -> Engine | str:
    """The engine for that library and device, or the reason why it cannot run here."""
    return "the GPU kernels are not built"
