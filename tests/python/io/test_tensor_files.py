import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy

import samebits as sb
from strategies import METHODS, RANGES
from support import DATA, assert_same_bytes, normal

X = ((np.arange(63) * 37 % 41 - 15) / 8).astype(np.float32).reshape(3, 21)


def stored_items():
    """What tests/data/items-v1.safetensors holds."""
    return {
        "tiled": sb.quantize(X, "int4", 0, 8),
        "float zero": sb.quantize_per_channel(X, [0.5, 1, 2], [0.5, 1, 2], 0, "uint2"),
        "table": sb.pack_rowwise(X[:, :20], 4),
        "squares": sb.Observer("int8", 0, None, "rms,3").update(X),
        "histogram": sb.Observer("uint4", calibration="mse").update(X),
        "moving": sb.Observer(
            "uint8", None, 8, "minmax", averaging_constant=0.1, min_scale=2**-23
        ).update(X),
    }


def assert_same_item(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, sb.Observer):
        assert repr(actual) == repr(expected)
        actual, expected = (
            copy.copy(observer).update(2 * X).quantize(X) for observer in (actual, expected)
        )
    if isinstance(expected, sb.QTensor):
        assert (actual.dtype, actual.axis, actual.tile_size) == (
            expected.dtype,
            expected.axis,
            expected.tile_size,
        )
        assert_same_bytes(actual.zero_point, expected.zero_point)
        actual, expected = actual.dequantize(), expected.dequantize()
    assert_same_bytes(actual, expected)


def test_format_version_1_opens_whole():
    loaded = sb.load(DATA / "items-v1.safetensors")
    assert loaded.keys() == stored_items().keys()
    for name, item in stored_items().items():
        assert_same_item(loaded[name], item)
    assert_same_item(pickle.loads((DATA / "qtensor-v1.pickle").read_bytes()), loaded["tiled"])


def test_every_kind_of_item_survives_a_file_and_pickle(tmp_path):
    items = {dtype: sb.quantize(X, dtype, 1, calibration="minmax") for dtype in RANGES}
    items |= {method: sb.Observer("uint8", 0, 8, method).update(X) for method in METHODS}
    items |= {
        'a "name"\n\\ 雨🌧': sb.quantize(X[:0]),
        "unused": sb.Observer(calibration="mse"),
        "mask": X > 0,
        "scalar": np.array(2.5),
    }
    sb.save(items, tmp_path / "items.safetensors")
    loaded = sb.load(tmp_path / "items.safetensors")
    assert loaded.keys() == items.keys()
    for name, item in items.items():
        assert_same_item(loaded[name], item)
        assert_same_item(pickle.loads(pickle.dumps(item)), item)


def test_the_safetensors_library_reads_our_files_and_we_read_its(tmp_path):
    q = sb.as_quantized_tensor([1, 2, -1], 0.5, 0, dtype="int4")
    sb.save({"w": q, "b": normal(3)}, tmp_path / "ours")
    parts = safetensors.numpy.load_file(tmp_path / "ours")
    assert parts["w.codes"].tolist() == [0x21, 0x0F]
    with safetensors.safe_open(tmp_path / "ours", "np") as file:
        metadata = file.metadata()
    assert metadata == {"samebits.format_version": "1", "w.kind": "qtensor", "w.dtype": "int4"}
    safetensors.numpy.save_file(parts, tmp_path / "theirs", metadata)
    assert_same_item(sb.load(tmp_path / "theirs")["w"], q)
    safetensors.numpy.save_file(parts, tmp_path / "plain")
    assert sb.load(tmp_path / "plain").keys() == parts.keys()
    safetensors.numpy.save_file(
        parts, tmp_path / "newer", metadata | {"samebits.format_version": "2"}
    )
    with pytest.raises(ValueError, match="format version 2"):
        sb.load(tmp_path / "newer")


def test_a_truncated_or_damaged_file_raises_but_never_crashes(tmp_path):
    original = np.fromfile(DATA / "items-v1.safetensors", np.uint8)
    for size in range(0, len(original), 7):
        original[:size].tofile(tmp_path / "f")
        with pytest.raises(ValueError, match="cannot load"):
            sb.load(tmp_path / "f")
    refused = 0
    for position in range(len(original)):
        damaged = original.copy()
        damaged[position] ^= 1 << position % 8
        damaged.tofile(tmp_path / "f")
        try:
            for item in sb.load(tmp_path / "f").values():
                repr(item.update(X).quantize(X) if isinstance(item, sb.Observer) else item)
        except sb.Error:
            refused += 1
    assert refused > len(original) / 4


def test_a_refused_save_leaves_the_old_file(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(ValueError, match=r"'w\.scale' is needed"):
        sb.save({"w": sb.quantize(X), "w.scale": X}, tmp_path / "f")
    with pytest.raises(TypeError, match="must map names"):
        sb.save(sb.quantize(X), tmp_path / "f")
    with pytest.raises(OSError, match="No such file"):
        sb.load(tmp_path / "absent")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
