"""What a call does differently when an operand is sparse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xpdist._inputs.rows import Rows
from xpdist._inputs.sparse import SparseRows
from xpdist._measures.base import Binding


def on_sparse_rows(binding: Binding, operands: Sequence[Rows], device: str | None) -> Binding:
    """`binding` with every operand made sparse, a block at a time."""
    if device not in (None, "auto", "cpu"):
        raise ValueError(f"sparse rows are worked on by the CPU, not device={device!r}; leave device out")
    for rows in operands:
        if len(rows.shape) > 2:
            raise ValueError(
                f"{rows.name} has shape {rows.shape}, but rows that are compared with sparse ones have no "
                "leading axes; pass one batch at a time"
            )
    # Float64 work leaves few pairs to be redone. Each value is rounded once, to the call's dtype.
    return Binding(
        replace(binding.formula, double=True),
        lambda rows: binding.encode(SparseRows.of(rows)),
        lambda rows: rows.sparse,
    )
