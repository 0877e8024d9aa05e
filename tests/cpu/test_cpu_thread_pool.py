"""Schedules, and the helpers that wait for them in native code."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from xpdist._engines import cpu
from xpdist._engines.cpu.tasks import scheduled
from xpdist._engines.cpu.tuning import LONGEST_TASK
from xpdist._engines.pairs import Corpus
from xpdist._llvm.builder import Builder
from xpdist._llvm.native import address
from xpdist._llvm.thread_pool import PAUSES
from xpdist._llvm.values import I64

BRIEF, LONG = LONGEST_TASK // 2, 2**50


@cache
def marking_kernel():
    """Counts a visit to its task, notes its scratch, and returns its number if nobody else wrote there."""
    builder = Builder(cpu.load().machine, "mark")
    call, (number, pauses), scratch = builder.pointer(I64), builder.integers(2), builder.pointer(I64)
    marks = builder.at(call[0], I64) + number * 2
    marks.atomic_add(1)
    marks[1], scratch[0] = scratch.address(), number
    with builder.loop(0, pauses):
        builder.pause()
    return builder.finish(scratch.atomic_load())


@cache
def meeting_kernel():
    """Waits until two threads are in it. The second to come then lingers."""
    builder = Builder(cpu.load().machine, "meet")
    arrivals = builder.at(builder.pointer(I64)[0], I64)
    pauses = arrivals.atomic_add(1) * 20 * PAUSES
    with builder.repeat(lambda: arrivals.atomic_load() < 2):
        builder.pause()
    with builder.loop(0, pauses):
        builder.pause()
    return builder.finish(1)


def marking(count, threads, work=BRIEF, scratch=8, pauses=50):
    tasks = [(marking_kernel(), (number, pauses), 3) for number in range(count)]
    return scheduled(tasks, work, threads, [scratch])


def call_with(array):
    return np.int64(address(array)).tobytes()


def check(schedule, count):
    marks, progress = np.zeros((count, 2), np.int64), []
    assert schedule.run(call_with(marks), progress.append) == sum(range(count))
    assert (marks[:, 0] == 1).all()
    assert len(set(marks[:, 1])) <= schedule.threads
    assert not (marks[:, 1] % 64).any()
    assert sum(progress) == 3 * count


def meet():
    arrivals, tasks = np.zeros(1, np.int64), [(meeting_kernel(), (), 0)] * 2
    check(marking(9, 2), 9)
    time.sleep(0.1)
    return scheduled(tasks, BRIEF, 2).run(call_with(arrivals))


@pytest.mark.parametrize("work", [0, BRIEF, LONG])
@pytest.mark.parametrize("scratch", [8, 2**15 + 1])
@pytest.mark.parametrize(("count", "threads"), [(1, 4), (7, 1), (2, 2), (61, 5)])
def test_every_task_runs_once_with_scratch_of_its_own(work, scratch, count, threads):
    schedule = marking(count, threads, work, scratch)
    for _ in range(20):
        check(schedule, count)


def test_a_sleeping_helper_is_woken_and_waited_for():
    assert [meet(), meet()] == [2, 2]


def test_many_threads_lead_at_once():
    schedule = marking(9, 4)

    def lead(_):
        for turn in range(300):
            check(schedule, 9)
            time.sleep(2e-4 * (turn % 50 == 0))

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lead, range(8)))


def test_idle_helpers_use_no_processor_time():
    script = """if True:
        import time, threading, numpy as np, xpdist as xd
        x = np.ones((400, 100), np.float32)
        for _ in range(50):
            xd.cdist(x, x, threads=3)
        helpers = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name == "xpdist"]
        assert len(helpers) == 2
        # On a busy machine a helper gives way so often that its short watch may end much later.
        times = [list(map(time.clock_gettime, helpers))]
        while len(times) < 3 or times[-1] != times[-3]:
            time.sleep(0.05)
            times.append(list(map(time.clock_gettime, helpers)))
            assert sum(times[-1]) - sum(times[0]) < 0.02
        xd.cdist(x, x, threads=3)
    """
    if not hasattr(time, "pthread_getcpuclockid"):
        pytest.skip("needs the clocks of threads")
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_threads_that_are_only_coroutines_do_not_stop_the_caller():
    script = """if True:
        import threading, numpy as np, xpdist as xd
        # As with gevent, a thread runs inside the one that starts it until it yields.
        threading.Thread.start = threading.Thread.run
        x = np.ones((400, 100), np.float32)
        assert not xd.cdist(x, x, threads=3).any()
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_helpers_of_its_own():
    check(marking(9, 3), 9)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        passed = False
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            passed = meet() == 2 and threading.active_count() == 2
        finally:
            os._exit(not passed)
    assert os.waitpid(child, 0)[1] == 0


def test_an_interrupt_stops_a_long_schedule():
    marks, schedule = np.zeros((5000, 2), np.int64), marking(5000, 2, LONG, pauses=PAUSES)

    def interrupt(_):
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        schedule.run(call_with(marks), interrupt)
    assert 0 < marks[:, 0].sum() < 5000


@pytest.mark.parametrize("option", ["threads=1", "engine='portable'"])
def test_options_of_a_call_hold_while_its_rows_are_packed_or_learnt_from(option):
    script = f"""if True:
        import threading, numpy as np, xpdist as xd
        x = np.ones((2000, 1000))
        for metric in ("jaccard", "jaccard", "gower"):
            xd.cdist(x, x[:2], metric, {option})
        assert threading.active_count() == 1
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_derives_what_another_thread_had_begun_to():
    corpus, steps = Corpus(np.ones((1, 1, 1))), threading.Barrier(2)
    builder = threading.Thread(target=corpus.derived, args=("codes", lambda: (steps.wait(), steps.wait())))
    builder.start()
    steps.wait()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        os._exit(corpus.derived("codes", int))
    steps.wait()
    builder.join()
    assert os.waitpid(child, 0)[1] == 0
