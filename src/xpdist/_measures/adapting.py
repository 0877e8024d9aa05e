"""Binding any measure to rows or parameters that its own formula could not take as they are."""

from __future__ import annotations

from dataclasses import replace

from xpdist._inputs.sparse import SparseRows
from xpdist._measures.base import Binding, Measure, Setting


def adapted(measure: Measure, setting: Setting) -> Binding:
    widened = setting.dtype == "float32" and measure.outgrows_float32
    binding = measure.bind(replace(setting, dtype="float64") if widened else setting)
    if setting.operands[0].sparse or setting.operands[-1].sparse:
        return _on_sparse_rows(binding, setting)
    return replace(binding, formula=replace(binding.formula, double=True)) if widened else binding


def _on_sparse_rows(binding: Binding, setting: Setting) -> Binding:
    """`binding` with every operand made sparse, a block at a time."""
    for rows in setting.operands:
        if len(rows.shape) > 2:
            raise ValueError(
                f"{rows.name} has shape {rows.shape}, but rows that are compared with sparse ones have no "
                "leading axes; pass one batch at a time"
            )
    return Binding(
        replace(binding.formula, sparse=True),
        lambda rows: binding.encode(SparseRows.of(rows)),
        lambda rows: rows.sparse,
    )
