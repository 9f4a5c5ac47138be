import json
import re
import signal

import pytest

import decoders
import samebits as sb
from support import assert_one_message, interrupted, samebits

PROMPTS = [f"Question {number}" for number in range(40)]
JOB = ("generate", "model", "--prompts", "prompts.txt", "-o", "out.jsonl", "--temperature", "1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    decoders.save("llama", folder := tmp_path_factory.mktemp("generate"))
    return folder


@pytest.fixture
def generator(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").symlink_to(model)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return sb.Generator(model)


def user(text):
    return {"role": "user", "content": text}


def test_a_chat_remembers_its_turns_until_it_is_cleared(generator):
    options = {"regex": "[a-z]{12}"}
    done = samebits(
        "generate", "model", "--regex", "[a-z]{12}", stdin="a\n\nb\n/clear\nb\n/exit\nc"
    )
    first = generator.generate([user("a")], **options)
    second = generator.generate(
        [user("a"), {"role": "assistant", "content": first}, user("b")], **options
    )
    assert done.stdout.splitlines() == [first, second, generator.generate([user("b")], **options)]
    assert done.returncode == 0 and not done.stderr


def test_a_prompt_comes_from_stdin_and_a_fresh_seed_is_printed(generator):
    options = (
        "--raw",
        "--json",
        "--logprobs",
        0,
        "--temperature",
        1,
        "--fresh-seed",
        "--min-p",
        0.1,
    )
    done = samebits("generate", "model", "-", *options, stdin="Two\nlines\n")
    record = json.loads(done.stdout)
    expected = generator.complete("Two\nlines", 64, 1.0, record["seed"], 0, min_p=0.1)
    assert (record["text"], record["logprobs"]) == (expected.text, expected.logprobs)
    assert done.stderr == f"note: the seed is {record['seed']}\n"


def test_a_killed_job_resumes_and_gives_the_same_bytes(generator, tmp_path):
    whole = samebits(*JOB, "--json")
    expected = (tmp_path / "out.jsonl").read_bytes()
    results = generator.complete([[user(text)] for text in PROMPTS], temperature=1.0)
    records = [json.loads(line) for line in expected.splitlines()]
    assert [(r["index"], r["text"]) for r in records] == list(enumerate(r.text for r in results))
    assert json.loads(whole.stdout)["tokens"] == sum(len(result.tokens) for result in results)
    (tmp_path / "out.jsonl").write_text("precious")
    # With so small a cache the prompts take turns, and the first reply is saved at once.
    small = ("--cache-memory", "100kB")
    interrupted("samebits.tasks.partial_file.PartialFile.append", 2, signal.SIGKILL, *JOB, *small)
    assert (tmp_path / "out.jsonl").read_text() == "precious"
    assert_one_message(samebits(*JOB, "--seed", 1), "it was begun with another --seed")
    resumed = samebits(*JOB, "--draft", "lookup", "--threads", 1, "--cache-memory", "100kB")
    assert 0 < int(re.search(r"resuming after (\d+) of 40 prompts", resumed.stderr)[1]) < 40
    assert (tmp_path / "out.jsonl").read_bytes() == expected
    assert not (tmp_path / "out.jsonl.partial").exists()


def test_a_bad_prompt_stops_the_job_before_it_starts(generator, tmp_path):
    (tmp_path / "prompts.txt").write_text("ok\n" + "x" * 400)
    assert_one_message(samebits(*JOB), "in prompt 2, the prompt has")
    assert not list(tmp_path.glob("out*"))
    done = samebits("generate", "model", "hi", "-o", "out.jsonl")
    assert done.returncode == 2 and "--prompts and --output go together" in done.stderr
