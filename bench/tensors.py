"""Quantized tensors and embedding tables against PyTorch, on one thread."""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import samebits as sb
from footprint import probe
from samebits._base.arrays import Array
from timing import alternate, median, speedup

_COLUMNS = 128
_TORCH_NAMES = {8: "byte", 4: "4bit", 2: "2bit"}
_MAPPED_TABLE_BYTES = 4 << 30

_BANDWIDTH_BYTES = 128 << 20

# The row's label, the unit of work, the units in one call, the bytes moved for each unit, our
# call, and PyTorch's call.
Case = tuple[str, str, int, int, Callable[[], object], Callable[[], object]]


def _normal(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _operator(bits: int, name: str) -> Any:
    return getattr(torch.ops.quantized, f"embedding_bag_{_TORCH_NAMES[bits]}_{name}")


def _tensor_cases() -> Iterator[Case]:
    for rows in (256, 16384):
        x = _normal(rows, 1024)
        scales, zeros = np.full(rows, 0.03, np.float32), np.full(rows, 128)
        tensor, parameters = (
            torch.from_numpy(x),
            (torch.from_numpy(scales), torch.from_numpy(zeros)),
        )
        pairs = {
            "per tensor": (
                partial(sb.quantize_per_tensor, x, 0.03, 128, "uint8"),
                partial(torch.quantize_per_tensor, tensor, 0.03, 128, torch.quint8),
            ),
            "per channel": (
                partial(sb.quantize_per_channel, x, scales, zeros, 0, "uint8"),
                partial(torch.quantize_per_channel, tensor, *parameters, 0, torch.quint8),
            ),
        }
        for name, (ours, theirs) in pairs.items():
            yield f"quantize {name}, {rows}×1024", "elements", x.size, 5, ours, theirs
            yield (
                f"dequantize {name}, {rows}×1024",
                "elements",
                x.size,
                5,
                ours().dequantize,
                theirs().dequantize,
            )


def _search_cases() -> Iterator[Case]:
    table = _normal(1000, _COLUMNS)
    ours = partial(sb.pack_rowwise, table, 4, "greedy")
    yield (
        "greedy search and packing, 4 bits",
        "rows",
        len(table),
        4 * _COLUMNS,
        ours,
        partial(_operator(4, "prepack"), torch.from_numpy(table), True, 200, 0.16),
    )
    x = _normal(16384)
    settings = (x.size, 200, 0.16, 4)
    yield (
        f"greedy search, one array of {x.size}",
        "elements",
        x.size,
        4,
        partial(sb.choose_qparams_optimized, x, *settings),
        partial(torch.choose_qparams_optimized, torch.from_numpy(x), *settings),
    )


def _bag_cases() -> Iterator[Case]:
    offsets = np.arange(0, 200_000, 40)
    for rows in (10_000, 2_000_000):
        table = _normal(rows, _COLUMNS)
        indices = np.random.default_rng(0).integers(rows, size=200_000)
        for bits in _TORCH_NAMES:
            packed = sb.pack_rowwise(table, bits)
            theirs = partial(
                _operator(bits, "rowwise_offsets"),
                *map(torch.from_numpy, (packed, indices, offsets)),
            )
            yield (
                f"bags of 40, {bits} bits, {rows:,} rows",
                "rows",
                len(indices),
                packed.shape[1],
                partial(sb.embedding_bag, packed, bits, indices, offsets),
                theirs,
            )


def speed(rounds: int) -> list[dict[str, Any]]:
    warnings.filterwarnings("ignore", message=".*deprecated.*")
    sb.set_num_threads(1)
    torch.set_num_threads(1)
    streamed = np.ones(_BANDWIDTH_BYTES // 4, np.float32)
    rows = []
    for cases in (_tensor_cases, _search_cases, _bag_cases):
        for label, unit, count, unit_bytes, ours, theirs in cases():
            times = alternate({"ours": ours, "theirs": theirs, "read": streamed.max}, rounds)
            at_bandwidth = [
                seconds * count * unit_bytes / streamed.nbytes for seconds in times["read"]
            ]
            rows.append(
                {
                    "work": label,
                    "rate": f"{count / median(times['ours']) / 1e6:,.2f} M {unit}/s",
                    "vs_torch": speedup(times["ours"], times["theirs"]),
                    "bandwidth": speedup(times["ours"], at_bandwidth)[1],
                }
            )
    return rows


def table_errors() -> list[dict[str, Any]]:
    table = _normal(20_000, _COLUMNS)
    rows = []
    for bits in _TORCH_NAMES:
        squares = {
            method: np.square(
                sb.unpack_rowwise(sb.pack_rowwise(table, bits, method), bits) - table.astype(float)
            ).sum(axis=1)
            for method in ("minmax", "greedy", "best")
        }
        errors = {
            method: float(np.sqrt(sums.sum() / np.square(table, dtype=float).sum()))
            for method, sums in squares.items()
        }
        worse = int((squares["best"] > squares["greedy"]).sum())
        rows.append(
            {
                "bits": bits,
                **errors,
                "gain": 1 - errors["best"] / errors["greedy"],
                "worse_rows": worse,
            }
        )
    return rows


def table_memory() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.f32"
        block = _normal(1 << 17, _COLUMNS).tobytes()
        with path.open("wb") as file:
            file.writelines([block] * (_MAPPED_TABLE_BYTES // len(block)))
        return [probe("pack", path, _COLUMNS)]
