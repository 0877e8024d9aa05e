"""Writes one native function as LLVM text: its arguments, control flow and calls.

Python code that uses a `Builder` runs once, at compile time. A Python `for` or `if` therefore unrolls or
specialises the function, whereas `Builder.loop` and `Builder.when` emit loops and branches.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from xpdist._llvm.machine import Machine
from xpdist._llvm.native import Kernel
from xpdist._llvm.values import I8, I32, I64, Integer, LaneType, Pointer, Value, ValueOrNumber, Variable


class Builder:
    """Collects LLVM instructions as text, which is several times quicker than `llvmlite.ir`."""

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine, self.name = machine, name
        self._arguments: list[Value | Pointer] = []
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._callees: list[Kernel] = []
        self._names = (f"v{number}" for number in itertools.count())

    def pointer(self, kind: LaneType = I8) -> Pointer:
        """Declares the function's next argument as an address."""
        argument = Pointer(self, f"%{next(self._names)}", kind)
        self._arguments.append(argument)
        return argument

    def integer(self) -> Value:
        """Declares the function's next argument as a 64-bit integer."""
        argument = Value(self, f"%{next(self._names)}", I64)
        self._arguments.append(argument)
        return argument

    def pointers(self, *kinds: LaneType) -> list[Pointer]:
        return [self.pointer(kind) for kind in kinds]

    def integers(self, count: int) -> list[Value]:
        return [self.integer() for _ in range(count)]

    def finish(self, result: Integer = 0, *, optimised: bool = True) -> Kernel:
        """Compiles the function. Leaving it unoptimised halves the time, and suits one that only calls."""
        head = f"define i64 @{self.name}({', '.join(map(str, self._arguments))}) nounwind {{"
        source = "\n".join([head, *self._slots, *self._lines, f"ret {self.index(result)}", "}"])
        types = [ctypes.c_void_p if isinstance(a, Pointer) else ctypes.c_int64 for a in self._arguments]
        return Kernel(self.machine, self.name, source, types, self._callees, optimised)

    def early_return(self, result: Value) -> None:
        self._lines += [f"ret {result}", f"{next(self._names)}:"]

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, expression: str) -> str:
        name = f"%{next(self._names)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def value(self, expression: str, kind: LaneType, lanes: int = 1) -> Value:
        return Value(self, self.assign(expression), kind, lanes)

    def constant(self, number: float, kind: LaneType = I64, lanes: int = 1) -> Value:
        literal = kind.literal(number)
        return Value(self, literal if lanes == 1 else f"splat ({kind.name} {literal})", kind, lanes)

    def opaque(self, number: float, kind: LaneType) -> Value:
        """Returns a constant that the compiler cannot simplify away."""
        slot = self.stack(kind, 1)
        slot[0] = number
        return slot.load_volatile(0, 1)

    def index(self, number: Integer) -> Value:
        return number if isinstance(number, Value) else self.constant(number)

    def broadcast(self, *operands: ValueOrNumber, lanes: int = 1) -> list[Value]:
        """Gives all operands the same number of lanes, and Python numbers the lane type of the others."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        kind, lanes = values[0].kind if values else I64, max([lanes, *(value.lanes for value in values)])
        return [o.splat(lanes) if isinstance(o, Value) else self.constant(o, kind, lanes) for o in operands]

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", I32, lanes)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """Returns a mask that is true in the first `count` lanes."""
        return self.lane_numbers(lanes) < count.at_most(lanes).at_least(0).to(I32)

    def first_bits(self, count: Value) -> Value:
        """Returns a 64-bit word with its lowest `count` bits set."""
        return (count >= 64).select(-1, (1 << count.at_least(0).at_most(63)) - 1)

    def at(self, address: Integer, kind: LaneType) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {self.index(address)} to ptr"), kind)

    def stack(self, kind: LaneType, count: int) -> Pointer:
        """Allocates an array that lasts until the function returns."""
        name = f"%{next(self._names)}"
        self._slots.append(f"{name} = alloca [{count} x {kind.name}], align 64")
        return Pointer(self, name, kind)

    def variable(self, initial: ValueOrNumber, kind: LaneType = I64, lanes: int = 1) -> Variable:
        return Variable(initial if isinstance(initial, Value) else self.constant(initial, kind, lanes))

    def intrinsic(self, name: str, kind: LaneType, lanes: int, *arguments: Value | Pointer) -> Value:
        text = f"call {kind.spelled(lanes)} @llvm.{name}({', '.join(map(str, arguments))})"
        return self.value(text, kind, lanes)

    def call(self, callee: Kernel, *arguments: Integer | Pointer | None) -> Value:
        """Calls another kernel. None is a null pointer."""
        assert len(arguments) == len(callee.argument_types)
        self._callees.append(callee)
        return self.call_address(callee.address, *arguments)

    def call_address(self, function: Integer, *arguments: Integer | Pointer | None) -> Value:
        """Calls any C function whose arguments are integers and addresses."""
        spelled = (
            "ptr null" if a is None else f"i64 {a}" if isinstance(a, int) else str(a) for a in arguments
        )
        return self.value(f"call i64 {self.at(function, I8).name}({', '.join(spelled)})", I64)

    def _continue_at(self, target: str, label: str) -> None:
        self._lines += [f"br label %{target}", f"{label}:"]

    def _branch(self, condition: Value, otherwise: str) -> None:
        taken = next(self._names)
        self._lines += [f"br {condition}, label %{taken}, label %{otherwise}", f"{taken}:"]

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Emits an `if`. Values made inside it are undefined afterwards, unless put in a `Variable`."""
        done = next(self._names)
        self._branch(condition.apply("expect", 0) if rarely else condition, done)
        yield
        self._continue_at(done, done)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emits a `while` loop."""
        head, done = next(self._names), next(self._names)
        self._continue_at(head, head)
        self._branch(condition(), done)
        yield
        self._continue_at(head, done)

    @contextmanager
    def loop(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.value < stop):
            current = counter.value
            yield current
            counter.value = current + step

    def vectors(self, start: Integer, stop: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Emits a vectorised loop from `start`, a multiple of `lanes`, and yields offsets and masks.

        The body of the Python `for` runs twice: for the whole vectors with no mask, and for the masked tail.
        """
        whole = stop & -lanes
        with self.loop(start, whole, lanes) as offset:
            yield offset, None
        if lanes > 1:
            with self.when(whole < stop):
                yield whole, self.first_lanes(stop - whole, lanes)

    def fence(self, ordering: str) -> None:
        self.emit(f"fence {ordering}")

    def pause(self) -> None:
        """Idles for some tens of cycles, in a loop that waits for another thread."""
        hint = "x86.sse2.pause()" if self.machine.is_x86 else "aarch64.isb(i32 15)"
        self.emit(f"call void @llvm.{hint}")

    def see_new_code(self) -> None:
        """Discards the instructions fetched so far. ARM needs that to run what another thread compiled."""
        if not self.machine.is_x86:
            self.emit("call void @llvm.aarch64.isb(i32 15)")

    def acquire(self, lock: Pointer) -> None:
        """Spins until no other thread holds the lock, a 64-bit integer that is otherwise 0."""
        with (
            self.repeat(lambda: self.value(f"atomicrmw xchg {lock}, i64 1 acquire", I64).differs(0)),
            # Waiting only reads, as writes would keep taking the cache line from the thread with the lock.
            self.repeat(lambda: lock.atomic_load().differs(0)),
        ):
            self.pause()

    def release(self, lock: Pointer) -> None:
        self.emit(f"store atomic i64 0, {lock} release, align 8")

    @contextmanager
    def each_bit(self, word: Value) -> Iterator[Value]:
        """Loops over the positions of the set bits, from the lowest."""
        left = Variable(word)
        with self.repeat(lambda: left.value.differs(0)):
            current = left.value
            yield current.lowest_bit()
            left.value = current & (current - 1)
