"""Many requests at once: nothing about the others may change a request's bytes."""

import gc
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

import decoders
import samebits as sb
from samebits import _core
from samebits.models.resolve import open_model
from samebits.tasks.reply import run_replies
from samebits.tasks.reply_options import ReplyOptions
from support import assert_same_bytes, cosine, peer_run

NEVER_ENDS = {"logit_bias": {256: -100}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    peer = decoders.save("llama3", folder / "float")
    decoders.save("gpt2", folder / "gpt2")
    sb.quantize_model(folder / "float", folder / "int8 cache", cache="int8", cures="none")
    sb.quantize_model(folder / "gpt2", folder / "gpt2 int4", "int4", cures="none")
    sb.quantize_model(folder / "float", folder / "int4", "int4", cures="none")
    # One range for all the tokens of a run, as in many published exports.
    shutil.copytree(folder / "gpt2", folder / "one range")
    open_model(folder / "gpt2").graph().write(folder / "plain.onnx")
    quantize_dynamic(folder / "plain.onnx", folder / "one range/model.onnx", ["MatMul"])
    return folder, peer


def some_requests(count=24):
    """Many share a start, and some repeat themselves, so that lookups hit."""
    rng, requests = random.Random(0), []
    starts = [rng.choices(range(256), k=200) for _ in range(3)]
    for index in range(count):
        shared = rng.choice(starts)[: rng.choice([0, 5, 63, 64, 65, 128, 190])]
        prompt = shared + rng.choices(range(256), k=rng.randint(1, 25)) * rng.choice([1, 3])
        options = {"max_tokens": rng.choice([1, 9, 70]), "logprobs": 2, "seed": index}
        options |= rng.choice(
            [
                {},
                {"logit_bias": {1: 9, 2: 9}},
                {"temperature": 0.3, "top_k": 3, "repetition_penalty": 1.1},
                {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.2, "stop": "a"},
                {"temperature": 1.0, "regex": "[a-z ]{30}"},
            ]
        )
        requests.append((prompt, options))
    return requests


def together(generator, requests):
    replies = [generator._replier(ReplyOptions.of(**own))(prompt) for prompt, own in requests]
    return [reply.completion() for reply in run_replies(replies)]


def counts(generator):
    return generator._engine.counts()


@pytest.mark.parametrize("name", ["float", "gpt2", "int8 cache", "int4", "one range"])
def test_a_result_is_the_same_however_it_is_run(models, name):
    folder, requests = models[0] / name, some_requests()
    generator = sb.Generator(folder, threads=1)
    assert generator._core.grows_in_place
    assert generator._core.takes_batches == (name != "one range")
    alone = []
    for prompt, options in requests:
        generator._engines.clear()
        alone.append(generator.complete(prompt, **options))
    assert not any(result.cached_tokens for result in alone)
    for backend in sb.backends():
        generator = sb.Generator(folder, backend=backend)
        assert together(generator, requests) == alone
    warm = together(generator, requests[::-1])[::-1]
    assert warm == alone and counts(generator)["pages_in_use"] == 0
    small = sb.Generator(folder, 6 * generator._core.page_bytes)
    assert together(small, requests) == alone
    assert counts(small)["evictions"] > 0 and counts(small)["pages_allocated"] <= 6
    if name == "one range":
        return
    assert all(result.cached_tokens == result.prompt_tokens - 1 for result in warm)
    for draft in ("lookup", models[0] / {"gpt2": "gpt2 int4", "int4": "float"}.get(name, "int4")):
        for memory in (None, 7 * 2 * sb.Generator(models[0] / "gpt2")._core.page_bytes):
            guessing = sb.Generator(folder, memory, draft)
            assert together(guessing, requests) == alone
            assert [guessing.complete(prompt, **own) for prompt, own in requests] == alone
            assert 0 < counts(guessing)["accepted"] < counts(guessing)["guessed"]


def test_a_model_without_batches_keeps_the_pieces_that_it_was_released_with(models):
    generator, ids = sb.Generator(models[0] / "one range"), [*range(256), 1, 2, 3, 4]
    state, pending, expected = _core.DecoderState(), ids[256:], []
    generator._core.feed(state, ids[:256], 0)
    for _ in range(20):
        pending = [int(generator._core.feed(state, pending, 1).argmax())]
        expected += pending
    assert generator.complete([[5] * 100, ids], 20)[1].tokens == expected
    assert generator.verify(ids, expected)
    assert generator.score(ids, expected) == generator.complete(ids, 20, logprobs=0).logprobs
    with pytest.raises(ValueError, match="speculation needs models that take batches"):
        sb.Generator(models[0] / "one range", draft="lookup")


def test_a_model_that_copies_its_cache_survives_eviction(models, tmp_path):
    shutil.copytree(models[0] / "gpt2", tmp_path, dirs_exist_ok=True)
    open_model(tmp_path).graph().write(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    # A mask that favours nothing, but is not 0, is not known to be plainly causal.
    (choice,) = (node for node in model.graph.node if node.op_type == "Where")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-30), "tiny"))
    choice.input[1] = "tiny"
    onnx.save(model, tmp_path / "model.onnx")
    generator, requests = sb.Generator(tmp_path, "400kB"), some_requests()
    assert not generator._core.grows_in_place
    assert together(generator, requests) == together(sb.Generator(models[0] / "gpt2"), requests)
    assert counts(generator)["evictions"] > 0


def test_threads_share_the_steps(models):
    generator, requests = sb.Generator(models[0] / "float"), some_requests()
    expected = together(sb.Generator(models[0] / "float"), requests)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda r: generator.complete(r[0], **r[1]), requests)) == expected


def test_a_batch_takes_as_many_steps_as_its_longest_reply(models):
    generator = sb.Generator(models[0] / "float")
    generator.complete([[token, 1] for token in range(30)], 20, **NEVER_ENDS)
    assert counts(generator)["steps"] == 20


def test_a_prompt_is_read_once_for_all_its_replies_and_for_the_next_turn(models):
    generator, prompt = sb.Generator(models[0] / "float"), list(range(150))
    first, *others = generator.complete([prompt] * 3, 10, **NEVER_ENDS)
    assert first.cached_tokens == 0 and [other.cached_tokens for other in others] == [149, 149]
    assert generator.complete([*prompt, *first.tokens, 7, 8]).cached_tokens == 159


def test_a_model_that_drafts_for_itself_is_always_right(models):
    generator = sb.Generator(models[0] / "float", draft=models[0] / "float")
    generator.complete("A heron", 200, 1.0, **NEVER_ENDS)
    assert counts(generator)["accepted"] == counts(generator)["guessed"] > 170


def test_a_draft_that_never_hits_is_hardly_asked(models):
    generator = sb.Generator(models[0] / "float", draft=models[0] / "gpt2")
    generator.complete("A heron", 280, **NEVER_ENDS)
    assert counts(generator)["guessed"] < 30


def test_a_stream_that_is_dropped_frees_its_pages_and_one_that_waits_blocks_nobody(models):
    pages = sb.Generator(models[0] / "float")._core.page_bytes
    generator, options = (
        sb.Generator(models[0] / "float", 3 * pages),
        {"regex": "[a-z]{20}", "max_tokens": 30},
    )
    expected = generator.generate("x" * 150, **options)
    waiting = generator.stream("x" * 150, **options)
    first = next(waiting)
    assert counts(generator)["pages_in_use"] == 3
    assert generator.complete("y" * 150, 5, **NEVER_ENDS).finish_reason == "length"
    assert first + "".join(waiting) == expected
    dropped = generator.stream("z" * 150, **options)
    next(dropped)
    del dropped
    gc.collect()
    assert counts(generator)["pages_in_use"] == counts(generator)["running"] == 0


def test_a_request_that_the_model_fails_on_harms_no_other(models, tmp_path):
    shutil.copytree(models[0] / "gpt2", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"n_positions": 300', '"n_positions": 400'))
    generator = sb.Generator(tmp_path)
    expected, good = generator.generate("ok", 40), generator.stream("ok", 40)
    first = next(good)
    with pytest.raises(ValueError, match="out of range"):
        generator.complete([1] * 310)
    assert first + "".join(good) == expected and counts(generator)["pages_in_use"] == 0


def test_idle_pages_serve_when_memory_ends_before_the_budget(models):
    code = (
        "import samebits as sb, sys; generator = sb.Generator(sys.argv[1], '1GB', threads=1)\n"
        "for token in range(90): generator.complete([token] * 280, 2)\n"
        "assert generator._engine.counts()['pages_allocated'] < 90 * 5"
    )
    limited = os.environ | {"SAMEBITS_MEMORY_MB": "12"}
    subprocess.run([sys.executable, "-c", code, models[0] / "float"], check=True, env=limited)


def test_a_forked_process_generates_while_its_parent_has_a_request(models):
    generator = sb.Generator(models[0] / "float")
    expected, begun = generator.generate("ok"), generator.stream("ok")
    first = next(begun)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(generator.generate("ok") != expected)
    assert os.waitpid(child, 0)[1] == 0 and first + "".join(begun) == expected


def test_a_signals_handler_may_generate_and_its_exception_harms_no_request(tmp_path):
    decoders.save("llama", tmp_path, sizes={"max_position_embeddings": 100_000})
    generator, inside = sb.Generator(tmp_path), []
    expected, begun = generator.generate("ok", 300), generator.stream("ok", 300)
    first = next(begun)

    def handle(*_):
        if _core.interrupt_depth():
            signal.setitimer(signal.ITIMER_REAL, 0)
            inside.append(generator.generate("no"))
            raise KeyboardInterrupt

    former = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            generator.complete([1] * 90_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, former)
    assert inside == [generator.generate("no")] and first + "".join(begun) == expected


def test_log_probabilities_are_transformers_and_score_gives_their_bytes(models):
    generator, prompt = sb.Generator(models[0] / "float"), list(range(30, 110))
    result = generator.complete(prompt, 30, 0.8, logprobs=3, repetition_penalty=1.3, **NEVER_ENDS)
    logits = models[1](torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
    theirs = logits.log_softmax(-1).detach()
    np.testing.assert_allclose(result.logprobs, theirs[range(30), result.tokens], atol=2e-3)
    assert [list(top) for top in result.top_logprobs] == theirs.topk(3).indices.tolist()
    assert sb.Generator(models[0] / "float").score(prompt, result.tokens) == result.logprobs
    tokens = decoders.tokenizer().encode(" heron")
    assert generator.score("A", " heron") == generator.score("A", tokens)
    assert generator.score("A", "") == [] and generator.complete("A").logprobs is None


def test_penalties_and_biases_are_transformers_and_openais(models):
    generator, prompt = sb.Generator(models[0] / "float"), [3, 1, 4, 1, 5]
    theirs = models[1].generate(
        torch.tensor([prompt]),
        max_new_tokens=40,
        repetition_penalty=1.4,
        sequence_bias=[[[7], 3.0], [[256], -100.0]],
    )
    ours = generator.complete(prompt, 40, repetition_penalty=1.4, logit_bias={7: 3, 256: -100})
    assert ours.tokens == theirs[0, 5:].tolist()
    options = {"frequency_penalty": -0.3, "presence_penalty": -1.0, **NEVER_ENDS}
    tokens = generator.complete(prompt, 40, **options).tokens
    logits = generator._core.feed(_core.DecoderState(), prompt + tokens[:-1], 40)[:, :256]
    for index, token in enumerate(tokens):
        used = np.bincount(tokens[:index], minlength=256)
        assert token == (logits[index] + 0.3 * used + (used > 0)).argmax()
    assert tokens != generator.complete(prompt, 40, **NEVER_ENDS).tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 1.0, "seed": 5, "presence_penalty": 2.0}, {"regex": "[0-9]{25}"}],
)
def test_verify_takes_one_pass_and_finds_any_other_token(models, options):
    tokens = sb.Generator(models[0] / "int4").complete("A heron", 20, **options).tokens
    generator = sb.Generator(models[0] / "int4")
    assert generator.verify("A heron", tokens, **options) and counts(generator)["steps"] == 1
    for place in (0, 7, len(tokens) - 1):
        changed = [*tokens[:place], (tokens[place] + 100) % 256, *tokens[place + 1 :]]
        assert not generator.verify("A heron", changed, **options)
    assert not generator.verify("A heron", tokens, **options | {"temperature": 9.0, "seed": 6})


def test_a_fresh_seed_is_reported_and_repeats(models, caplog):
    generator = sb.Generator(models[0] / "float")
    first, second = generator.complete(["ok", "ok"], 30, 1.0, None, **NEVER_ENDS)
    assert first.seed != second.seed and first.tokens != second.tokens
    assert generator.complete("ok", 30, 1.0, first.seed, **NEVER_ENDS) == first
    text = generator.generate("ok", temperature=1.0, seed=None)
    assert generator.generate("ok", temperature=1.0, seed=int(caplog.text.split()[-1])) == text


def test_finish_reasons_and_counts(models):
    generator = sb.Generator(models[0] / "float")
    long = generator.complete("abc", 9, **NEVER_ENDS)
    assert (long.finish_reason, len(long.tokens), long.prompt_tokens) == ("length", 9, 3)
    ended = generator.complete("abc", logit_bias={256: 100})
    assert (ended.finish_reason, ended.tokens, ended.text) == ("stop", [], "")
    stopped = generator.complete("abc", regex="xyzzy", stop="zz")
    assert (stopped.finish_reason, stopped.text, len(stopped.tokens)) == ("stop", "xy", 4)
    whole = generator.complete("abc", regex="xyzzy").tokens
    assert generator.verify("abc", stopped.tokens, regex="xyzzy", stop="zz")
    assert not generator.verify("abc", whole, regex="xyzzy", stop="zz")
    assert not generator.verify("abc", whole, regex="xyzzy", max_tokens=4)
    full = generator.complete("x" * 298, **NEVER_ENDS)
    assert (full.finish_reason, len(full.tokens)) == ("length", 3)
    assert generator.verify("x" * 298, full.tokens, **NEVER_ENDS)
    assert generator.complete([]) == [] and generator.complete("abc", 0).tokens == []


def test_the_fingerprint_follows_the_files_and_nothing_else(models, tmp_path):
    shutil.copytree(models[0] / "int4", tmp_path, dirs_exist_ok=True)
    generator = sb.Generator(tmp_path, "9MB", "lookup", threads=1, backend="portable")
    late, fingerprint = sb.Generator(tmp_path), generator.fingerprint
    assert fingerprint == sb.Generator(models[0] / "int4").fingerprint
    assert fingerprint == pickle.loads(pickle.dumps(generator)).fingerprint
    assert fingerprint != sb.Generator(models[0] / "int8 cache").fingerprint
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert generator.fingerprint == fingerprint != sb.Generator(tmp_path).fingerprint
    with pytest.raises(sb.ModelError, match="have changed since they were loaded"):
        assert late.fingerprint


def test_the_models_sampling_is_transformers_and_only_on_request(models, tmp_path):
    shutil.copytree(models[0] / "float", tmp_path, dirs_exist_ok=True)
    assert sb.Generator(tmp_path).model_sampling == {"repetition_penalty": 1.0}
    transformers.GenerationConfig(do_sample=True, temperature=0.6).save_pretrained(tmp_path)
    generator = sb.Generator(tmp_path)
    usual = transformers.GenerationConfig._get_default_generation_params()
    expected = {key: usual[key] for key in ("top_k", "top_p", "repetition_penalty")}
    assert generator.model_sampling == expected | {"temperature": 0.6, "min_p": 0}
    assert generator.generate("ok") != generator.generate("ok", **generator.model_sampling)


def test_an_int8_cache_is_in_the_file_and_other_runtimes_run_it(models, tmp_path):
    folder, ids = tmp_path / "rounded", np.arange(200)[None]
    sb.quantize_model(models[0] / "float", folder, cures="none", cache="int8", attention="float32")
    session, generator = sb.Session(folder), sb.Generator(folder)
    feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "position_ids": ids}
    past = (port.name for port in session.get_inputs() if port.name.startswith("past"))
    feeds |= dict.fromkeys(past, np.zeros((1, 2, 0, 24), np.float32))
    logits, keys, *_ = session.run(None, feeds)
    assert_same_bytes(decoders.logits(folder, ids[0].tolist()), logits[0])
    sb.quantize_model(models[0] / "float", tmp_path / "plain", cures="none")
    exact = sb.Session(tmp_path / "plain").run(None, feeds)[1]
    scales = np.abs(exact).max(-1, keepdims=True) / np.float32(127.5)
    assert_same_bytes(keys, (np.rint(exact * (1 / scales)).clip(-128, 127) + 0) * scales)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert cosine(peer_run(folder / "model.onnx", feeds)[0][0], logits[0]).mean() > 0.999
    whole = sb.Generator(models[0] / "float")._core.page_bytes
    assert generator._core.page_bytes < 0.3 * whole
    # In integers, a head of 24 is padded to 32.
    assert sb.Generator(models[0] / "int8 cache")._core.page_bytes < 0.33 * whole
    assert sb.Generator(tmp_path / "plain")._core.page_bytes < 0.62 * whole


def test_bad_options_are_named(models, minilm, tmp_path):
    folder = models[0] / "float"
    generator = sb.Generator(folder, "200kB")
    for options, message in [
        ({"min_p": 2}, "min_p is 2; it must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"presence_penalty": float("nan")}, "presence_penalty is nan"),
        ({"logit_bias": {999: 1}}, "logit_bias has the token 999, which is outside"),
        ({"logit_bias": {"a": 1}}, "a key of logit_bias is 'a'"),
        ({"logprobs": 101}, "logprobs is 101"),
        ({"beams": 2}, "there is no keyword beams"),
        ({"prompts": [[1], [2, -1]]}, "a token of prompt is -1"),
        ({"prompts": [[1], [2, 257]]}, "the prompt has the token 257, which is outside"),
        ({"prompts": ["ok", 3]}, r"in prompts\[1\], prompt is int"),
        ({"max_tokens": 250}, "but the cache holds 192 tokens"),
    ]:
        with pytest.raises(sb.Error, match=message):
            generator.complete(**{"prompts": ["ok"], **options})
    assert counts(generator)["waiting"] == 0
    for arguments, message in [
        (("lots",), "cache_memory is 'lots'"),
        ((100,), "cache_memory is 100 bytes; it must be at least"),
        ((None, minilm), "has another vocabulary"),
    ]:
        with pytest.raises(sb.Error, match=message):
            sb.Generator(folder, *arguments)
    with pytest.raises(ValueError, match="cache is int8, which needs a language model"):
        sb.quantize_model(minilm, tmp_path / "out", cache="int8")
