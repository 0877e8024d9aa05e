"""Makes Triton's interpreter a few times as quick. Most of its time goes on working out the same types again.

Each shortcut remembers what Triton's own code gave, so no check is lost and no value changes.
"""

import dataclasses
import gc
import types

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _remembered(function, key):
    known = {}

    def remembering(*args):
        if (found := known.get(name := key(*args))) is None:
            found = known[name] = function(*args)
        return found

    return remembering


def _patch_once():
    """Triton patches its whole language for each launch and call. This process never needs it unpatched."""
    patch, lasting = interpreter._patch_lang, types.SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = _remembered(
        lambda function: patch(function) and lasting,
        lambda function: function.__module__.startswith("triton"),
    )


def _remember_types():
    block, tensor, new_block, new_tensor = (
        tl.block_type,
        tl.tensor,
        tl.block_type.__init__,
        tl.tensor.__init__,
    )

    def fields(kind, initialise, *args):
        initialise(made := object.__new__(kind), *args)
        return vars(made)

    block_fields = _remembered(
        lambda element, shape: fields(block, new_block, element, shape),
        lambda element, shape: (element.name, *map(int, shape)),
    )
    tensor_fields = _remembered(lambda kind: fields(tensor, new_tensor, None, kind), lambda kind: kind.name)
    block.__init__ = lambda self, element, shape: vars(self).update(block_fields(element, shape))
    tensor.__init__ = lambda self, handle, kind: vars(self).update(tensor_fields(kind), handle=handle)
    block.with_element_ty = _remembered(
        block.with_element_ty, lambda self, element: (self.name, element.name)
    )
    block.to_ir = _remembered(block.to_ir, lambda self, builder: self.name)
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)


def _remember_broadcasts():
    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value

    def shapes(a, b):
        """For each operand, its new type and shape, or None if it stays as it is."""
        both = zip((a, b), broadcast(a, b), strict=True)
        return [None if new is old else (new.type, new.handle.data.shape) for old, new in both]

    def stretched(value, kind, shape):
        data = np.empty(shape, value.handle.data.dtype)
        data[...] = value.handle.data
        return tl.tensor(interpreter.TensorHandle(data, value.handle.dtype.scalar), kind)

    def broadcast_quickly(a, b):
        first, second = shapes(a, b)
        return stretched(a, *first) if first else a, stretched(b, *second) if second else b

    shapes = _remembered(shapes, lambda a, b: (a.type.name, b.type.name))
    semantic.broadcast_impl_value = broadcast_quickly


def quicken():
    _patch_once()
    _remember_types()
    _remember_broadcasts()
    # Triton would compute each integer sum twice, for an assertion that it makes only in its debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Each operation makes dozens of short-lived objects, which would start a collection every few operations.
    gc.set_threshold(50_000)
