import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from strategies import arrays, generators
from support import assert_same_bytes, normal

all_bits = st.sampled_from([8, 4, 2])
tables = arrays(st.tuples(st.integers(1, 40), st.integers(1, 40).map(lambda quads: 4 * quads)))


def pytorch(bits, name, *arguments, **options):
    operator = getattr(
        torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_{name}"
    )
    tensors = (
        torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in arguments
    )
    return operator(*tensors, **options).numpy()


def row_errors(table, bits, method):
    return np.square(
        sb.unpack_rowwise(sb.pack_rowwise(table, bits, method), bits) - table.astype(float)
    ).sum(axis=1)


@given(tables, all_bits)
def test_packed_bytes_and_unpacked_values_equal_pytorchs(table, bits):
    assert_same_bytes(sb.pack_rowwise(table, bits), pytorch(bits, "prepack", table))
    if bits < 8:
        assert_same_bytes(
            sb.pack_rowwise(table, bits, "greedy"), pytorch(bits, "prepack", table, True, 200, 0.16)
        )
    best = sb.pack_rowwise(table, bits, "best")
    np.testing.assert_array_equal(sb.unpack_rowwise(best, bits), pytorch(bits, "unpack", best))


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_constant_and_nearly_constant_rows_equal_pytorchs(bits):
    table = np.array(
        [[0] * 4, [-0.0] * 4, [0.9999] * 4, [1.0001] * 4, [0, 1e-7, 0, 0], [1, 1.000001, 1, 1]],
        np.float32,
    )
    assert_same_bytes(sb.pack_rowwise(table, bits), pytorch(bits, "prepack", table))
    assert (row_errors(table, bits, "best") < 1e-7).all()


@given(
    tables,
    all_bits,
    generators,
    st.sampled_from([np.int32, np.int64]),
    st.booleans(),
    st.booleans(),
)
def test_bags_equal_pytorchs(table, bits, rng, index_type, weighted, include_last_offset):
    packed = pytorch(bits, "prepack", table)
    indices = rng.integers(len(table), size=60).astype(index_type)
    offsets = np.sort(
        [0, *rng.choice([0, 1, 7, 8, 30, 60], 5), *[60] * include_last_offset]
    ).astype(index_type)
    options = {
        "per_sample_weights": torch.from_numpy(normal(60)) if weighted else None,
        "include_last_offset": include_last_offset,
    }
    expected = pytorch(bits, "rowwise_offsets", packed, indices, offsets, **options)
    assert_same_bytes(sb.embedding_bag(packed, bits, indices, offsets, **options), expected)


def test_mean_two_axes_and_empty_inputs():
    packed = sb.pack_rowwise(normal(9, 20), 4)
    values = torch.from_numpy(sb.unpack_rowwise(packed, 4))
    indices, offsets = torch.tensor([1, 8, 8, 0, 3, 2]), torch.tensor([0, 4, 4])
    for arguments in ((indices, offsets), (indices.reshape(2, 3),)):
        expected = torch.nn.functional.embedding_bag(
            arguments[0], values, *arguments[1:], mode="mean"
        )
        np.testing.assert_allclose(
            sb.embedding_bag(packed, 4, *arguments, mode="mean"), expected, atol=1e-6
        )
    assert sb.embedding_bag(packed, 4, [], []).shape == (0, 20)
    assert not sb.embedding_bag(packed, 4, [], [0, 0]).any()
    assert sb.unpack_rowwise(sb.pack_rowwise(np.zeros((0, 8)), 2), 2).shape == (0, 8)
    assert sb.unpack_rowwise(sb.pack_rowwise(np.zeros((3, 0)), 2, "best"), 2).shape == (3, 0)


@given(tables, all_bits)
def test_best_is_never_worse_than_greedy_on_any_row(table, bits):
    assert (row_errors(table, bits, "best") <= row_errors(table, bits, "greedy")).all()


def test_best_has_a_quarter_less_error_at_2_bits():
    table = normal(500, 128)
    assert (
        np.sqrt(row_errors(table, 2, "best").sum() / row_errors(table, 2, "greedy").sum()) <= 0.75
    )


def test_memory_mapped_tables_pack_in_pieces_and_serve_bags(tmp_path, machines):
    table = normal(40_000, 128).astype(np.float16)
    np.save(tmp_path / "table.npy", table)
    np.save(
        tmp_path / "packed.npy", sb.pack_rowwise(np.load(tmp_path / "table.npy", mmap_mode="r"), 4)
    )
    packed = np.load(tmp_path / "packed.npy", mmap_mode="r")
    assert_same_bytes(np.array(packed), pytorch(4, "prepack", table.astype(np.float32)))
    indices, offsets = np.arange(40_000)[::-3], np.arange(0, 13_000, 13)
    expected = pytorch(4, "rowwise_offsets", np.array(packed), indices.copy(), offsets)
    for _ in machines():
        assert_same_bytes(sb.embedding_bag(packed, 4, indices, offsets), expected)

    edited = np.load(tmp_path / "table.npy", mmap_mode="c")
    edited[39_999, 5] = np.nan
    with pytest.raises(ValueError, match="row 39999 of the table holds NaN"):
        sb.pack_rowwise(edited, 4)


PACKED = sb.pack_rowwise(normal(5, 8), 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: sb.pack_rowwise([[0, 1], [-7e4, 0]], 4), ValueError, "row 1 .* float16"),
        (lambda: sb.pack_rowwise([[0, 0, 0, 3e5]], 2, "best"), ValueError, "row 0 .* float16"),
        (lambda: sb.pack_rowwise([[-3e38, 3e38]], 8), ValueError, "row 0 .* float32"),
        (lambda: sb.pack_rowwise(normal(2, 6), 2), ValueError, "6 columns.*multiple of 4"),
        (lambda: sb.pack_rowwise(normal(2, 8), 3), ValueError, "bits is 3"),
        (lambda: sb.pack_rowwise(normal(2, 8), 4, "fast"), ValueError, "method is 'fast'"),
        (lambda: sb.pack_rowwise(normal(8), 4), ValueError, r"\[rows, columns\]"),
        (lambda: sb.unpack_rowwise(normal(2, 8), 4), TypeError, "must be uint8"),
        (lambda: sb.unpack_rowwise(PACKED[:, :5], 8), ValueError, "8 or more bytes"),
        (
            lambda: sb.embedding_bag(PACKED, 4, [0, 5], [0]),
            ValueError,
            r"indices\[1\] is 5; the table has 5 rows",
        ),
        (lambda: sb.embedding_bag(PACKED, 4, [-1], [0]), ValueError, r"indices\[0\] is -1"),
        (lambda: sb.embedding_bag(PACKED, 4, [0.5], [0]), TypeError, "indices is float64"),
        (lambda: sb.embedding_bag(PACKED, 4, [0, 1], [1]), ValueError, r"offsets\[0\] is 1"),
        (lambda: sb.embedding_bag(PACKED, 4, [0, 1], [0, 3]), ValueError, r"offsets\[1\] is 3"),
        (lambda: sb.embedding_bag(PACKED, 4, [0, 1], [0, 2, 1]), ValueError, r"offsets\[2\] is 1"),
        (lambda: sb.embedding_bag(PACKED, 4, [0], [0], "max"), ValueError, "mode is 'max'"),
        (
            lambda: sb.embedding_bag(PACKED, 4, [0], [0], "sum", [1, 2]),
            ValueError,
            "per_sample_weights has shape",
        ),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, sb.Error)
