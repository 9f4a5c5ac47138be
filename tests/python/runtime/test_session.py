import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import families
import samebits as sb
from support import (
    DATA,
    assert_matches_peer,
    assert_same_bytes,
    build,
    normal,
    run_with_emulated_backends,
    token_feeds,
)

FEEDS = token_feeds([19, 4, 11], 30522)


@pytest.fixture(scope="module")
def session(minilm_int8):
    return sb.Session(minilm_int8)


def test_float_minilm_is_within_1e_4_of_onnx_runtime(minilm):
    assert_matches_peer(minilm, token_feeds([128, 9, 70], 30522), 1e-4)


@pytest.mark.parametrize("is_published", [False, True])
def test_an_encoder_and_its_quantized_file_are_the_same_on_every_backend_and_thread_count(
    minilm, tmp_path, is_published
):
    """The small model gets every pair. With MiniLM, the backends share out the thread counts."""
    model = minilm
    if not is_published:
        sizes = {"hidden_size": 192, "intermediate_size": 384, "vocab_size": 30522}
        families.save("bert", model := tmp_path / "bert", "", sizes | {"num_hidden_layers": 1})
        (model / "tokenizer_config.json").unlink()  # BERT's own class gives token types
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    output = run_with_emulated_backends(f"""
import hashlib, os, pathlib, numpy, samebits as sb
feeds = dict(numpy.load({str(tmp_path / "feeds.npz")!r}))
path = pathlib.Path({str(tmp_path / "q.onnx")!r})
for turn, backend in enumerate(sb.backends()):
    os.environ["SAMEBITS_BACKEND"] = backend
    for threads in [(2, 5, 1)[turn % 3]] if {is_published} else (1, 2, 5):
        sb.set_num_threads(threads)
        sb.quantize_model({str(model)!r}, path, cures="smooth,bias", check_samples=1)
        results = [sb.Session(m, threads).run(None, feeds)[0] for m in (path, {str(model)!r})]
        print(backend, *(hashlib.sha256(r).hexdigest() for r in (path.read_bytes(), *results)))
""")
    lines = [line.split(maxsplit=1) for line in output.splitlines()]
    expected = {"portable", "avx2", "avxvnni-emulated", "avx512vnni-emulated"}
    assert expected <= {backend for backend, _ in lines}
    assert len({digests for _, digests in lines}) == 1


def test_a_stored_model_gives_the_committed_bytes():
    """If this digest must change, so must the arithmetic's version."""
    for backend in sb.backends():
        ids = np.arange(42).reshape(2, 21) * 7 % 32
        feeds = {"input_ids": ids, "attention_mask": ids % 5 != 4, "token_type_ids": ids % 2}
        hidden = sb.Session(DATA / "encoder-int8-v1.onnx", backend=backend).run(["hidden"], feeds)[
            0
        ]
        assert hashlib.sha256(hidden).hexdigest()[:16] == "ade87cb0114d7e23"


@pytest.mark.parametrize("precision", ["minilm", "minilm_int8"])
def test_a_sentence_is_the_same_alone_and_in_any_padded_batch(request, precision):
    session = sb.Session(request.getfixturevalue(precision))
    alone = session.run(None, {name: array[2:, :11] for name, array in FEEDS.items()})[0][0]
    for extra in (0, 1, 50):
        padded = {name: np.pad(array, ((0, 0), (0, extra))) for name, array in FEEDS.items()}
        assert_same_bytes(session.run(None, padded)[0][2, :11], alone)


def test_threads_share_a_session_across_more_shapes_than_it_caches():
    session = sb.Session(DATA / "encoder-int8-v1.onnx")
    batches = [token_feeds([1 + index % 30] * (1 + index // 30), 32) for index in range(90)] * 3
    expected = [session.run(None, feeds)[0] for feeds in batches]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(
            pool.map(lambda feeds: session.run(None, feeds)[0], batches), expected, strict=True
        ):
            assert_same_bytes(actual, wanted)


def test_inputs_may_be_lists_tensors_narrower_integers_strided_or_empty(session):
    feeds = {
        "input_ids": FEEDS["input_ids"].tolist(),
        "attention_mask": torch.from_numpy(FEEDS["attention_mask"]).bool(),
        "token_type_ids": np.asfortranarray(FEEDS["token_type_ids"]).astype(">i4"),
    }
    assert_same_bytes(session.run(None, feeds)[0], session.run(["last_hidden_state"], FEEDS)[0])
    assert session.run(None, {name: array[:0] for name, array in FEEDS.items()})[0].shape == (
        0,
        19,
        384,
    )


def test_an_output_is_the_callers_own_and_bfloat16_comes_as_float32(save):
    session = sb.Session(
        save(
            build(
                "(float[3] x) => (float[] a, float[] b, bfloat16[] c) { a = Identity(x) "
                "b = Identity(w) c = Cast<to=16>(x) }",
                w=normal(3),
            )
        )
    )
    x = normal(3, seed=1)
    a, b, c = session.run(None, {"x": x})
    a[:] = b[:] = 0
    assert_same_bytes(session.run(["b"], {"x": x})[0], normal(3))
    assert_same_bytes(c, torch.from_numpy(x).bfloat16().float().numpy())


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (
            {"attention_mask": None},
            ValueError,
            "'attention_mask' is missing; the model needs input_ids",
        ),
        ({"ids": [[1]]}, ValueError, "no input 'ids'"),
        (
            {"input_ids": [1, 2]},
            ValueError,
            r"shape \[2\]; the model needs \[batch_size, sequence_length\]",
        ),
        (
            {"attention_mask": np.ones((3, 5), int)},
            ValueError,
            "sequence_length is 19 in 'input_ids'",
        ),
        ({"input_ids": np.ones((3, 19))}, TypeError, "is float64; the model needs int64"),
        (
            {"input_ids": np.full((3, 19), 30522)},
            ValueError,
            "index 30522 is out of range.*0 to 30521",
        ),
        ({"input_ids": np.full((3, 19), -100)}, ValueError, "holds -100, which is out of range"),
        (
            token_feeds([513]),
            ValueError,
            r"do not fit the model.*\[1, 513, 384\] and \[1, 512, 384\]",
        ),
    ],
)
def test_a_bad_input_is_named_and_the_session_survives(session, change, kind, message):
    feeds = {name: value for name, value in (FEEDS | change).items() if value is not None}
    with pytest.raises(kind, match=message) as caught:
        session.run(None, feeds)
    assert isinstance(caught.value, sb.Error)
    assert np.isfinite(session.run(None, FEEDS)[0]).all()


def test_bad_settings_are_named(session, minilm_int8, monkeypatch):
    with pytest.raises(ValueError, match="no output 'logits'; its outputs are last_hidden_state"):
        session.run(["logits"], FEEDS)
    with pytest.raises(ValueError, match="threads is 0"):
        sb.Session(minilm_int8, 0)
    monkeypatch.setenv("SAMEBITS_THREADS", "3")
    assert sb.Session(minilm_int8).threads == 3
    monkeypatch.setenv("SAMEBITS_THREADS", "many")
    with pytest.raises(ValueError, match="SAMEBITS_THREADS is 'many'"):
        sb.Session(minilm_int8)
