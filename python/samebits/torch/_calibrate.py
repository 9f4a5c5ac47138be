"""calibrate, and the replay of its batches through which convert learns."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from samebits._base.arrays import Array
from samebits._base.errors import check_type
from samebits.rules.rule import QtRule
from samebits.torch._classes import Layer, Mode, avoid_fused_paths, find_layers, restoring
from samebits.torch._engines import as_numpy
from samebits.torch._functions import Call
from samebits.torch._layer import STATE, as_batch, run_layer
from samebits.torch._modules import Model, QtCompound, QtLayer
from samebits.torch._residuals import Residuals
from samebits.torch._sites import Place
from samebits.training.batches import Batch, Calibration, batches_in
from samebits.training.conversion import Replay, Request, Site, current_callback, replaying

# The attribute of a model that holds its Calibration until it is converted.
KEPT = "_samebits_calibration"
_FLOAT = QtRule()


def _run(model: nn.Module, batch: Batch) -> None:
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    arguments, keywords = pytree.tree_map_only(Tensor, lambda x: x.to(device), batch)
    with torch.no_grad():
        model(*arguments, **keywords)


def _note_size(sizes: list[Any], op: str, _: Any, arguments: Any, keywords: Any) -> None:
    x = next((x for x in pytree.tree_leaves((arguments, keywords)) if torch.is_tensor(x)), None)
    if x is not None and x.numel() > 0:
        rows = len(x) if op == "conv" else x.numel() // (1 if op == "embedding" else x.shape[-1])
        sizes.append((rows, x.numel() // rows))


def calibrate(model: Model, data: Any) -> Model:
    """Runs the model on typical inputs in eval mode, and returns it.

    `data` is a DataLoader, or any iterable of batches. A batch is a tensor, a dictionary of keyword
    arguments, or a tuple of which the model gets as many items as it requires; labels are left out.

    Each static range from `quantize_module` starts afresh, and becomes the mean over all batches.
    The first batches are kept with the model, for `convert` to round the weights by.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    batches, kept, sizes = batches_in(data, model.forward), Calibration(), list[tuple[int, int]]()
    static = [x for x in model.modules() if isinstance(x, QtLayer) and x.rule.act_static_scale]
    with restoring(model):
        model.eval()
        avoid_fused_paths(model)
        for layer in find_layers(model):
            hook = partial(_note_size, sizes, layer.op)
            layer.module.register_forward_pre_hook(hook, with_kwargs=True)
        for product in static:
            product.training = True
            for name in product._buffers.keys() & STATE:
                product._buffers[name] = torch.zeros_like(product._buffers[name])
        for batch in batches:
            # A loader may use its memory again, and a model may write to its input.
            copy = pytree.tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), batch)
            _run(model, batch)
            kept.add(copy, sizes)
            sizes.clear()
            if kept.is_full and not static:
                break
        kept.check_not_empty()
        ranges = [(x._buffers["act_range"], x._buffers["act_batches"]) for x in static]
    for product, (ends, count) in zip(static, ranges, strict=True):
        if count > 0:
            product.act_range, product.act_batches = ends, count
    setattr(model, KEPT, kept)
    return model


class _ReplayCall(Call):
    site: Site
    source: int
    residual: Tensor | None

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        counts = None if sizes is None else as_numpy(sizes)
        residual = None if self.residual is None else as_numpy(self.residual.float())
        request = Request(self.site, as_numpy(lhs.float()), counts, self.source, residual)
        output = current_callback()(request)
        if output is None:
            return super().product(lhs, rhs, sizes, geometry)
        return torch.from_numpy(output).to(lhs.device)


class _Replayed(Mode):
    """The mode of a product while convert runs the model."""

    prefix = "Replayed"
    site: Site
    residuals: Residuals
    matrix: Any

    def _operand(self) -> Tensor:
        return self.matrix()

    def _multiply(
        self, input: Tensor, operand: Tensor, bias: Any, window: Sequence[int], sizes: Any = None
    ) -> Tensor:
        batch = as_batch(input, operand.shape, bool(window))
        call = _ReplayCall(batch, operand, _FLOAT, None, None)
        call.site, call.source = self.site, input.data_ptr()
        call.residual = self.residuals.of_layer(self)
        return run_layer(call, input, bias, window, sizes)


@contextmanager
def replayed(model: nn.Module, sites: Mapping[Place, Site]) -> Iterator[Replay]:
    threads, caller = torch.get_num_threads(), threading.current_thread()
    is_first = True

    def replay(batch: Batch, callback: Callable[[Request], Array | None]) -> None:
        nonlocal is_first
        if threading.current_thread() is not caller:
            torch.set_num_threads(1)  # hundreds of threads would each keep a pool of their own
        watching, is_first = residuals.watching() if is_first else nullcontext(), False
        with replaying(callback), watching:
            _run(model, pytree.tree_map_only(Tensor, torch.clone, batch))

    with restoring(model):
        layers: set[Layer] = {layer for layer, _ in sites if layer.op != "embedding"}
        residuals = Residuals(model, {x.module for x in layers if x.op == "linear"})
        for layer in layers:
            layer.set_modes(_Replayed, QtCompound)
            for part, product in layer.products().items():
                product.site, product.residuals = sites[layer, part], residuals
        avoid_fused_paths(model.eval())
        try:
            yield replay
        finally:
            torch.set_num_threads(threads)
