"""export: writes an NNX or Linen model as a quantized ONNX file."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits import _core
from samebits._base.arrays import PathArgument, as_path
from samebits._base.errors import Error, InvalidTypeError, InvalidValueError, ModelError
from samebits._base.files import check_replaceable, staging_folder
from samebits.jax._convert import convert_host, host_of
from samebits.training.batches import Batch
from samebits.training.exports import check_names, warn_unless_runnable

_FREE_AXES = ("batch", "tokens")
_SHORTER = re.compile(r"min\((\d+), (tokens\d*)\)")


def _as_batch(example_inputs: Any) -> Batch:
    if isinstance(example_inputs, Mapping):
        return Batch((), dict(example_inputs))
    is_one = hasattr(example_inputs, "shape")
    if not is_one and not isinstance(example_inputs, tuple | list):
        raise InvalidTypeError(
            f"example_inputs is {type(example_inputs).__name__}; it must be an array, or a tuple "
            "or dictionary of arguments"
        )
    return Batch((example_inputs,) if is_one else tuple(example_inputs), {})


def _name_of(path: Sequence[Any]) -> str:
    return str(jax.tree_util.keystr(tuple(path), simple=True, separator="."))


def _input_names(forward: Callable[..., Any], batch: Batch) -> Iterator[str]:
    """One for each of the batch's leaves."""
    declared = list(inspect.signature(forward).parameters.values())
    for (_, place, *inner), _ in jax.tree.leaves_with_path(batch):
        name = _name_of([place])
        if name.isdigit():
            is_named = int(name) < len(declared) and declared[int(name)].kind <= 1
            name = declared[int(name)].name if is_named else f"input{name}"
        yield ".".join(filter(None, (name, _name_of(inner))))


def _trace(
    run: Callable[[Batch], Any], batch: Batch, free: int, limits: Sequence[str] = ()
) -> tuple[Any, Any]:
    """The first axis of each array is free, and so is the second of integers, up to `free` axes."""
    leaves, tree = jax.tree.flatten(batch)
    places = [index for index, x in enumerate(leaves) if hasattr(x, "shape")]
    scope, symbols, specs = jax.export.SymbolicScope(limits), dict[tuple[int, int], Any](), []
    for x in (jnp.asarray(np.asarray(leaves[place])) for place in places):
        shape = list(x.shape)
        for axis in range(min(free, x.ndim, 1 if jnp.issubdtype(x.dtype, jnp.floating) else 2)):
            # Axes that have one size in the example have one size in the file.
            count = sum(key[0] == axis for key in symbols)
            (new,) = jax.export.symbolic_shape(f"{_FREE_AXES[axis]}{count or ''}", scope=scope)
            shape[axis] = symbols.setdefault((axis, shape[axis]), new)
        specs.append(jax.ShapeDtypeStruct(shape, x.dtype))

    def call(*arrays: Any) -> Any:
        given = dict(zip(places, arrays, strict=True))
        return run(jax.tree.unflatten(tree, [given.get(at, x) for at, x in enumerate(leaves)]))

    try:
        return jax.make_jaxpr(call, return_shape=True)(*specs)  # type: ignore[no-any-return]
    except (TypeError, ValueError) as error:
        # A model that slices a table of positions works only up to that table's length.
        found = _SHORTER.search(str(error))
        if found is None or (limit := f"{found[2]} <= {found[1]}") in limits:
            raise
        return _trace(run, batch, free, [*limits, limit])


def _named(defaults: Sequence[str], given: Sequence[str] | None) -> list[str]:
    return [*(given or ()), *defaults[len(given or ()) :]][: len(defaults)]


def _lowered(traced: tuple[Any, Any], inputs: Sequence[str], output_names: Any) -> Any:
    from samebits.jax._lowering import lower
    from samebits.jax._onnx_graph import OnnxGraph

    (jaxpr, results), graph = traced, OnnxGraph()
    values = lower(
        graph, jaxpr, [graph.input(*pair) for pair in zip(inputs, jaxpr.in_avals, strict=True)]
    )
    if failed := [x for x in values if isinstance(x, Exception)]:
        raise ModelError(
            f"cannot export the model: it uses JAX's {failed[0]}, which has no rule for ONNX"
        )
    paths = [_name_of(path) for path, _ in jax.tree.leaves_with_path(results)]
    names = _named([x if x[:1].isalpha() else f"output{x}" for x in paths], output_names)
    if len({*inputs, *names}) != len(inputs) + len(names):
        raise InvalidValueError(
            f"the inputs {inputs} and the outputs {names} must all have different names"
        )
    return graph.model(list(zip(names, values, jaxpr.out_avals, strict=True))), graph.uses


def export(
    model: Any,
    example_inputs: Any,
    path: PathArgument,
    *,
    variables: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Writes a model from `quantize_module` or `convert` with the codes that it has in eval mode.

    `example_inputs` is an array, a tuple of arguments or a dictionary of keyword arguments. The
    first axis of each array is free, and so is the second of an integer array, if the model allows
    that. A Linen model needs its `variables`.
    """
    import onnx

    host, batch, target = (
        host_of(model, variables).copy(),
        _as_batch(example_inputs),
        as_path(path, "path"),
    )
    check_replaceable(target)
    check_names("input_names", input_names)
    check_names("output_names", output_names)
    each = zip(_input_names(host.forward(), batch), jax.tree.leaves(batch), strict=True)
    inputs = _named([name for name, x in each if hasattr(x, "shape")], input_names)
    with jax.default_device(jax.devices("cpu")[0]):
        _trace(host.runner(), batch, 0)  # it shows a Linen module's layers, and any plain mistake
        convert_host(host, None, quiet=True, action="export")
        for free in (2, 1, 0):
            try:
                traced, uses = _lowered(_trace(host.runner(), batch, free), inputs, output_names)
                break
            except Exception as error:  # a model may fail in any way on sizes that are no numbers
                if free == 0 or (
                    isinstance(error, Error)
                    and not isinstance(error, ModelError | InvalidTypeError)
                ):
                    raise
                reason = str(error).strip().partition("\n")[0]
    if not uses and not any(node.op_type.endswith("uantizeLinear") for node in traced.graph.node):
        raise InvalidValueError(
            "the model has no quantized layer; call quantize_module or convert first"
        )
    with staging_folder(target) as staged:
        onnx.save(traced, staged / "traced.onnx", save_as_external_data=True, location="data")
        _core.export_traced(staged / "traced.onnx", uses, target)
    if free < 2:
        fixed = "all sizes are" if free == 0 else "the second axis of each input is"
        warnings.warn(f"in the file, {fixed} fixed as in the example: {reason}", stacklevel=2)
    warn_unless_runnable(target)
