"""Kinds of input that once crashed. Each is built here, not stored."""

import pytest

import samebits as sb
from support import build, normal


@pytest.mark.parametrize("channels", [2, 9])
@pytest.mark.parametrize(
    ("op", "weight"), [("Conv", (4, 6, 1, 1)), ("ConvTranspose", (6, 4, 1, 1)), ("MatMul", (6, 4))]
)
def test_calibration_data_of_another_width_than_a_layers_is_refused(
    save, tmp_path, op, weight, channels
):
    path = save(
        build(f"(float[a, b, c, d] x) => (float[] y) {{ y = {op}(x, w) }}", w=normal(*weight))
    )
    data = [{"x": normal(8, channels, 8, channels)}]
    with pytest.raises(ValueError, match=f"{channels} channels, and that takes 6"):
        sb.quantize_model(path, tmp_path / "q.onnx", data=data)
