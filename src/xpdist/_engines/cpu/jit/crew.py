"""Threads that wait for tasks in native code, and so join a call within a microsecond or two.

A helper watches its seat for about a tenth of a millisecond after each call, and then sleeps. It touches a
call's memory only while the caller is inside `Crew.lead`, so no exception can free that memory under it.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from xpdist._engines.cpu.jit.builder import Builder
from xpdist._engines.cpu.jit.machine import Machine
from xpdist._engines.cpu.jit.native import CACHE_LINE, Kernel, cached
from xpdist._engines.cpu.jit.records import Fields, Record, record
from xpdist._engines.cpu.jit.values import I8, I64, Pointer, Value

MOST_ARGUMENTS = 16
STACK_SCRATCH = 2**15
MOST_HELPERS = 1024
PAUSES, PAUSES_A_YIELD = 4096, 128

# A seat is a state and a lock to sleep on, apart from the others. Any other state is the address of an offer.
_SEAT, _WATCHING, _ASLEEP, _WORKING = 16, 0, 1, 2
# An offer is on the leader's stack: its order, the next task, the threads that have joined, the sum of the
# results, and the helpers to wait for. The leader adds `_WAITING` to those before it sleeps on `_LOCK`.
_ORDER, _NEXT, _JOINED, _TOTAL, _PENDING, _LOCK = range(6)
_WAITING = 2**32


@record
class Order(Record):
    """What `Crew.lead` takes, followed by the call whose address is each task's first argument."""

    scratch: int
    """For all threads, or 0 if `STACK_SCRATCH` is enough for each."""
    woken: int
    """How many helpers are worth waking. The rest take part only if they are watching."""
    seats: int
    helpers: int
    tasks: int
    """Each is a kernel's address and its further arguments, of which those from `first_part` are offsets
    into the thread's scratch."""
    count: int
    task_size: int
    first_part: int
    scratch_size: int


def _function(name: str, library: Any = ctypes.pythonapi) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _held_lock(builder: Builder) -> Value:
    # Python's own locks work on every system, and without the GIL.
    lock = builder.call_address(_function("PyThread_allocate_lock"))
    _take(lock)
    return lock


def _take(lock: Value) -> None:
    lock.builder.call_address(_function("PyThread_acquire_lock"), lock, 1)


def _give(lock: Value) -> None:
    lock.builder.call_address(_function("PyThread_release_lock"), lock)


def _spin(builder: Builder, waiting: Callable[[], Value], *, yielding: bool) -> None:
    turns = builder.variable(0)
    with builder.repeat(lambda: waiting() & (turns.value < PAUSES)):
        builder.pause()
        turns.value += 1
        if yielding and sys.platform != "win32":
            with builder.when((turns.value % PAUSES_A_YIELD).equals(0)):
                builder.call_address(_function("sched_yield", ctypes.CDLL(None)))


@cached
def _draw_kernel(machine: Machine) -> Kernel:
    """Runs an offer's tasks until none is left, as its thread number `member`."""
    builder = Builder(machine, "draw")
    offer, member = builder.pointer(I64), builder.integer()
    order = Fields(Order, builder.at(offer[_ORDER], I64))
    own, arguments = builder.stack(I8, STACK_SCRATCH).address(), builder.stack(I64, MOST_ARGUMENTS)
    given = order["scratch"].rounded_up(CACHE_LINE) + member * order["scratch_size"]
    scratch, number = order["scratch"].equals(0).select(own, given), builder.variable((offer + _NEXT).add(1))
    with builder.loop(0, MOST_ARGUMENTS) as place:
        arguments[place] = 0
    total, call = builder.variable(0), order.end()
    with builder.repeat(lambda: number.value < order["count"]):
        task = order.pointer("tasks", I64) + number.value * order["task_size"]
        with builder.loop(1, order["task_size"]) as place:
            arguments[place] = task[place] + (place >= order["first_part"]).select(scratch, 0)
        # In the C convention, arguments that a function does not take are harmless.
        total.value += builder.call_address(task[0], call, *(arguments[p] for p in range(1, MOST_ARGUMENTS)))
        number.value = (offer + _NEXT).add(1)
    return builder.finish(total.value, optimised=False)


@cached
def _serve_kernel(machine: Machine) -> Kernel:
    builder = Builder(machine, "serve")
    seat = builder.pointer(I64)
    seat[1] = lock = _held_lock(builder)
    seat.exchange_if(_WORKING, _WATCHING)
    with builder.repeat(lambda: seat.exists()):
        _spin(builder, lambda: seat.shared().equals(_WATCHING), yielding=True)
        with builder.when(seat.exchange_if(_WATCHING, _ASLEEP)):
            _take(lock)
        state = seat.shared()
        with builder.when(state > _WORKING), builder.when(seat.exchange_if(state, _WORKING)):
            offer = builder.at(state, I64)
            (offer + _TOTAL).add(builder.call(_draw_kernel(machine), offer, (offer + _JOINED).add(1)))
            seat.exchange_if(_WORKING, _WATCHING)
            with builder.when((offer + _PENDING).add(-1).equals(_WAITING + 1)):
                _give(offer[_LOCK])
    return builder.finish(optimised=False)


@cached
def _lead_kernel(machine: Machine) -> Kernel:
    builder = Builder(machine, "lead")
    order, offer = Fields(Order, builder.pointer(I64)), builder.stack(I64, 8)
    offer[_ORDER], offer[_NEXT], offer[_JOINED], offer[_TOTAL], offer[_PENDING] = (
        order.base.address(),
        0,
        1,
        0,
        0,
    )
    seats, asked, passed = order.pointer("seats", I64), builder.variable(0), builder.variable(0)
    with builder.when(order["helpers"] > 0):
        count = seats.shared()
        with builder.repeat(lambda: (passed.value < count) & (asked.value < order["helpers"])):
            passed.value += 1
            seat = seats + passed.value * _SEAT
            state = seat.shared()
            free = state.equals(_WATCHING) | (state.equals(_ASLEEP) & (asked.value < order["woken"]))
            with builder.when(free), builder.when(seat.exchange_if(state, offer.address())):
                asked.value += 1
                with builder.when(state.equals(_ASLEEP)):
                    _give(seat[1])
    total = builder.call(_draw_kernel(machine), offer, 0)
    with builder.when(asked.value > 0):
        with builder.loop(1, passed.value + 1) as place:
            asked.value -= (seats + place * _SEAT).exchange_if(offer.address(), _WATCHING).to(I64)
        _wait_for_helpers(offer, asked.value)
    return builder.finish(total + offer[_TOTAL], optimised=False)


def _wait_for_helpers(offer: Pointer, started: Value) -> None:
    builder, pending = offer.builder, offer + _PENDING
    pending.add(started)
    _spin(builder, lambda: pending.shared().differs(0), yielding=False)
    with builder.when(pending.shared().differs(0)):
        offer[_LOCK] = lock = _held_lock(builder)
        with builder.when(pending.add(_WAITING).differs(0)):
            _take(lock)
        _give(lock)
        builder.call_address(_function("PyThread_free_lock"), lock)


class Crew:
    """The helpers of a process, which any number of threads may lead at once."""

    def __init__(self, machine: Machine) -> None:
        self._serve, self.lead = _serve_kernel(machine).run, _lead_kernel(machine).run
        # Never freed, as a helper may still be watching while the interpreter shuts down.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.seats = allocate(_function("PyMem_Calloc"))((MOST_HELPERS + 1) * _SEAT, I64.size)
        """Their number, and after it each helper's seat."""
        self._words = (ctypes.c_int64 * ((MOST_HELPERS + 1) * _SEAT)).from_address(self.seats)
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._growing = threading.Lock()
        self._words[0] = self.size = 0

    def grow(self, helpers: int) -> None:
        with self._growing:
            while self.size < min(helpers, MOST_HELPERS):
                # Counted first, so that an interrupt cannot leave two threads to share a seat.
                self.size += 1
                self._words[self.size * _SEAT], self._words[0] = _WORKING, self.size
                given = self.seats + self.size * _SEAT * I64.size, threading.get_native_id()
                try:
                    threading.Thread(target=self._sit, args=given, name="xpdist", daemon=True).start()
                except RuntimeError:
                    # The process may start no more threads, and callers can do the work alone.
                    return

    def _sit(self, seat: int, starter: int) -> None:
        # Under gevent a new thread is only a coroutine of its starter's, which serving would stop for good.
        if threading.get_native_id() != starter:
            self._serve(seat)


crew_for = cached(Crew)
