"""Few bits: the rotation, fitting to the float model, choosing formats by size, and resuming."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import checkpoints
import samebits as sb
from samebits.quantizer import journal
from samebits.quantizer.reports import sentences
from support import MINILM, assert_same_bytes, build, cosine, normal, operators, peer_run, samebits

TEXTS = [" ".join(str(i * i % checkpoints.VOCABULARY) for i in range(140))] * 4
TRELLISES = ["trellis2", "trellis3", "trellis4", "trellis5"]
TABLES = ["nf4", "mxfp4", "mxfp8", "nvfp4", "e4m3", "e5m2"]


def product(weight):
    return build(f"(float[n, {len(weight)}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=weight)


def outputs_of(report, x):
    return sb.Session(report.output).run(None, {"x": x})[0]


@pytest.fixture
def two_paths(save):
    """The output hardly depends on the layer `faint`."""
    weights = {name: normal(512, 512, seed=seed) / 22 for seed, name in enumerate("uvw")}
    model = build(
        """(float[n, 512] x) => (float[n, 512] y)
        { [first] a = MatMul(x, u) [loud] b = MatMul(a, v) [faint] c = MatMul(a, w)
          d = Mul(c, small) y = Add(b, d) }""",
        small=0.05,
        **weights,
    )
    return save(model)


@pytest.fixture
def llama(tmp_path):
    return checkpoints.save("llama", tmp_path / "llama")


@pytest.mark.parametrize("weights", [*TRELLISES, *TABLES, "uint3", "uint8"])
def test_onnx_runtime_decodes_each_format_and_every_backend_agrees(save, tmp_path, weights):
    weight, x = normal(96, 1100), normal(70, 96)
    source = save(product(weight))
    # ONNX Runtime would quantize the float input of a uint8 layer by itself.
    for activations, tolerance in [("float", 1e-4), ("dynamic", 0.1)][weights == "uint8" :]:
        report = sb.quantize_model(source, tmp_path / "q.onnx", weights, activations, [{"x": x}])
        y = outputs_of(report, x)
        # Another order of additions can move an activation across a tie.
        np.testing.assert_allclose(y, peer_run(report.output, {"x": x}, True)[0], atol=tolerance)
        assert cosine(y, x @ weight).mean() > 0.94
    for backend in sb.backends():
        session = sb.Session(report.output, 3, backend=backend)
        assert_same_bytes(session.run(None, {"x": x[:1]})[0], y[:1])
    assert operators(session) == ["Hadamard"] * ("trellis" in weights) + ["Linear"]
    if weights in [*TRELLISES, "mxfp4"]:
        assert weights in samebits("inspect", report.output).stdout
    (layer,) = sb.compare(source, report.output, [{"x": x}]).layers
    assert layer.weights == report.layers[0].weights == sb.Rule(weight_qtype=weights).weight_qtype


def test_a_rotation_removes_outliers_on_both_sides(save, tmp_path):
    weight, x = normal(256, 64), normal(300, 256)
    weight[9] *= 30
    x[np.arange(300), np.arange(300) % 256] = 200
    source = save(product(weight))

    def error(rotate):
        rule = sb.Rule(weight_qtype="int8", act_qtype="int8", rotate=rotate)
        report = sb.quantize_model(source, tmp_path / "q.onnx", rules=rule)
        assert ("rotate" in report.layers[0].cures) == rotate
        return np.square(outputs_of(report, x) - x @ weight).mean()

    assert error(True) < error(False) / 10


def test_a_layer_makes_up_for_the_error_of_the_one_before(save, tmp_path):
    u, v, x = normal(64, 64) / 8, normal(64, 64, seed=1) / 8, normal(4000, 64)
    model = build(
        "(float[n, 64] x) => (float[n, 64] y) { [u] a = MatMul(x, u) [v] y = MatMul(a, v) }",
        u=u,
        v=v,
    )

    def error(second):
        rules = [sb.Rule("u", weight_qtype="int3"), sb.Rule("v", weight_qtype=second)]
        report = sb.quantize_model(
            save(model), tmp_path / "q.onnx", data=[{"x": x[500:]}], rules=rules
        )
        return np.square(outputs_of(report, x[:500]) - x[:500] @ u @ v).mean()

    assert error("int7") < 0.7 * error(None)


@pytest.mark.parametrize("weights", ["trellis3", "uint3", "nf4"])
@pytest.mark.parametrize(
    "flaw",
    ["dead", "singular", "all zero", "huge activations", "huge weights", "few samples", "odd rows"],
)
def test_awkward_layers_stay_sound(save, tmp_path, weights, flaw):
    size = 100 if flaw == "odd rows" else 128
    weight, x, held_out = normal(size, 90), normal(200, size), normal(50, size)
    if flaw == "dead":
        x[:, ::2], weight[5], weight[:, 7] = 0, 0, 0
    elif flaw == "singular":
        x = x[:, :1] * np.ones(size, np.float32)
    elif flaw == "all zero":
        x[:] = 0
    elif flaw == "huge activations":
        x[0, 3], x[:, 8] = 1e6, x[:, 8] * 1e3
    elif flaw == "huge weights":
        weight[3, 4] = weight[70, 80] = 30
    elif flaw == "few samples":
        x = x[:33]
    report = sb.quantize_model(save(product(weight)), tmp_path / "q.onnx", weights, data=[{"x": x}])
    assert report.layers[0].weights == ("int8" if flaw == "odd rows" else weights)
    if flaw == "huge activations":
        held_out[:, 8] *= 1e3
    exact = held_out @ weight
    errors, sizes = np.linalg.norm([outputs_of(report, held_out) - exact, exact], axis=2)
    # Beside a huge channel, a row may be tiny by chance. It is judged at the usual size.
    assert (errors / np.maximum(sizes, np.median(sizes))).max() < 0.43


def test_bits_go_to_the_layers_that_matter(two_paths, tmp_path):
    data, x = [{"x": normal(300, 512, seed=seed)} for seed in range(4)], normal(200, 512)
    chosen = sb.quantize_model(two_paths, tmp_path / "chosen.onnx", bits=4.5, data=data)
    bits = {layer.name: layer.bits for layer in chosen.layers}
    assert bits["faint"] < 2.5 and min(bits["first"], bits["loud"]) > 4
    assert chosen.bits == 8 * Path(chosen.output).stat().st_size / (3 * 512 * 512) <= 4.5
    even = sb.quantize_model(two_paths, tmp_path / "even.onnx", "trellis4", data=data)
    (exact,) = sb.Session(two_paths).run(None, {"x": x})
    errors = [np.square(outputs_of(report, x) - exact).mean() for report in (chosen, even)]
    assert errors[0] < 0.75 * errors[1]
    again = sb.quantize_model(
        two_paths, tmp_path / "again.onnx", data=data, rules=tmp_path / "chosen.rules.toml"
    )
    assert Path(again.output).read_bytes() == Path(chosen.output).read_bytes()
    sizes, losses = zip(*chosen.curve, strict=True)
    assert list(sizes) == sorted(sizes) and list(losses) == sorted(losses, reverse=True)
    assert '<figure id="curve">' in chosen.to_html() and "curve" not in even.to_html()


def test_a_size_out_of_reach_is_refused_with_the_range(two_paths, tmp_path):
    for bits in (1.5, 40, float("nan")):
        with pytest.raises(ValueError, match=r"can have from [\d.]+ to [\d.]+ bits") as caught:
            sb.quantize_model(two_paths, tmp_path / "q.onnx", bits=bits)
    assert list(tmp_path.iterdir()) == [two_paths]
    words = str(caught.value).split()
    for bits, name in ((words[-6], "trellis2"), (words[-4], "int8")):
        report = sb.quantize_model(two_paths, tmp_path / "q.onnx", bits=float(bits))
        assert report.bits <= float(bits) and {layer.weights for layer in report.layers} == {name}
    with pytest.raises(ValueError, match="does not go with weights"):
        sb.quantize_model(two_paths, tmp_path / "q.onnx", "int4", bits=4)


def test_rules_keep_their_layers_beside_bits(two_paths, tmp_path):
    rule = sb.Rule("faint", weight_qtype="nf4")
    report = sb.quantize_model(two_paths, tmp_path / "q.onnx", bits=5, rules=rule)
    assert report.layers[2].weights == "nf4" and report.bits <= 5


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt2-untied"])
def test_a_table_in_a_trellis_is_stored_once_and_runs_elsewhere(tmp_path, name):
    folder = checkpoints.save(name, tmp_path / name)
    # Float activations, since two runtimes may round one near a tie differently.
    rule = sb.Rule(weight_qtype="trellis5")
    report = sb.quantize_model(folder, tmp_path / "out", data=TEXTS, rules=rule)
    assert report.to_dict()["kl_mean"] < 0.05 and report.to_dict()["top1"] > 0.7
    sizes = [tensor.dims for tensor in onnx.load(report.output).graph.initializer]
    assert sizes.count([checkpoints.VOCABULARY * 32 * 5 // 8]) == 1 + (name == "gpt2-untied")
    session = sb.Session(report.output)
    feeds = {
        port.name: np.zeros((1, port.shape[1], 0, 8), np.float32)
        for port in session.get_inputs()
        if "past" in port.name
    }
    ids = np.arange(20)[None]
    feeds |= {"input_ids": ids, "position_ids": ids, "attention_mask": ids * 0 + 1}
    ours, theirs = session.run(["logits"], feeds)[0], peer_run(report.output, feeds)[0]
    assert cosine(ours, theirs).min() > 0.999999


def test_a_dead_output_does_not_harm_the_others_of_its_trellis(save, tmp_path):
    u, v, x = normal(64, 128) / 8, normal(128, 128) / 11, normal(3000, 64)
    v[:, 0] = 0
    text = """(float[n, 64] x) => (float[] y)
        { a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) y = Add(a, b) }"""
    report = sb.quantize_model(
        save(build(text, u=u, v=v)), tmp_path / "q.onnx", "trellis4", data=[{"x": x}]
    )
    errors = np.square(outputs_of(report, x) - x @ u - np.maximum(x @ u, 0) @ v).mean(0)
    assert errors[16::16].mean() < 1.3 * errors[17::16].mean()


@pytest.mark.parametrize(
    "rules",
    [
        [],
        [sb.Rule(op_names="embedding")],
        [
            sb.Rule("head", weight_qtype="int8", rotate=True),
            sb.Rule(op_names="embedding", weight_qtype="int8"),
        ],
        [
            sb.Rule("head", weight_qtype="uint4"),
            sb.Rule(op_names="embedding", weight_qtype="uint4", tile_size=64),
        ],
        [
            sb.Rule(
                "n0",
                weight_qtype="int8",
                act_qtype="uint8",
                act_static_scale=True,
                act_calibration_method="fixed,3",
            )
        ],
    ],
)
def test_a_file_is_no_larger_than_its_bits(save, tmp_path, rules):
    narrow = " ".join(f"[n{i}] s{i} = MatMul(x, w{i})" for i in range(12))
    outputs = ", ".join(f"float[] s{i}" for i in range(12))
    text = f"""(int64[n] ids) => (float[] y, {outputs})
        {{ x = Gather(table, ids) t = Transpose(table) [head] y = MatMul(x, t) {narrow} }}"""
    weights = {f"w{i}": normal(2048, 8, seed=i) for i in range(12)}
    source = save(build(text, table=normal(128, 2048), **weights))
    with pytest.raises(ValueError, match="can have from") as caught:
        sb.quantize_model(source, tmp_path / "q.onnx", bits=0, rules=rules)
    bits = float(str(caught.value).split("from ")[1].split()[0]) + 0.5
    for data in (None, [{"ids": np.arange(100)}]):
        report = sb.quantize_model(source, tmp_path / "q.onnx", data=data, bits=bits, rules=rules)
        # The docs say how many bytes may go unused.
        assert 0 <= report.output_bytes * (bits / report.bits - 1) < 100_000


def test_a_language_model_writes_its_own_text_from_the_seed(llama, tmp_path):
    def quantized(name, **options):
        report = sb.quantize_model(llama, tmp_path / name, "trellis3", **options)
        assert "gptq" in report.layers[1].cures and report.seed == options.get("seed", 0)
        return Path(report.output).read_bytes()

    assert quantized("a", threads=1) == quantized("b", threads=3) != quantized("c", seed=1)


def test_the_choice_of_formats_is_the_same_on_every_machine(llama, tmp_path, machines):
    files = set()
    for _ in machines():
        report = sb.quantize_model(llama, tmp_path / "q.onnx", bits=30, data=TEXTS, check_samples=1)
        files.add(Path(report.output).read_bytes())
    assert len(files) == 1 and len({layer.weights for layer in report.layers}) > 2


def test_an_embedder_in_int8_has_its_worst_layers_rotated(minilm_int8, tmp_path):
    plain = sb.quantize_model(MINILM, tmp_path / "plain", cures="smooth,bias", check_samples=1)
    texts = sentences.checking_texts()
    exact, before, after = (
        sb.Embedder(x).encode(texts) for x in (MINILM, plain.output, minilm_int8)
    )
    assert 1 - cosine(after, exact).mean() < min(0.7 * (1 - cosine(before, exact).mean()), 0.0007)
    assert 1 <= operators(sb.Session(minilm_int8)).count("Hadamard") <= 6


def test_the_command_reports_bits_and_divergence(llama, tmp_path):
    done = samebits("quantize", llama, "-o", tmp_path / "out", "--bits", 1)
    least = done.stderr.split("from ")[1].split()[0]
    done = samebits("quantize", llama, "-o", tmp_path / "out", "--bits", least, "--seed", 7)
    for text in ("bits a weight", "trellis2", "KL divergence", "top-1 agreement", "the seed 7"):
        assert text in done.stdout


_KILLED_JOB = """
import os, signal, sys
import samebits as sb
from samebits.quantizer import journal

def progress(stage, done, total):
    if stage == "quantizing" and done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)

journal.FEWEST_WEIGHTS = 0
sb.quantize_model(sys.argv[1], sys.argv[2], bits=30, progress=progress)
"""


def test_a_killed_job_resumes_to_the_same_file(llama, tmp_path, monkeypatch):
    whole = sb.quantize_model(llama, tmp_path / "whole", bits=30)
    monkeypatch.setattr(journal, "FEWEST_WEIGHTS", 0)
    killed = subprocess.run([sys.executable, "-c", _KILLED_JOB, llama, tmp_path / "out"])
    layers = sorted(
        (tmp_path / "out.partial").glob("layer-*"), key=lambda path: path.stat().st_mtime_ns
    )
    assert killed.returncode == -9 and len(layers) > 7 and not (tmp_path / "out").exists()
    damaged = bytearray(layers[-1].read_bytes())
    damaged[-1] ^= 1
    layers[-1].write_bytes(damaged)
    first, stages = layers[0].stat().st_ino, set()

    def progress(stage, *_):
        stages.add(stage)
        assert layers[0].stat().st_ino == first

    resumed = sb.quantize_model(llama, tmp_path / "out", bits=30, progress=progress)
    assert Path(resumed.output).read_bytes() == Path(whole.output).read_bytes()
    assert stages == {"quantizing", "checking"} and not (tmp_path / "out.partial").exists()


def test_another_jobs_journal_is_not_used(llama, tmp_path, monkeypatch):
    whole = sb.quantize_model(llama, tmp_path / "whole", "trellis3", data=TEXTS)
    monkeypatch.setattr(journal, "FEWEST_WEIGHTS", 0)

    def interrupt(stage, *_):
        if stage == "checking":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sb.quantize_model(llama, tmp_path / "out", "trellis3", data=TEXTS[:2], progress=interrupt)
    (tmp_path / "out.partial" / "notes.txt").touch()
    report = sb.quantize_model(llama, tmp_path / "out", "trellis3", data=TEXTS)
    assert Path(report.output).read_bytes() == Path(whole.output).read_bytes()
    assert [path.name for path in (tmp_path / "out.partial").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("weights", "suffix", "change", "message"),
    [
        ("e4m3", "float8_e4m3fn", lambda x: x | 0x7F, "which float8_e4m3fn reserves"),
        ("mxfp4", "scale", lambda x: x | 0xFF, r"scale\[0, 0\] is .*nan"),
        ("trellis3", ".scale", lambda x: x * np.inf, "it must be finite"),
        ("trellis3", "trellis3", lambda x: x[:-1], "take 768 bytes"),
    ],
)
def test_a_damaged_weight_is_refused(save, tmp_path, weights, suffix, change, message):
    model = onnx.load(
        sb.quantize_model(save(product(normal(64, 32))), tmp_path / "q.onnx", weights).output
    )
    (tensor,) = (each for each in model.graph.initializer if each.name.endswith(suffix))
    tensor.CopyFrom(
        onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name)
    )
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(save(model))
