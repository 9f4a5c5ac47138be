"""Finds the residual that is added to a layer's output, whose errors GPTQ can make up for too."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)


class Residuals(TorchFunctionMode):
    """A residual is known only once it is added, which is too late. But it is mostly the input of
    an earlier module, such as the block or its norm. One watched run shows which.
    """

    def __init__(self, model: nn.Module, layers: set[nn.Module]) -> None:
        """It adds hooks to the model; restore it afterwards."""
        super().__init__()
        self._sources: dict[nn.Module, nn.Module] = {}
        self._held = threading.local()
        # While watching: each module's input in order, and the last layer's output with the number
        # of inputs before it.
        self._inputs: list[tuple[nn.Module, Any]] | None = None
        self._last: tuple[nn.Module, Any, int] | None = None
        for module in model.modules():
            module.register_forward_pre_hook(self._before)
        for layer in layers:
            layer.register_forward_hook(self._after)

    def _before(self, module: nn.Module, arguments: Any) -> None:
        if not (arguments and type(arguments[0]) is Tensor and arguments[0].is_floating_point()):
            return
        if self._inputs is not None:
            self._inputs.append((module, weakref.ref(arguments[0])))
        elif module in self._sources.values():
            vars(self._held)[str(id(module))] = weakref.ref(arguments[0])

    def _after(self, layer: nn.Module, _: Any, output: Tensor) -> None:
        if self._inputs is not None:
            self._last = layer, weakref.ref(output), len(self._inputs)

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function in _ADDITIONS and not options and self._last and self._inputs:
            layer, output, count = self._last
            for own, other in (arguments[:2], arguments[1::-1]):
                if own is output() and getattr(other, "shape", None) == own.shape:
                    found = [module for module, x in self._inputs[:count] if x() is other]
                    if found:
                        self._sources[layer] = found[-1]
        return function(*arguments, **options or {})

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._inputs = []
        try:
            with self:
                yield
        finally:
            self._inputs = self._last = None

    def of_layer(self, layer: nn.Module) -> Tensor | None:
        """In the run on this thread."""
        held = vars(self._held).get(str(id(self._sources.get(layer))))
        return held and held()
