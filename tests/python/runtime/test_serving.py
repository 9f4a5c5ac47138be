"""A Session in a server: threads, forks, worker processes, and a long life."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import samebits as sb
from support import DATA, assert_same_bytes, build, normal, token_feeds

ENCODER = DATA / "encoder-int8-v1.onnx"

# A new process has no threads or memory of other libraries.
PRELUDE = """
import os, sys, time, threading, numpy as np, samebits as sb
session = sb.Session(sys.argv[1], 3)
"""


def output_of(code, model):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + code, model]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=300
    ).stdout


def wide_layer():
    return build("(float[n, 300] x) => (float[] y) { y = MatMul(x, w) }", w=normal(300, 300))


def test_python_runs_while_another_thread_is_inside_a_run(save):
    """The run loops until its input changes, which takes the GIL."""
    model = build("""(bool[1] go) => (int64[] y) {
        y = Loop(, go) <body = g (int64 i, bool[1] c) => (bool[1] d, int64 w) {
            d = And(c, go) w = Identity(i) }> }""")
    session = sb.Session(save(model), 1)
    go = np.array([True])
    stopper = threading.Timer(0.05, go.fill, [False])
    stopper.start()
    (iterations,) = session.run(None, {"go": go})
    stopper.join()
    assert iterations.tolist() == list(range(len(iterations)))


def test_forked_children_run_a_session_that_other_threads_are_using(save):
    code = """
x = np.ones((200, 300), np.float32)
expected = session.run(None, {"x": x})[0].tobytes()
def keep_busy():
    while not done:
        session.run(None, {"x": x})
done = False
other = threading.Thread(target=keep_busy)
other.start()
for _ in range(20):
    if (child := os.fork()) == 0:
        same = session.run(None, {"x": x})[0].tobytes() == expected
        os._exit(len(os.listdir("/proc/self/task")) if same else 0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
done = True
"""
    assert output_of(code, save(wide_layer())).split() == ["3"] * 20


def test_a_pickled_session_runs_in_a_worker_process():
    session = sb.Session(ENCODER, 2, backend="portable")
    feeds = token_feeds([5, 9], 32)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        there = pool.submit(session.run, None, feeds).result()
    assert_same_bytes(there[0], session.run(None, feeds)[0])


def test_a_pickle_keeps_the_options_and_survives_a_change_of_folder(tmp_path, monkeypatch):
    shutil.copy(ENCODER, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(sb.Session(Path("m.onnx"), 3, backend="portable"))
    monkeypatch.chdir(DATA)
    again = pickle.loads(pickled)
    assert (again.threads, again.backend) == (3, "portable")


def test_memory_does_not_grow_over_100000_runs_of_changing_shapes(save):
    model = build(
        """(float[n, m, 8] x, int64[n] ids) => (float[] y, int64[] places) {
            rows = Gather(w, ids) product = MatMul(x, w) y = Softmax(product)
            places = NonZero(rows) }""",
        w=normal(8, 8),
    )
    code = """
random = np.random.default_rng(0)
for stage in range(10):
    for n, m, index in random.integers(1, [40, 40, 9], (10_000, 3)).tolist():
        try:
            session.run(None, {"x": np.ones((n, m, 8), np.float32), "ids": np.full(n, index)})
        except ValueError:  # one index in eight is out of range
            pass
    print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
"""
    resident = [int(line) for line in output_of(code, save(model)).split()]
    # The smallest leak, of 32 bytes a run, would add 2.5 MB.
    assert resident[-1] - resident[1] < 1_000_000


def test_idle_workers_are_never_scheduled(save):
    code = """
others = set(os.listdir("/proc/self/task"))
session_before, session = session, sb.Session(sys.argv[1], 3)
session.run(None, {"x": np.ones((200, 300), np.float32)})
workers = set(os.listdir("/proc/self/task")) - others
def activity():
    lines = [line for name in workers for line in open(f"/proc/self/task/{name}/status")]
    return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]
while sum("sleeping" in line for line in activity()) < len(workers):
    time.sleep(0.1)
time.sleep(0.2)
before = activity()
time.sleep(1)
print(len(workers), activity() == before)
"""
    assert output_of(code, save(wide_layer())) == "2 True\n"
