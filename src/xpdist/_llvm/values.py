"""Numbers and pointers inside a kernel, whose Python operators emit LLVM instructions.

Floating-point arithmetic is IEEE with no fast-math flags, and fuses only where `Value.fma` says so. An
expression therefore rounds alike in every kernel and at every vector width.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from xpdist._llvm.builder import Builder


class LaneType(NamedTuple):
    """The LLVM type of a scalar, or of one lane of a vector."""

    name: str
    bits: int
    real: bool = False
    loader: Callable[[Pointer, int, Value | None], Value] | None = None
    """Stands in for `Pointer.load`, given the plain pointer, the lanes and the mask."""

    @property
    def size(self) -> int:
        return self.bits // 8

    def spelled(self, lanes: int) -> str:
        return self.name if lanes == 1 else f"<{lanes} x {self.name}>"

    def literal(self, number: float) -> str:
        if not self.real:
            return str(int(number))
        with np.errstate(all="ignore"):
            held = np.float32(number) if self.bits == 32 else number
        return "0x" + struct.pack(">d", held).hex()


def integers(bits: int) -> LaneType:
    return LaneType(f"i{bits}", bits)


BOOL, I8, I16, I32, I64, I128 = map(integers, (1, 8, 16, 32, 64, 128))
F16, F32, F64 = LaneType("half", 16, True), LaneType("float", 32, True), LaneType("double", 64, True)


def lane_type_of(dtype: np.dtype[Any]) -> LaneType:
    """Returns the lane type that holds a NumPy dtype. A NumPy boolean is a byte."""
    if dtype.kind != "f":
        return integers(8 * dtype.itemsize)
    return {2: F16, 4: F32, 8: F64}[dtype.itemsize]


ValueOrNumber: TypeAlias = "Value | float"
Integer: TypeAlias = "Value | int"
Size = TypeVar("Size", int, "Value")
"""Marks size arithmetic that runs both in Python, to allocate, and in a kernel, to address."""


def _binary(
    on_integers: str, on_reals: str = "", *, swap: bool = False, compares: bool = False
) -> Callable[[Value, ValueOrNumber], Value]:
    def method(self: Value, other: ValueOrNumber) -> Value:
        a, b = self.builder.broadcast(other, self) if swap else self.builder.broadcast(self, other)
        operation = on_reals if a.kind.real else on_integers
        return self.builder.value(f"{operation} {a}, {b.name}", BOOL if compares else a.kind, a.lanes)

    return method


class Value:
    """A vector, or with one lane a scalar. Scalars and Python numbers broadcast. Integers are signed."""

    __slots__ = ("builder", "kind", "lanes", "name")

    def __init__(self, builder: Builder, name: str, kind: LaneType, lanes: int = 1) -> None:
        self.builder, self.name, self.kind, self.lanes = builder, name, kind, lanes

    def __str__(self) -> str:
        return f"{self.kind.spelled(self.lanes)} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while it is built; use Builder.when or Value.select")

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", swap=True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", swap=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem", "frem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rlshift__, __rshift__ = _binary("shl"), _binary("shl", swap=True), _binary("ashr")
    logical_shift_right = _binary("lshr")
    __lt__ = _binary("icmp slt", "fcmp olt", compares=True)
    __le__ = _binary("icmp sle", "fcmp ole", compares=True)
    __gt__ = _binary("icmp sgt", "fcmp ogt", compares=True)
    __ge__ = _binary("icmp sge", "fcmp oge", compares=True)
    equals = _binary("icmp eq", "fcmp oeq", compares=True)
    differs = _binary("icmp ne", "fcmp une", compares=True)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.builder.value(f"fneg {self}", self.kind, self.lanes) if self.kind.real else 0 - self

    def __abs__(self) -> Value:
        return self.apply("fabs")

    def apply(self, intrinsic: str, *others: ValueOrNumber) -> Value:
        """Calls an LLVM intrinsic whose arguments and result all have one type."""
        arguments = self.builder.broadcast(self, *others)
        return self.builder.intrinsic(intrinsic, arguments[0].kind, arguments[0].lanes, *arguments)

    def fma(self, factor: ValueOrNumber, addend: ValueOrNumber) -> Value:
        """Returns ``self * factor + addend``, rounded once if the machine can."""
        return self.apply("fma", factor, addend) if self.builder.machine.has_fma else self * factor + addend

    def sqrt(self) -> Value:
        return self.apply("sqrt")

    def is_nan(self) -> Value:
        return self.differs(self)

    def at_most(self, ceiling: ValueOrNumber) -> Value:
        """Returns the minimum. NaN stays NaN, and a NaN ceiling has no effect."""
        return (self > ceiling).select(ceiling, self) if self.kind.real else self.apply("smin", ceiling)

    def at_least(self, floor: ValueOrNumber) -> Value:
        return (self < floor).select(floor, self) if self.kind.real else self.apply("smax", floor)

    def rounded_up(self, power_of_two: int) -> Value:
        return (self + (power_of_two - 1)) & -power_of_two

    def select(self, yes: ValueOrNumber, no: ValueOrNumber) -> Value:
        """Returns `yes` where this mask is true, else `no`. Two Python numbers become 64-bit integers."""
        yes, no = self.builder.broadcast(yes, no, lanes=self.lanes)
        # A scalar condition would become a branch.
        return self.builder.value(f"select {self.splat(yes.lanes)}, {yes}, {no}", yes.kind, yes.lanes)

    def select_pointer(self, yes: Pointer, no: Pointer) -> Pointer:
        return self.builder.at(self.select(yes.address(), no.address()), yes.kind)

    def to(self, kind: LaneType, *, signed: bool = True) -> Value:
        """Converts to another lane type. A boolean becomes 0 or 1."""
        if kind == self.kind:
            return self
        signed, wider = signed and self.kind != BOOL, kind.bits > self.kind.bits
        if self.kind.real:
            operation = ("fpext" if wider else "fptrunc") if kind.real else "fptosi"
        elif kind.real:
            operation = "sitofp" if signed else "uitofp"
        else:
            operation = ("sext" if signed else "zext") if wider else "trunc"
        return self.builder.value(f"{operation} {self} to {kind.spelled(self.lanes)}", kind, self.lanes)

    def view(self, kind: LaneType) -> Value:
        """Reinterprets the bits as however many lanes of another type they fill."""
        lanes = self.lanes * self.kind.bits // kind.bits
        return self.builder.value(f"bitcast {self} to {kind.spelled(lanes)}", kind, lanes)

    def bits(self) -> Value:
        return self.view(integers(self.kind.bits))

    def bitmask(self) -> Value:
        """Packs a mask into the low bits of a 64-bit integer."""
        return self.view(integers(self.lanes)).to(I64, signed=False)

    def lowest_bit(self) -> Value:
        """Returns the position of the lowest set bit. The word must not be 0."""
        return self.builder.value(f"call i64 @llvm.cttz({self}, i1 true)", I64)

    def any(self) -> Value:
        return self.bitmask().differs(0)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        vector = self.kind.spelled(lanes)
        first = self.builder.value(f"insertelement {vector} poison, {self}, i32 0", self.kind, lanes)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, order: Iterable[int]) -> Value:
        """Picks lanes by number from the concatenation of this vector and `other`."""
        places = [f"i32 {place}" for place in order]
        if len(places) == 1:
            return self.builder.value(f"extractelement {self}, {places[0]}", self.kind)
        text = f"shufflevector {self}, {other}, <{len(places)} x i32> <{', '.join(places)}>"
        return self.builder.value(text, self.kind, len(places))

    def least(self) -> Value:
        """Returns the minimum across the lanes, none of which may be NaN."""
        return self.across_lanes(Value.at_most)

    def across_lanes(self, merge: Callable[[Value, Value], Value]) -> Value:
        """Merges the two halves of the vector, and so on until one lane is left."""
        return self if self.lanes == 1 else merge(*self.halves()).across_lanes(merge)

    def halves(self) -> tuple[Value, Value]:
        half = self.lanes // 2
        return self.shuffle(self, range(half)), self.shuffle(self, range(half, self.lanes))


class Pointer:
    """The address of an array. Offsets count elements, and nothing checks them."""

    __slots__ = ("builder", "kind", "name")

    def __init__(self, builder: Builder, name: str, kind: LaneType) -> None:
        self.builder, self.name, self.kind = builder, name, kind

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Integer) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        text = f"getelementptr {self.kind.name}, {self}, {self.builder.index(offset)}"
        return Pointer(self.builder, self.builder.assign(text), self.kind)

    def __getitem__(self, offset: Integer) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Integer, value: ValueOrNumber) -> None:
        self.store(offset, value if isinstance(value, Value) else self.builder.constant(value, self.kind))

    def cast(self, kind: LaneType) -> Pointer:
        return Pointer(self.builder, self.name, kind)

    def address(self) -> Value:
        return self.builder.value(f"ptrtoint {self} to i64", I64)

    def exists(self) -> Value:
        """Returns whether the pointer is not null."""
        return self.address().differs(0)

    def load(self, offset: Integer, lanes: int, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        source, builder = self + offset, self.builder
        if self.kind.loader is not None:
            return self.kind.loader(source.cast(self.kind._replace(loader=None)), lanes, mask)
        if mask is None:
            return builder.value(f"load {self.kind.spelled(lanes)}, {source}, align 1", self.kind, lanes)
        # LLVM 20 needs the alignment as an argument, here and in a store. LLVM 22 accepts and rewrites that.
        alignment, zero = builder.constant(1, I32), builder.constant(0, self.kind, lanes)
        return builder.intrinsic("masked.load", self.kind, lanes, source, alignment, mask, zero)

    def store(self, offset: Integer, value: Value, mask: Value | None = None) -> None:
        assert value.kind == self.kind
        if mask is None:
            self.builder.emit(f"store {value}, {self + offset}, align 1")
        else:
            self.builder.emit(f"call void @llvm.masked.store({value}, {self + offset}, i32 1, {mask})")

    def load_volatile(self, offset: Integer, lanes: int) -> Value:
        """Emits a load that LLVM cannot hoist out of a loop, where the value would occupy a register."""
        text = f"load volatile {self.kind.spelled(lanes)}, {self + offset}, align 1"
        return self.builder.value(text, self.kind, lanes)

    def atomic_load(self) -> Value:
        """Reads a 64-bit integer that other threads change."""
        return self.builder.value(f"load atomic i64, {self} acquire, align 8", I64)

    def atomic_add(self, amount: Integer) -> Value:
        """Adds to a shared 64-bit integer, and returns its previous value."""
        return self.builder.value(f"atomicrmw add {self}, {self.builder.index(amount)} acq_rel", I64)

    def compare_exchange(self, expected: Integer, new: Integer) -> Value:
        """Replaces a shared 64-bit integer if it has the expected value, and returns whether it had."""
        old, new = self.builder.index(expected), self.builder.index(new)
        outcome = self.builder.assign(f"cmpxchg {self}, {old}, {new} acq_rel acquire")
        return self.builder.value(f"extractvalue {{i64, i1}} {outcome}, 1", BOOL)

    def prefetch(self) -> None:
        """Prefetches the cache line. An invalid address is harmless, but slow to look up."""
        self.builder.emit(f"call void @llvm.prefetch({self}, i32 0, i32 3, i32 1)")


class Variable:
    """A mutable local, read and written through `value`. LLVM promotes its stack slot to a register."""

    def __init__(self, initial: Value) -> None:
        self._slot, self._lanes = initial.builder.stack(initial.kind, initial.lanes), initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(0, self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(0, new.splat(self._lanes))
