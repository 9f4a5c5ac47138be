import contextlib
import fcntl
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import samebits as sb
import tiny
from samebits import _core
from samebits._base.files import publish
from samebits.models.resolve import open_model
from samebits.tasks import embedding_job
from support import (
    DATA,
    assert_one_message,
    assert_same_bytes,
    interrupted,
    normal,
    samebits,
    token_feeds,
)

COUNT, CHUNK = 2500, 1024


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.encoder(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join(tiny.texts(COUNT)))
    (tmp_path / "v.npy").write_bytes(b"precious")
    return "embed", "model", "texts.txt", "-o", "v.npy", "--pooling", "mean"


def expected(count=COUNT, **options):
    return sb.Embedder("model", pooling="mean").encode(tiny.texts(count), **options)


def run_job(path, texts, stop_after=None, restart=False, **options):
    done = []

    def advance(count):
        done.append(count)
        if stop_after is not None and sum(done) > stop_after:
            raise KeyboardInterrupt

    loading = {
        "pooling": options.pop("pooling", "mean"),
        "max_length": options.pop("max_length", None),
    }
    usual = dict.fromkeys(("prompt", "prompt_name", "truncate_dim", "ranges", "batch_size"))
    usual |= {"normalize_embeddings": False, "precision": "float32"}
    job = embedding_job.EmbeddingJob(open_model("model"), texts, loading, usual | options)
    with contextlib.nullcontext() if stop_after is None else pytest.raises(KeyboardInterrupt):
        return job.run(path, restart, lambda _: advance)


# Each chunk syncs its rows and then its state; the header and the rename follow the third.
@pytest.mark.parametrize(("call", "kept"), [(1, 0), (3, CHUNK), (4, CHUNK), (8, COUNT)])
def test_a_killed_job_resumes_to_the_same_bytes_on_another_backend(command, tmp_path, call, kept):
    assert interrupted("os.fsync", call, signal.SIGKILL, *command).returncode == -signal.SIGKILL
    assert (tmp_path / "v.npy").read_bytes() == b"precious"
    if kept < COUNT:
        with pytest.raises(ValueError):
            np.load(tmp_path / "v.npy.partial/rows")
    done = samebits(*command, "--json", "--threads", 3, SAMEBITS_BACKEND="portable")
    result = json.loads(done.stdout)
    assert (result["resumed"], result["truncated"]) == (kept, 25)
    assert done.stderr.count("were cut") == 1
    np.save("whole.npy", expected())
    assert (tmp_path / "v.npy").read_bytes() == (tmp_path / "whole.npy").read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {
        "model",
        "texts.txt",
        "v.npy",
        "whole.npy",
    }


def test_ctrl_c_and_a_full_disk_keep_the_old_file_and_the_work(command, tmp_path):
    stopped = interrupted("os.fsync", 3, signal.SIGINT, *command)
    assert (stopped.returncode, stopped.stdout) == (130, "")
    assert stopped.stderr == "note: 1024 rows are kept in 'v.npy.partial', to resume from\n"
    full = samebits(*command, limit=2200 * 32 * 4)
    assert full.returncode == 1 and "2048 rows are kept" in full.stderr
    assert full.stderr.endswith("error: cannot write 'v.npy': File too large\n")
    assert (tmp_path / "v.npy").read_bytes() == b"precious"
    piped = samebits(*command[:2], "-", *command[3:], stdin="\n".join(tiny.texts(COUNT)))
    assert "resuming after 2048 of 2500" in piped.stderr
    assert_same_bytes(np.load("v.npy"), expected())


def test_anything_that_would_change_the_bytes_refuses_to_resume(command, tmp_path, monkeypatch):
    path, texts = tmp_path / "v.npy", tiny.texts(COUNT)
    ranges = {"precision": "int8", "ranges": normal(2, 32) / 100 + [[-0.2], [0.2]]}

    def assert_refused(reason, texts=texts, **options):
        with pytest.raises(ValueError, match=f"begun with another {reason}; --restart"):
            run_job(path, texts, **ranges | options)

    run_job(path, texts, CHUNK, **ranges)
    assert_refused("input", [*texts[:-1], "another last text"])
    assert_refused("--pooling", pooling="max")
    assert_refused("--max-length", max_length=9)
    assert_refused("--prompt", prompt="a ")
    assert_refused("--precision", precision="uint8")
    assert_refused("--ranges", ranges=None)
    assert_refused("--truncate-dim", truncate_dim=32)
    assert_refused("--normalize-embeddings", normalize_embeddings=True)
    with monkeypatch.context() as patch:
        patch.setattr(_core, "ARITHMETIC_VERSION", _core.ARITHMETIC_VERSION + 1)
        assert_refused("arithmetic version")
    with monkeypatch.context() as patch:
        patch.setattr(_core, "normalize_rows", lambda rows: rows)
        assert_refused("vector for the same text")
    tiny.encoder(tmp_path / "model", seed=1)
    assert_refused("model")
    tiny.encoder(tmp_path / "model")
    assert run_job(path, texts, **ranges).resumed == CHUNK
    assert_same_bytes(np.load(path), expected(**ranges))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rows", lambda data: data[:-1]),
        ("rows", lambda data: data[:999] + b"\xff" + data[1000:]),
        ("state.json", lambda data: data[:50]),
        ("state.json", lambda data: b"[]"),
        ("state.json", lambda data: data.replace(b'"truncated": 11', b'"truncated": "11"')),
    ],
)
def test_damaged_work_is_refused_until_it_is_discarded(command, tmp_path, name, damage):
    run_job(tmp_path / "v.npy", tiny.texts(COUNT), CHUNK)
    path = tmp_path / "v.npy.partial" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged; --restart discards it"):
        run_job(tmp_path / "v.npy", tiny.texts(COUNT))
    assert run_job(tmp_path / "v.npy", tiny.texts(9), restart=True).resumed == 0
    assert_same_bytes(np.load("v.npy"), expected(9))


def test_rows_from_an_input_that_changed_meanwhile_are_never_published(command, tmp_path):
    class Edited:
        readings = iter([tiny.texts(9), ["edited", *tiny.texts(9)[1:]]])

        def __iter__(self):
            return iter(next(self.readings))

    for texts in (Edited(), tiny.texts(9)):
        with pytest.raises(ValueError, match="the input changed"):
            run_job(tmp_path / "v.npy", texts)
    assert (tmp_path / "v.npy").read_bytes() == b"precious"


def test_two_runs_cannot_write_one_output_and_a_strangers_folder_is_left(command, tmp_path):
    (tmp_path / "v.npy.partial").mkdir()
    with (tmp_path / "v.npy.partial/rows").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="another run is writing it"):
            run_job(tmp_path / "v.npy", ["ok"], restart=True)
    (tmp_path / "v.npy.partial/notes.txt").touch()
    with pytest.raises(OSError, match=r"holds 'notes\.txt'"):
        run_job(tmp_path / "v.npy", ["ok"], restart=True)


def test_no_texts_give_no_rows(command, tmp_path):
    run_job(tmp_path / "new/v.npy", [])
    assert np.load("new/v.npy").shape == (0, 32)


def test_the_stored_state_of_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "job-v1", tmp_path / "job"))
    for options in ({"truncate_dim": 2}, {"normalize_embeddings": True}):  # which it did not store
        with pytest.raises(ValueError, match="begun with another vector"):
            run_job(tmp_path / "job/v.npy", tiny.texts(5), **options)
    assert run_job(tmp_path / "job/v.npy", tiny.texts(5)).resumed == 3
    assert_same_bytes(np.load("v.npy"), expected(5))


PEAK = """
import atexit, re
from samebits.cli import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def test_memory_does_not_grow_with_the_input(command, tmp_path):
    tiny.encoder(tmp_path / "model", size=512)
    megabytes = []
    for count in (3000, 20000):  # the larger has 35 MB more of vectors, and as much of texts
        (tmp_path / "texts.txt").write_text(f"\U0001d465{'x' * 500}\n" * count, "utf-8")
        printed = subprocess.check_output([sys.executable, "-c", PEAK, *command])
        megabytes.append(int(printed.split()[-1]) >> 10)
    assert megabytes[1] - megabytes[0] < 15


def shown_on_a_terminal(command):
    screen, terminal = pty.openpty()
    shown = b""
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", "samebits", *command], stderr=terminal, env=environment
    ):
        os.close(terminal)
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", 0) as file:
            while piece := file.read(4096):
                shown += piece
    return shown


def test_a_terminal_shows_the_count_and_the_time_left(command):
    assert re.search(rb"embedding .*2500/2500.* 0:00:00.* left", shown_on_a_terminal(command))


def test_only_a_terminal_shows_the_progress_of_the_check(tmp_path):
    source, pairs = tiny.classifier(tmp_path / "model", ["score"]), tmp_path / "pairs.csv"
    pairs.write_text("a,b\n" + "".join(f"{n},{n * 7}\n" for n in range(50)))
    options = ["--data", pairs, "--column", "a", "--pair-column", "b", "--check-samples", "30"]
    options += ["--threads", "1"]
    shown = shown_on_a_terminal(["quantize", source, "-o", tmp_path / "q", *options])
    assert re.search(rb"checking .*30/30", shown)
    done = samebits("compare", source, tmp_path / "q", *options)
    assert "rank correlation" in done.stdout and "30 samples" in done.stdout and not done.stderr


@pytest.fixture(params=["quantize", "run", "compare"])
def writer(request, command, tmp_path):
    """Each other command that writes, with an old file in the place of its output."""
    np.savez("in.npz", **token_feeds([20] * 9, vocabulary=9))
    sb.quantize_model("model", "int8")
    arguments, old = {
        "quantize": (["model", "-o", "int8", "--weights", "int4"], "int8/model.onnx"),
        "run": (["model", "in.npz", "-o", "out.npz"], "out.npz"),
        "compare": (["model", "int8", "--report", "page.html"], "page.html"),
    }[request.param]
    if request.param != "quantize":
        (tmp_path / old).write_bytes(b"precious")
    return request.param, *arguments


def test_a_stop_or_a_full_disk_changes_no_file(writer, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    for number in (signal.SIGINT, signal.SIGTERM):
        stopped = interrupted("os.fsync", 1, number, *writer)
        assert stopped.returncode == 128 + number and "Traceback" not in stopped.stderr
    full = samebits(*writer, limit=2000)
    assert full.returncode == 1 and full.stderr.splitlines()[-1].startswith("error: cannot write")
    assert contents() == before


def test_ctrl_c_cannot_leave_a_folder_half_old_and_half_new(tmp_path, monkeypatch):
    targets = {tmp_path / f"new{index}": tmp_path / f"file{index}" for index in range(3)}
    for staged in targets:
        staged.touch()
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), signal.raise_signal(2)))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        publish(targets)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert sorted(tmp_path.iterdir()) == list(targets.values())


def test_a_full_standard_output_is_one_message():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = samebits("info", stdout=full, PYTHONUNBUFFERED="")
    assert_one_message(done, "No space left")
