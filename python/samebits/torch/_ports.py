"""An exported model's inputs and outputs: their free axes and their names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from samebits._base.errors import InvalidValueError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _without_repeats(arguments: Arguments) -> Arguments:
    """Given one tensor as the example of two inputs, PyTorch would write a graph that reads one."""
    seen: set[int] = set()

    def distinct(x: Tensor) -> Tensor:
        is_repeat = id(x) in seen
        seen.add(id(x))
        return x.clone() if is_repeat else x

    return cast(Arguments, pytree.tree_map_only(Tensor, distinct, arguments))


def as_arguments(model: nn.Module, example_inputs: Any) -> Arguments:
    """The positional and the keyword arguments of the model's forward."""
    arguments: Arguments
    if isinstance(example_inputs, Mapping):
        arguments = (), dict(example_inputs)
        for name in example_inputs:
            if not str(name).isidentifier():
                raise InvalidValueError(
                    f"example_inputs has the key {name!r}; each key must name an argument of "
                    "forward. To pass a dictionary as one argument, put it in a tuple"
                )
    else:
        is_one = isinstance(example_inputs, Tensor)
        arguments = (example_inputs,) if is_one else tuple(example_inputs), {}
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise InvalidValueError(
            f"example_inputs does not fit forward({', '.join(signature.parameters)}): {error}"
        ) from None
    return _without_repeats(arguments)


def with_named_keywords(forward: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """`forward` with each of `names` as a parameter: torch.export frees no axis in **kwargs."""
    declared = inspect.signature(forward).parameters
    if all(name in declared for name in names):
        return forward
    named: Any = partial(forward)
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    named.__signature__ = inspect.Signature(parameters)
    return named  # type: ignore[no-any-return]


def free_axes(model: nn.Module, in_order: tuple[Any, ...], by_name: dict[str, Any]) -> Any:
    """PyTorch's dynamic_shapes: the batch may vary, and so may the tokens of ids and masks."""
    shapes = torch.export.ShapesCollection()
    for x in pytree.tree_leaves((in_order, by_name)):
        if isinstance(x, Tensor):
            free = min(x.ndim, 1 if x.is_floating_point() else 2)
            shapes[x] = dict.fromkeys(range(free), torch.export.Dim.AUTO)
    return shapes.dynamic_shapes(model, in_order, by_name)


def _output_name(path: tuple[Any, ...]) -> str | None:
    """Such as "logits" or "hidden_states.0". An output that has only a position has no name."""
    if all(isinstance(step, pytree.SequenceKey) for step in path):
        return None
    return ".".join(str(*vars(step).values()) for step in path)


def name_outputs(program: Any, first: int) -> None:
    """Names the outputs from `first` on by their keys or fields in what the model returns."""
    traced, graph = program.exported_program, program.model.graph
    results = pytree.tree_unflatten(traced.graph_signature.user_outputs, traced.call_spec.out_spec)
    paths = [path for path, leaf in pytree.tree_leaves_with_path(results) if leaf is not None]
    inner = {value.name: value for node in graph.all_nodes() for value in node.outputs}
    for index, (output, path) in list(enumerate(zip(graph.outputs, paths, strict=False)))[first:]:
        name = _output_name(path)
        ports = (*graph.inputs, *graph.initializers.values(), *graph.outputs[:index])
        if name is None or output in ports or any(port.name == name for port in ports):
            continue
        if (other := inner.pop(name, None)) is not None and other.name == name:
            other.name = f"{name}/inner"
        output.name = name
