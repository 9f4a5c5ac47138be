import numpy as np
import pytest

import samebits as sb
from networks import chain, chain_data, waveform, waveform_data
from support import DATA, cosine, peer_run


def precisions(report):
    return {layer.name: (layer.weights, layer.activations) for layer in report.layers}


def test_the_first_matching_rule_wins_and_the_rest_follow_the_options(save, tmp_path):
    rules = [sb.Rule("middle"), sb.Rule("m.*|last", ["linear"], "int4", "int8")]
    report = sb.quantize_model(save(chain()), tmp_path / "q.onnx", rules=rules)
    assert precisions(report) == {
        "first": ("int8", "dynamic"),
        "middle": ("float", "float"),
        "last": ("int4", "dynamic"),
    }
    stored = sb.quantize_model(save(chain()), tmp_path / "r.onnx", rules=DATA / "rules-v1.toml")
    assert (tmp_path / "r.onnx").read_bytes() == (tmp_path / "q.onnx").read_bytes()
    assert stored.verdict == "unchecked"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_rules_file_from_windows_reads_the_same(save, tmp_path, encoding):
    text = (DATA / "rules-v1.toml").read_text().replace("\n", "\r\n")
    (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
    report = sb.quantize_model(save(chain()), tmp_path / "q.onnx", rules=tmp_path / "rules.toml")
    assert [layer.weights for layer in report.layers] == ["int8", "float", "int4"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[[rule]]\nweight_type = 'int8'",
            r"rules\[0] .* 'weight_type'; did you mean 'weight_qtype'",
        ),
        ("[[rules]]", "unknown key 'rules'; did you mean 'rule'"),
        ("", r"starts with a line \[\[rule\]\]"),
        ("[[rule]\n", "not a TOML file"),
        ("[[rule]]\ntile_size = 'big'", r"in rules\[0] .*tile_size is 'big'"),
        ("[[rule]]\nmodule_path = 'mid'", "for the rest.*'first', 'middle', 'last'"),
        ("[[rule]]\nop_names = ['conv']", "matches nothing: op_names leaves out .*: linear"),
        ("[[rule]]\nmodule_path = '*mid*'", r"not a regular expression.*write \.\* for any text"),
        ('[[rule]]\nmodule_path = "a\\.b"', "backslash in single quotes"),
        ("[[rule]]\nact_static_scale = 'true'", "true or false, without quotes"),
        ("[[rule]]\nweight_qtype = 'int9'", "is 'int9'; it must be 'int8', 'int2'.* or 'float'"),
        ("[[rule]]\nact_qtype = 'float32'", "it must be 'int8', 'uint8' or 'float'"),
        ("[[rule]]\nact_qtype = 'int8'", "'first'.*need quantized weights"),
        ("[[rule]]\nweight_qtype = 'int8'\ntile_size = 20", "tile_size is 20.*multiple of 32"),
        ("[[rule]]", "every layer is left in float"),
    ],
)
def test_a_bad_rules_file_is_explained(save, tmp_path, text, message):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        sb.quantize_model(save(chain()), tmp_path / "q.onnx", rules=tmp_path / "rules.toml")
    assert not (tmp_path / "q.onnx").exists()


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"activations": "static"}])
def test_the_search_raises_the_weak_layer_and_its_rules_give_the_same_bytes(
    save, tmp_path, options
):
    source, path = save(chain('it\'s "a.b"\n(\\')), tmp_path / "q.onnx"
    report = sb.quantize_model(
        source, path, data=iter(chain_data()), min_cosine=0.999, cures=(), **options
    )
    assert precisions(report)["middle"][1] == "float"
    assert precisions(report)["last"][1] != "float"
    assert report.search["held_out_cosine"] >= 0.999
    assert report.search["held_out_samples"] == 50
    (fresh,) = chain_data(seed=5)
    assert cosine(sb.Session(path).run(None, fresh)[0], peer_run(source, fresh)[0]).mean() >= 0.999
    sb.quantize_model(
        source, tmp_path / "r.onnx", data=chain_data(), rules=report.search["rules"], cures=()
    )
    assert (tmp_path / "r.onnx").read_bytes() == path.read_bytes()


def test_a_first_convolution_over_a_waveform_is_named_and_left_in_float(save, tmp_path):
    arguments = (save(waveform()), tmp_path / "q.onnx", "int8", "static", waveform_data())
    report = sb.quantize_model(*arguments)
    assert (report.verdict, report.blamed[0].name) == ("collapsed", "front")
    report = sb.quantize_model(*arguments, min_cosine=0.995)
    assert precisions(report) == {"front": ("float", "float"), "back": ("int8", "static")}


def test_a_bound_that_cannot_be_met_fails_and_writes_nothing(save, tmp_path):
    source, output = save(chain()), tmp_path / "out"
    for options, message in [
        ({"min_cosine": 1, "data": chain_data()}, "min_cosine 1.0 cannot be met.*did not use"),
        ({"min_cosine": 0.9, "data": chain_data(3)}, "only 3 samples"),
        ({"min_cosine": 0.9}, "min_cosine needs data"),
        ({"min_cosine": np.nan, "data": chain_data()}, "min_cosine is nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.quantize_model(source, output, **options)
    assert not output.exists()
