"""The way from a public call to its torch operator, for tensors that have no values yet."""

from __future__ import annotations

from typing import Any


def as_operator(name: str, **arguments: Any) -> Any:
    from xpdist._torch.compiling import traced_call

    return traced_call(name, arguments)
