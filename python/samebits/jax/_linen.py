"""A Linen module with its variables, as a Host. Neither is changed: the results are new ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from samebits._base.errors import InvalidValueError, check_type
from samebits.jax._layer import Adapter
from samebits.jax._linen_model import LORA, PACKED, RANGES, Gone, LinenModel, describe, kernel_name
from samebits.jax._weights import Weight, stored_rule
from samebits.rules.rule import QtRule
from samebits.training.batches import Batch, Calibration
from samebits.training.layers import Found


class LinenHost:
    def __init__(self, model: Any, variables: Any) -> None:
        check_type(
            "variables", variables, Mapping, "the Linen module's variables, as init gives them"
        )
        self._model = model.changed() if isinstance(model, LinenModel) else LinenModel(model)
        self._flat = flatten_dict(dict(variables))

    @property
    def calibration(self) -> Calibration | None:
        return self._model.calibration

    @calibration.setter
    def calibration(self, kept: Calibration | None) -> None:
        self._model.calibration = kept

    def forward(self) -> Callable[..., Any]:
        return self._model.module.__call__  # type: ignore[no-any-return]

    def _path(self, weight: Weight) -> tuple[str, ...]:
        return next(path for path in self._model.seen if ".".join(path) == weight.name)

    def _weight(self, path: tuple[str, ...]) -> Weight:
        model, seen = self._model, self._model.seen[path]

        def read(collection: str, name: str) -> Any:
            return nn.meta.unbox(self._flat.get((collection, *path, name)))

        kernel, packed = read("params", kernel_name(seen.op)), read(PACKED, "codes")
        if kernel is None and packed is None:
            raise InvalidValueError(
                f"the variables have no weight for the layer {'.'.join(path)!r}"
            )
        stack = (
            packed.shape[:-2] if kernel is None else kernel.shape[: -len(seen.probe.kernel_shape)]
        )
        scale = model.lora_scales.get(path)
        return Weight(
            ".".join(path),
            seen.op,
            seen.probe,
            tuple(stack),
            kernel,
            packed,
            read("params", "bias"),
            model.rule_for(path, seen.op),
            read(RANGES, "act_range"),
            read(RANGES, "act_batches"),
            None if scale is None else Adapter(read(LORA, "lora_a"), read(LORA, "lora_b"), scale),
            "it has a mask" * seen.has_mask,
        )

    def weights(self) -> list[Weight]:
        if not self._model.seen:
            raise InvalidValueError(
                "a Linen module shows its layers only when it runs; call calibrate first, or init "
                "or apply of the model from quantize_module"
            )
        return [self._weight(path) for path in self._model.seen]

    def describe(self) -> tuple[Sequence[Found], int]:
        return describe(self._model.seen, unflatten_dict(self._flat))

    def copy(self) -> "LinenHost":
        return LinenHost(*self.result())

    def runner(
        self, takes_ranges: bool = False, rules: Mapping[str, QtRule] | None = None
    ) -> Callable[[Batch], Any]:
        model = self._model.changed(replaced=rules) if rules else self._model
        self._moved = dict(self._flat)
        for path in self._flat if takes_ranges else ():
            if path[0] == RANGES and path[-1].endswith("_batches"):
                self._moved[path] = jnp.zeros_like(self._flat[path])

        def run(batch: Batch) -> Any:
            variables, mutable = unflatten_dict(self._moved), [RANGES] * takes_ranges
            output, changed = model.apply(
                variables, *batch.arguments, **batch.keywords, mutable=mutable
            )
            self._moved |= flatten_dict(changed)
            return output

        return run

    def keep_ranges(self) -> None:
        for path, count in self._moved.items():
            if path[0] == RANGES and path[-1].endswith("_batches") and count.any():
                ends = (*path[:-1], path[-1].replace("_batches", "_range"))
                self._flat |= {path: count, ends: self._moved[ends]}

    def _drop(self, collection: str, path: tuple[str, ...]) -> None:
        self._flat = {key: x for key, x in self._flat.items() if key[:-1] != (collection, *path)}

    def set_packed(self, weight: Weight, rule: QtRule, packed: Any) -> None:
        path, name, kernel = self._path(weight), kernel_name(weight.op), weight.kernel
        del self._flat["params", *path, name]
        self._drop(RANGES, path)
        self._flat[PACKED, *path, "codes"] = jnp.asarray(packed)
        # Its dtype and its shape, for convert to restore a model from.
        self._flat[PACKED, *path, f"{name}_shape"] = jnp.array(kernel.shape, jnp.int32)
        self._flat[PACKED, *path, "dtype"] = jnp.zeros((), kernel.dtype)
        self._model.gone = {**self._model.gone, path: Gone(rule, name, kernel.shape, kernel.dtype)}

    def set_adapter(self, weight: Weight, adapter: Adapter) -> None:
        path = self._path(weight)
        self._flat |= {(LORA, *path, "lora_a"): adapter.down, (LORA, *path, "lora_b"): adapter.up}
        self._model.lora_scales = {**self._model.lora_scales, path: adapter.scale}

    def set_merged(self, weight: Weight, kernel: Any, bias: Any) -> None:
        path, model = self._path(weight), self._model
        self._drop(LORA, path)
        self._drop(PACKED, path)
        for name, value in (("kernel", kernel), ("bias", bias)):
            if value is not None:
                former = self._flat.get(("params", *path, name))
                is_boxed = isinstance(former, nn.meta.AxisMetadata)
                self._flat["params", *path, name] = (
                    former.replace_boxed(value) if is_boxed else value
                )
        model.gone = {key: x for key, x in model.gone.items() if key != path}
        model.lora_scales = {key: x for key, x in model.lora_scales.items() if key != path}

    def load(self, state: Any) -> None:
        gone = {}
        for key, shape in self._flat.items():
            if key[0] == PACKED and key[-1].endswith("_shape"):
                codes, like = (self._flat[*key[:-1], name] for name in ("codes", "dtype"))
                rule, sizes = (
                    stored_rule(".".join(key[1:-1]), codes),
                    tuple(np.asarray(shape).tolist()),
                )
                gone[key[1:-1]] = Gone(rule, key[-1].removesuffix("_shape"), sizes, like.dtype)
        if not gone:
            raise InvalidValueError("state_dict has no converted weight; it must come from convert")
        self._model.gone = gone

    def result(self) -> Any:
        return self._model, unflatten_dict(self._flat)
