"""OpenVINO with NNCF's static int8, compiled for latency."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# Both packages would report their use over the network.
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}

import openvino

from samebits._base.arrays import Array


def quantize(
    source: Path, output: Path, batches: Iterable[dict[str, Array]], is_transformer: bool
) -> Path:
    if not output.exists():
        import nncf

        nncf.set_log_level(logging.ERROR)
        samples = list(batches)
        quantized = nncf.quantize(
            openvino.Core().read_model(source),
            nncf.Dataset(samples),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        )
        openvino.save_model(quantized, output, compress_to_fp16=False)
    return output


class OpenVinoSession:
    """With `feeds`, the model is compiled for their shapes alone, which OpenVINO runs fastest."""

    def __init__(self, path: Path, threads: int, feeds: Mapping[str, Array] | None = None) -> None:
        core = openvino.Core()
        model = core.read_model(path)
        if feeds is not None:
            model.reshape({name: list(array.shape) for name, array in feeds.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",
            # Pinning would also hold the other contenders' threads to its cores.
            "ENABLE_CPU_PINNING": False,
        }
        self._request = core.compile_model(model, "CPU", settings).create_infer_request()

    def run(self, _: None, feeds: Mapping[str, Array]) -> list[Any]:
        return list(self._request.infer(feeds, share_inputs=True, share_outputs=True).values())
