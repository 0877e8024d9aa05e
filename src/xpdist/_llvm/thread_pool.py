"""The thread pool. Its workers wait in native code, and so join a job within a microsecond or two.

A worker spins on its slot for about a tenth of a millisecond after each job, and then sleeps. Posting a job,
working on it and waiting for the workers are all one native call, `ThreadPool.run`. No Python exception can
unwind that call, so an interrupt never frees memory that a worker still uses, nor leaves the pool locked.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

from xpdist._llvm.builder import Builder
from xpdist._llvm.machine import Machine, host
from xpdist._llvm.native import CACHE_LINE, Kernel, cached
from xpdist._llvm.records import Record, RecordView, record
from xpdist._llvm.values import I64, Integer, Pointer, Value

MOST_ARGUMENTS = 16
MOST_WORKERS = 1024
PAUSES, PAUSES_A_YIELD = 4096, 128

# A slot holds a worker's state and the lock that it sleeps on, and is this many words from the next slot.
_SLOT = 16
# Any state but these is the address of the `_Job` that the worker is asked to join.
_SPINNING, _ASLEEP, _WORKING = 0, 1, 2
# The caller adds this to a job's `pending` count before it sleeps.
_CALLER_ASLEEP = 2**32


@record
class TaskList(Record):
    """The argument of `ThreadPool.run`. The bytes after it are the first argument of every task."""

    scratch: int
    """The address of `scratch_size` bytes for each thread."""
    woken: int
    """How many sleeping workers are worth waking. The others take part only if they are still spinning."""
    slots: int
    workers: int
    tasks: int
    """The address of a table. Each row is a kernel's address, followed by its further arguments."""
    count: int
    task_size: int
    first_offset: int
    """The arguments from this one on are offsets into the thread's scratch."""
    scratch_size: int


@record
class _Job(Record):
    """The state that the threads of one run share. It lives on the caller's stack."""

    task_list: int
    next_task: int
    joined: int
    total: int
    pending: int
    lock: int


def _c_call(
    builder: Builder, name: str, *arguments: Integer | Pointer, library: Any = ctypes.pythonapi
) -> Value:
    return builder.call_address(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0, *arguments)


def _held_lock(builder: Builder) -> Value:
    # Python's own locks work on every system, and need no GIL.
    lock = _c_call(builder, "PyThread_allocate_lock")
    _c_call(builder, "PyThread_acquire_lock", lock, 1)
    return lock


def _spin(builder: Builder, waiting: Callable[[], Value], *, yielding: bool) -> None:
    turns = builder.variable(0)
    with builder.repeat(lambda: waiting() & (turns.value < PAUSES)):
        builder.pause()
        turns.value += 1
        if yielding and sys.platform != "win32":
            with builder.when((turns.value % PAUSES_A_YIELD).equals(0)):
                _c_call(builder, "sched_yield", library=ctypes.CDLL(None))


@cached
def _task_loop_kernel(machine: Machine) -> Kernel:
    """Runs a job's tasks until none is left, and returns the sum of their results."""
    builder = Builder(machine, "task_loop")
    job, thread = RecordView(_Job, builder.pointer(I64)), builder.integer()
    listed, arguments = RecordView(TaskList, job.pointer("task_list")), builder.stack(I64, MOST_ARGUMENTS)
    scratch = listed["scratch"].rounded_up(CACHE_LINE) + thread * listed["scratch_size"]
    with builder.loop(0, MOST_ARGUMENTS) as place:
        arguments[place] = 0
    total, number = builder.variable(0), builder.variable(job.place("next_task").atomic_add(1))
    call = listed.end()
    with builder.repeat(lambda: number.value < listed["count"]):
        task = listed.pointer("tasks", I64) + number.value * listed["task_size"]
        with builder.loop(1, listed["task_size"]) as place:
            arguments[place] = task[place] + (place >= listed["first_offset"]).select(scratch, 0)
        # In the C convention, arguments that a function does not take are harmless.
        total.value += builder.call_address(task[0], call, *(arguments[p] for p in range(1, MOST_ARGUMENTS)))
        number.value = job.place("next_task").atomic_add(1)
    return builder.finish(total.value, optimised=False)


@cached
def _worker_kernel(machine: Machine) -> Kernel:
    builder = Builder(machine, "worker")
    slot = builder.pointer(I64)
    slot[1] = lock = _held_lock(builder)
    with builder.repeat(lambda: slot.exists()):
        _spin(builder, lambda: slot.atomic_load().equals(_SPINNING), yielding=True)
        with builder.when(slot.compare_exchange(_SPINNING, _ASLEEP)):
            _c_call(builder, "PyThread_acquire_lock", lock, 1)
        state = slot.atomic_load()
        with builder.when(state > _WORKING), builder.when(slot.compare_exchange(state, _WORKING)):
            builder.see_new_code()
            job = RecordView(_Job, builder.at(state, I64))
            thread = job.place("joined").atomic_add(1)
            job.place("total").atomic_add(builder.call(_task_loop_kernel(machine), job.base, thread))
            slot.compare_exchange(_WORKING, _SPINNING)
            with builder.when(job.place("pending").atomic_add(-1).equals(_CALLER_ASLEEP + 1)):
                _c_call(builder, "PyThread_release_lock", job["lock"])
    return builder.finish(optimised=False)


@cached
def _run_kernel(machine: Machine) -> Kernel:
    """It is called with the GIL, which it gives up until every thread has finished."""
    builder = Builder(machine, "run")
    listed, job = RecordView(TaskList, builder.pointer(I64)), RecordView(_Job, builder.stack(I64, 8))
    job["task_list"], job["joined"] = listed.base.address(), builder.index(1)
    job["next_task"] = job["total"] = job["pending"] = builder.index(0)
    thread_state = _c_call(builder, "PyEval_SaveThread")
    slots, asked, passed = listed.pointer("slots", I64), builder.variable(0), builder.variable(0)
    with builder.when(listed["workers"] > 0):
        count = slots.atomic_load()
        with builder.repeat(lambda: (passed.value < count) & (asked.value < listed["workers"])):
            passed.value += 1
            slot = slots + passed.value * _SLOT
            state = slot.atomic_load()
            free = state.equals(_SPINNING) | (state.equals(_ASLEEP) & (asked.value < listed["woken"]))
            with builder.when(free), builder.when(slot.compare_exchange(state, job.base.address())):
                asked.value += 1
                with builder.when(state.equals(_ASLEEP)):
                    _c_call(builder, "PyThread_release_lock", slot[1])
    total = builder.call(_task_loop_kernel(machine), job.base, 0)
    with builder.when(asked.value > 0):
        # The job is withdrawn from workers that have not joined it yet, so that nobody waits for them.
        with builder.loop(1, passed.value + 1) as place:
            asked.value -= (slots + place * _SLOT).compare_exchange(job.base.address(), _SPINNING).to(I64)
        _wait_for_workers(job, asked.value)
    _c_call(builder, "PyEval_RestoreThread", thread_state)
    return builder.finish(total + job["total"], optimised=False)


def _wait_for_workers(job: RecordView, joined: Value) -> None:
    builder, pending = joined.builder, job.place("pending")
    pending.atomic_add(joined)
    _spin(builder, lambda: pending.atomic_load().differs(0), yielding=False)
    with builder.when(pending.atomic_load().differs(0)):
        job["lock"] = lock = _held_lock(builder)
        with builder.when(pending.atomic_add(_CALLER_ASLEEP).differs(0)):
            _c_call(builder, "PyThread_acquire_lock", lock, 1)
        _c_call(builder, "PyThread_release_lock", lock)
        _c_call(builder, "PyThread_free_lock", lock)


@cached
def _python_task_kernel(machine: Machine) -> Kernel:
    """A task whose call is the id of a Python function, and the address of a flag to set if that raises.

    The exception stays pending in its thread, and `ThreadPool.run` raises it once the workers have finished.
    Only the calling thread may leave one, as nothing would ever raise a worker's.
    """
    builder = Builder(machine, "python_task")
    call = builder.pointer(I64)
    gil = _c_call(builder, "PyGILState_Ensure")
    with builder.when(_c_call(builder, "PyErr_Occurred").equals(0)):
        result = _c_call(builder, "PyObject_CallNoArgs", call[0])
        builder.at(call[1], I64).atomic_add(result.equals(0).to(I64))
        _c_call(builder, "Py_DecRef", result)
    _c_call(builder, "PyGILState_Release", gil)
    return builder.finish(optimised=False)


class ThreadPool:
    """The workers of a process. Any number of threads may run jobs on it at once."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._kernels = machine, (_worker_kernel(machine), _run_kernel(machine))
        holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
        self.run: Callable[[bytes], int] = holding_the_gil(self._kernels[1].address)
        # This memory is never freed, as a worker may still be spinning while the interpreter shuts down.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        self.slots = allocate(("PyMem_Calloc", ctypes.pythonapi))((MOST_WORKERS + 1) * _SLOT, I64.size)
        """The address of the number of slots, which the slots follow."""
        self._words = (ctypes.c_int64 * ((MOST_WORKERS + 1) * _SLOT)).from_address(self.slots)
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        self._growing, self._slot_numbers = threading.Lock(), itertools.count(1)
        # Slots are cleared now, since on ARM a caller could see a new worker counted before its slot changed.
        for number in range(1, self._words[0] + 1):
            self._words[number * _SLOT] = _SPINNING
        self._words[0] = self.size = 0

    def call_on_threads(self, function: Callable[[], object], count: int, failed: ctypes.c_int64) -> None:
        """Calls `function` `count` times, on as many threads as are free. It sets `failed` on an error."""
        kernel = _python_task_kernel(self._machine)
        self.grow(count - 1)
        table = (ctypes.c_int64 * count)(*[kernel.address] * count)
        listed = TaskList(0, count - 1, self.slots, count - 1, ctypes.addressof(table), count, 1, 1, 0)
        self.run(bytes(listed) + struct.pack("2q", id(function), ctypes.addressof(failed)))

    def grow(self, workers: int) -> None:
        """Starts threads until there are so many, and waits until each can be given a job."""
        with self._growing:
            while self.size < min(workers, MOST_WORKERS):
                ready = threading.Lock()
                ready.acquire()
                given = threading.get_native_id(), ready
                try:
                    threading.Thread(target=self._work, args=given, name="xpdist", daemon=True).start()
                except RuntimeError:
                    # The process may start no more threads, and callers can do the work alone.
                    return
                self.size += 1
                ready.acquire()

    def _work(self, starter: int, ready: threading.Lock) -> None:
        # Under gevent a new thread is only a coroutine of its starter's, which spinning would stop for good.
        if threading.get_native_id() == starter or (number := next(self._slot_numbers)) > MOST_WORKERS:
            ready.release()
            return
        self._words[0] = max(self._words[0], number)
        ready.release()
        self._kernels[0].run(self.slots + number * _SLOT * I64.size)


_pool_for = cached(ThreadPool)


def thread_pool() -> ThreadPool:
    machine = host()
    assert isinstance(machine, Machine)
    return _pool_for(machine)
