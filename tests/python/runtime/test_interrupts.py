"""Signals reach a call while it computes, and a command at any time."""

import contextlib
import itertools
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import samebits as sb
from support import assert_same_bytes, build, normal

CHAIN = """(float[n, 1024] x, int64 count) => (float[n, 1024] y) {
    y = Loop<body = step (int64 i, bool go, float[n, 1024] a) => (bool on, float[n, 1024] c) {
        on = Identity(go)
        b = MatMul(a, weight)
        c = Tanh(b)
    }>(count, "", x)
}"""
# One node that would take hours, on little memory.
POOL = """(float[1, 1, n] x) => (float[1, 1, m] y) {
    y = MaxPool<kernel_shape = [1000000]>(x)
}"""


@contextlib.contextmanager
def ticking(handler):
    """Signals after every 20 ms of work. Signals that wait for a call to end count as one."""
    usual = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def press_ctrl_c():
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    raise KeyboardInterrupt


@pytest.fixture
def chain(save):
    return save(build(CHAIN, weight=normal(1024, 1024) / 32))


def feeds(rows, count):
    return {"x": normal(rows, 1024), "count": np.array(count)}


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_a_loop_and_the_session_stays_sound(chain, threads):
    session = sb.Session(chain, threads)
    (before,) = session.run(None, feeds(200, 2))
    endless = feeds(200, 10**6)
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c):
        session.run(None, endless)
    assert_same_bytes(session.run(None, feeds(200, 2))[0], before)


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_one_long_node(save, threads):
    session, x = sb.Session(save(build(POOL)), threads), np.zeros((1, 1, 3 * 10**6), np.float32)
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c):
        session.run(None, {"x": x})


def test_a_handler_may_run_the_model_that_it_interrupted(chain):
    session = sb.Session(chain, 2)
    small, inner = feeds(3, 1), []
    (expected,) = session.run(None, small)
    for count in (4**power for power in itertools.count(2)):  # until a run is long enough
        large = feeds(200, count)
        inner.clear()
        with ticking(lambda: inner.extend(session.run(None, small))):
            (outer,) = session.run(None, large)
        if len(inner) > 2:
            break
    assert_same_bytes(outer, session.run(None, large)[0])
    for result in inner:
        assert_same_bytes(result, expected)


def test_handlers_run_while_one_long_line_is_sorted(save):
    top = build("(float[n] x, int64[1] k) => (float[m] y, int64[m] i) { y, i = TopK(x, k) }")
    session, x, ticks = sb.Session(save(top), 1), normal(2 * 10**7), itertools.count(1)
    with pytest.raises(KeyboardInterrupt), ticking(lambda: next(ticks) == 3 and press_ctrl_c()):
        session.run(None, {"x": x, "k": np.array([x.size])})


def test_ctrl_c_stops_a_range_search():
    x = normal(10**6)
    with pytest.raises(KeyboardInterrupt), ticking(press_ctrl_c):
        sb.choose_qparams_optimized(x, x.size, 2**20, 1.0, 4)


def test_a_handler_finds_an_observer_without_the_batch_or_with_all_of_it():
    x = np.tile(np.arange(64, dtype=np.float32), 2**19)
    observer, states, refusals = sb.Observer(calibration="percentile,99").update(x[:9]), set(), []
    before, empty = pickle.dumps(observer), sb.Observer(calibration="percentile,99")

    def look():
        states.add(pickle.dumps(observer))
        try:
            observer.merge(empty)
        except sb.Error as error:
            refusals.append(str(error))

    whole = {before}
    while before not in states or not refusals:  # until a signal has come inside a call
        before = pickle.dumps(observer)
        with ticking(look):
            observer.update(x)
        whole.add(pickle.dumps(observer))
        assert states <= whole
    assert "a signal handler cannot change an observer" in refusals[0]


def run_command(prelude, *arguments):
    code = (
        f"import os, runpy, signal, sys\n{prelude}\nrunpy.run_module('samebits', {{}}, '__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        capture_output=True,
        text=True,
        timeout=60,
        # A test run in the background would pass on its indifference to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("module", ["numpy", "typer", "samebits._core"])
def test_ctrl_c_during_start_up_prints_nothing(module):
    hook = f"lambda event, what: event == 'import' and what[0] == {module!r}"
    done = run_command(f"sys.addaudithook({hook} and signal.raise_signal(2))", "info")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


WAYWARD = """
import concurrent.futures, time
from samebits import _core
class Finalized:
    def __del__(self):
        signal.raise_signal(2)
def swallows():
    Finalized()
    time.sleep(600)
def waits():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 600)
        signal.raise_signal(2)
def disguises():
    try:
        signal.raise_signal(2)
    except BaseException:
        raise ImportError("something else")
_core.default_backend = """


@pytest.mark.parametrize("library", ["swallows", "waits", "disguises"])
def test_ctrl_c_ends_a_command_whatever_a_library_makes_of_it(library):
    done = run_command(WAYWARD + library, "info")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")
