"""Ctrl-C at any point and any number of times, and callers whose threads have little stack."""

import subprocess
import sys
import textwrap

import pytest

# Each call is long enough to be shared among threads in tasks that return to Python.
SETUP = """
import faulthandler, itertools, signal, sys, threading, numpy as np, xpdist as xd
faulthandler.dump_traceback_later(200, exit=True)
x = np.random.default_rng(0).random((2400, 256), dtype="float32")
calls = [
    lambda: [xd.cdist(x[:1700], x, "manhattan", threads=3, max_memory=2**28)],
    lambda: xd.knn(x, k=3, p=1, threads=3),
    lambda: [xd.squareform(x.ravel()[: 1100 * 1099 // 2])],
]
expected = [call() for call in calls]

def check_from_another_thread():
    found = []
    thread = threading.Thread(target=lambda: found.extend(call() for call in calls))
    thread.start()
    thread.join()
    assert len(found) == len(calls)
    assert all(np.array_equal(a, b) for pair in zip(found, expected) for a, b in zip(*pair))
"""


def run(script):
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_an_interrupt_at_any_point_stops_the_call_and_leaves_nothing_behind():
    script = """
        # These are the points at which Python looks for signals.
        POINTS = ("call", "c_return")

        def interrupted(call, after):
            events = itertools.count()

            def profile(frame, event, _):
                # Python itself discards an exception that strikes while a generator is being collected.
                if event in POINTS and not frame.f_code.co_flags & 0x20 and next(events) == after:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(profile)
                call()
            except KeyboardInterrupt:
                return True
            finally:
                sys.setprofile(None)
            assert next(events) <= after, "the interrupt was lost"
            return False

        for call in calls:
            after = 0
            while interrupted(call, after):
                after += 1 + after // 60
            assert after > 10
        check_from_another_thread()
    """
    run(SETUP + textwrap.dedent(script))


@pytest.mark.skipif(sys.platform == "win32", reason="needs setitimer")
def test_many_interrupts_leave_no_thread_writing_to_freed_memory():
    script = """
        def interrupt(_, frame):
            if "xpdist" in frame.f_code.co_filename:
                raise KeyboardInterrupt

        sys.unraisablehook = lambda _: None
        signal.signal(signal.SIGALRM, interrupt)
        stopped = 0
        for turn in range(60):
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + turn), 5e-5)
            try:
                calls[turn % len(calls)]()
            except KeyboardInterrupt:
                stopped += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert stopped > 10
        check_from_another_thread()
    """
    run(SETUP + textwrap.dedent(script))


def test_first_calls_work_in_a_thread_with_a_small_stack():
    run("""
        import threading, numpy as np, xpdist as xd
        x, found = np.random.default_rng(0).random((3000, 64), dtype="float32"), []

        def calls():
            found.append(xd.cdist(x, x, "cosine", threads=2).diagonal().max())
            found.append(xd.knn(x, x, k=3, threads=2).values[:, 0].max())
            found.append(xd.knn(x, x.repeat(9, axis=0), k=3, threads=2).values.max())
            found.append(xd.within(x, x, radius=0.1, p=1.5, threads=2).values.max())

        threading.stack_size(2**16)
        thread = threading.Thread(target=calls)
        thread.start()
        thread.join()
        assert found == [0, 0, 0, 0]
        assert threading.stack_size() == 2**16
    """)
