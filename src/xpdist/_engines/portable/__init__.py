"""The engine for any Array API library: the formula evaluated on tiles small enough to stay in memory."""

from xpdist._engines.base import Engine


class PortableEngine(Engine):
    name, package, reducers = "portable", __package__, ("store",)


PORTABLE = PortableEngine()
