"""Calls the core through XLA's foreign function interface. bindings/xla.cpp is the other side."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax._src.export import _export

from samebits import _core

TARGET = "samebits"
jax.ffi.register_ffi_target(TARGET, _core.xla_handler(), platform="cpu")
# jax.export refuses a target unless its calls are promised to stay valid, as these are.
getattr(_export, "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE", set[str]()).add(TARGET)


def floats(*shape: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, np.float32)


def call(
    step: str, outputs: Mapping[str, Any], inputs: Mapping[str, Any], **attributes: Any
) -> dict[str, Any]:
    """An input or an output that is None is left out. An attribute is text, or integers."""
    outputs, inputs = ({k: x for k, x in own.items() if x is not None} for own in (outputs, inputs))
    named = {
        name: value if isinstance(value, str) else np.array(value, np.int64)
        for name, value in attributes.items()
    }
    function = jax.ffi.ffi_call(TARGET, list(outputs.values()), vmap_method="sequential")
    names = {"inputs": " ".join(inputs), "outputs": " ".join(outputs)}
    return dict(zip(outputs, function(*inputs.values(), step=step, **names, **named), strict=True))


def call_for(step: str, output: Any, inputs: Mapping[str, Any], **attributes: Any) -> Any:
    """For a step that has one output."""
    return call(step, {"output": output}, inputs, **attributes)["output"]
