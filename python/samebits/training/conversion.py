"""Turns a model's float weights into stored layers, for either framework.

A stored layer is a uint8 array; see convert/stored_layer.h. With calibration data the model runs on
it twice side by side, in float and through the layers that are converted so far, as the quantizer
does with a graph.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import Error, InvalidValueError
from samebits.rules.rule import QtRule
from samebits.training import lockstep
from samebits.training.batches import Batch, real_rows
from samebits.training.layers import counted, has_fixed_range, say
from samebits.training.product import Product, range_rule, rule_from_text, rule_text

NOTHING_TO_CONVERT = (
    "the model has nothing to convert; call quantize_module first, or pass rules such as "
    "samebits.Rule(weight_qtype='int8', act_qtype='int8')"
)
_FORWARD_OPTIONS = (
    "weight_qtype",
    "act_qtype",
    "tile_size",
    "act_static_scale",
    "weight_calibration_method",
    "act_calibration_method",
    "rotate",
    "disable_channelwise_axes",
)
_CURES = _core.Cures(smooth=True, bias=True, gptq=True, gptq_for_int8=False)
# A layer that runs many times in a batch, as a recurrent one does, learns from this many elements.
_MOST_REPEATED = 1 << 23


def report_conversion(
    names: Sequence[str], weights: int, size: int, floats: int, uncalibrated: Sequence[QtRule]
) -> None:
    say(f"converted {counted(names)}")
    say(
        f"{weights:,} weights take {size / 1e6:.3g} MB, or {8 * size / weights:.2f} bits each; "
        f"{floats:,} parameters stay in float"
    )
    if any(map(_is_narrow, uncalibrated)):
        say("warning: linear layers under 8 bits lose far less if calibrate comes first")


def origin_of(rule: QtRule) -> str:
    """What a stored layer remembers of its rule: all that bears on the forward pass."""
    options = json.loads(rule_text(rule))
    return json.dumps({name: options[name] for name in _FORWARD_OPTIONS if name in options})


def check_origin(name: str, found: str, wanted: str) -> None:
    if found != wanted:
        raise InvalidValueError(
            f"the state dictionary has {name!r} under {rule_from_text(found)!r}, and the model has "
            f"it under {rule_from_text(wanted)!r}; convert a float model with state_dict= to take "
            "the stored rules"
        )


@dataclass(eq=False)
class Site:
    """A weight to convert. It is a stack of matrices or of filters, each with its outputs first."""

    name: str
    rule: QtRule
    read: Callable[[], Array]
    is_conv: bool = False
    has_bias: bool = False
    is_table: bool = False
    # The length of the stack.
    count: int = 1
    act_range: Array | None = None
    # A dot's geometry, if it contracts several axes.
    geometry: tuple[int, ...] | None = None
    # The result, for each of the stack.
    layers: list[Array] = field(default_factory=list)

    def source(self, weight: Array) -> _core.FloatLayer:
        product = Product.of_layer(self.rule, weight.shape)
        rule = replace(product, geometry=self.geometry or product.geometry).resolved()
        if self.act_range is not None and self.act_range.shape != (2,):
            raise InvalidValueError(
                "it has a static range for each position or tile, and can be stored with only "
                "one; name all its axes in act_batch_axes, and use no tiles"
            )
        flags = self.has_bias, self.is_table
        return _core.FloatLayer(origin_of(self.rule), rule, weight, self.act_range, *flags)

    def stacked(self) -> Array:
        """uint8 [stack, bytes]. Zeros fill up the shorter layers."""
        longest = max(map(len, self.layers))
        return np.stack([np.pad(layer, (0, longest - len(layer))) for layer in self.layers])


@contextmanager
def naming(name: str, action: str = "convert") -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"cannot {action} the layer {name!r}: {error}") from None


def freeze(site: Site, action: str = "convert") -> None:
    """Keeps the codes that the layer has in training."""
    with naming(site.name, action):
        stack = site.read()
        rows = stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
        site.layers = _core.freeze_layers(site.source(rows), len(stack))


class Request(NamedTuple):
    """One product of a running model. x is in the canonical form."""

    site: Site
    x: Array
    # The number of rows for each of the stack; None if they are equal.
    sizes: Array | None = None
    # Equal for the products that read one array, while the batch runs.
    source: int = 0
    # What the model adds to the output, if that is known.
    residual: Array | None = None

    def parts(self, count: int) -> list[Array]:
        sizes = [len(self.x) // count] * count if self.sizes is None else self.sizes
        return np.split(self.x, np.cumsum(sizes))[:count]


# Runs the model on a batch. It gives each product to the callback, which returns the output without
# its bias, or None to have it computed in float.
Replay = Callable[[Batch, Callable[[Request], Array | None]], object]


_replays = threading.local()


@contextmanager
def replaying(callback: Callable[..., Any]) -> Iterator[None]:
    """Lets a framework's layers find the callback of the replay that runs on their thread."""
    _replays.callback = callback
    try:
        yield
    finally:
        _replays.callback = None


def current_callback() -> Any:
    return getattr(_replays, "callback", None)


def _cure(sites: Sequence[Site], inputs: Sequence[Any] = (), errors: Sequence[Array] = ()) -> None:
    """Several sites read one input. `inputs` has the samples for each of their stack, and
    `errors` what the float model has more in those inputs, and then in the residual.
    """
    with naming(sites[0].name):
        stacks = [site.read() for site in sites]
        for index in range(len(stacks[0])):
            sources = [site.source(x[index]) for site, x in zip(sites, stacks, strict=True)]
            samples = inputs[index] if inputs else None
            of_inputs, of_residuals, *_ = (*errors, None, None)
            layers = _core.cure_layers(sources, samples, of_inputs, of_residuals, _CURES)
            for site, layer in zip(sites, layers, strict=True):
                site.layers.append(layer)


def _finite_rows(site: Site, *samples: Array) -> list[Array]:
    keep = np.logical_and.reduce([np.isfinite(x).all(axis=1) for x in samples])
    if len(keep) > 0 and not keep.any():
        raise InvalidValueError(
            f"each row that the calibration data brings to the layer {site.name!r} holds NaN or "
            "infinity; calibration needs finite values"
        )
    return [np.array(x) if keep.all() else x[keep] for x in samples]


def _unpadded(batch: Batch, x: Array) -> Array:
    mask = real_rows(batch, len(x))
    return x if mask is None else x[mask]


class _Survey:
    """What plain runs in float show: the layers' order, their shared inputs, and static ranges."""

    def __init__(self, sites: Sequence[Site], batches: Sequence[Batch], replay: Replay) -> None:
        self.order: dict[Site, int] = {}
        self._sources: dict[Site, tuple[int, Array]] = {}
        self._calls: Counter[Site] = Counter()
        self._ranges: Counter[Site] = Counter()
        replay(batches[0], self._count)
        self.repeated: dict[Site, list[Request]] = {
            site: [] for site, calls in self._calls.items() if calls > 1 and not site.is_conv
        }
        if self.repeated or any(site.rule.act_static_scale for site in sites):
            for batch in batches:
                replay(batch, partial(self._observe, batch))

    def _count(self, request: Request) -> None:
        site = request.site
        self.order.setdefault(site, len(self.order))
        self._calls[site] += 1
        # A number may be used again for another array, so a few rows are compared too.
        self._sources[site] = request.source, np.array(request.x[:: len(request.x) // 4 + 1])

    def _observe(self, batch: Batch, request: Request) -> None:
        site = request.site
        x = request.x if site.is_conv or request.sizes is not None else _unpadded(batch, request.x)
        if site.rule.act_static_scale:
            seen = _core.batch_range(x, range_rule(site.rule, site.is_conv))
            if np.isfinite(seen).all():
                ends = seen if site.act_range is None else site.act_range
                site.act_range = _core.moved_range(ends, self._ranges[site], seen)
                self._ranges[site] += 1
        if site in self.repeated and len(self.repeated[site]) * x.size < _MOST_REPEATED:
            self.repeated[site].append(request._replace(x=np.array(x)))

    def reads_alike(self, site: Site, other: Site) -> bool:
        (number, rows), (other_number, other_rows) = self._sources[site], self._sources[other]
        is_same = number == other_number and np.array_equal(rows, other_rows)
        return is_same and origin_of(site.rule) == origin_of(other.rule)


def _multiply(layers: Sequence[Callable[[Array], Array]], request: Request) -> Array:
    pairs = zip(layers, request.parts(len(layers)), strict=True)
    output = np.concatenate([layer(x) for layer, x in pairs])
    return np.pad(output, ((0, len(request.x) - len(output)), (0, 0)))


class _Walk:
    """Converts each waiting site when the runs reach it."""

    def __init__(self, waiting: list[Site], survey: _Survey, batches: Sequence[Batch]) -> None:
        self._waiting, self._survey, self._batches = waiting, survey, batches

    def run(self, replay: Replay) -> None:
        has_gptq = any(_is_narrow(site.rule) for site in self._waiting)
        count = len(self._batches)

        def ask(request: Request) -> Array | None:
            return None if request.site.is_conv else lockstep.ask(request)

        # The quantized model's runs come first, and then the float model's.
        bodies = [partial(replay, batch, ask) for batch in self._batches] * (1 + has_gptq)
        with lockstep.side_by_side(bodies) as runs:
            while self._waiting and (asked := {run.request.site for run in runs if run.request}):
                site = min(asked, key=self._place)
                here = {i: x for i, x in enumerate(runs) if x.request and x.request.site is site}
                if site in self._waiting:
                    self._convert(site, {i: run.request for i, run in here.items()})
                if self._waiting:
                    self._answer(site, here, count)

    def _place(self, site: Site) -> tuple[int, str]:
        return self._survey.order.get(site, len(self._survey.order)), site.name

    def _answer(self, site: Site, runs: dict[int, lockstep.Run], count: int) -> None:
        packed = [partial(_linear, _core.PackedLayer.open(layer)) for layer in site.layers]
        has_floats = max(runs) >= count
        floats = (
            [_core.Linear.from_float(x, None, False) for x in site.read()] if has_floats else []
        )
        for index, run in runs.items():
            run.resume(_multiply(packed if index < count else floats, run.request))

    def _convert(self, site: Site, requests: dict[int, Request]) -> None:
        count = len(self._batches)
        own = {index: request for index, request in requests.items() if index < count}
        group = [site]
        if site.count > 1 or not any(len(x.x) for x in own.values()):
            _cure(group, _samples_of(site, list(own.values())))
        else:
            if site in self._survey.order:
                known = [other for other in self._waiting if other in self._survey.order]
                group += [x for x in known if x is not site and self._is_sibling(site, x)]
            twins = {index: requests.get(index + count) for index in own}
            has_twins = all(x and x.x.shape == own[index].x.shape for index, x in twins.items())
            both: list[Any] = [own, twins] if has_twins else [own]
            streams = [self._joined(x, "x") for x in both]
            if (
                has_twins
                and len(group) == 1
                and all(x.residual is not None for x in requests.values())
            ):
                streams += [self._joined(x, "residual") for x in both]
            rows = _finite_rows(site, *streams)
            _cure(group, rows[:1], [b - a for a, b in zip(rows[::2], rows[1::2], strict=False)])
        self._waiting = [other for other in self._waiting if other not in group]

    def _is_sibling(self, site: Site, other: Site) -> bool:
        return self._survey.reads_alike(site, other) and other.count == 1

    def _joined(self, requests: dict[int, Request], part: str) -> Array:
        arrays = (
            (i, getattr(x, part).reshape(len(x.x), -1)) for i, x in requests.items() if len(x.x)
        )
        return np.concatenate([_unpadded(self._batches[i], x) for i, x in arrays])


def _linear(layer: _core.PackedLayer, x: Array) -> Array:
    return layer.linear(x, None)


def _is_narrow(rule: QtRule) -> bool:
    return _core.rule_format(rule.weight_qtype or "int8", "weight_qtype").bits < 8


def _samples_of(site: Site, requests: Sequence[Request]) -> list[Array]:
    each = zip(*(request.parts(site.count) for request in requests), strict=True)
    return [_finite_rows(site, np.concatenate(parts))[0] for parts in each]


def round_anew(sites: Sequence[Site], batches: Sequence[Batch], replay: Replay) -> None:
    """Quantizes float weights as the quantizer does, with its cures if there are `batches`."""
    survey = _Survey(sites, batches, replay) if batches else None
    for site in sites:
        if site.rule.act_static_scale and site.act_range is None and not has_fixed_range(site.rule):
            reason = "no calibration batch reached it" if batches else "the model is not calibrated"
            raise InvalidValueError(
                f"cannot convert the layer {site.name!r}: it has act_static_scale, and {reason}; "
                "call calibrate(model, data) first, or pass state_dict= to load a converted model"
            )
        if not site.rule.weight_qtype:
            freeze(site)
        elif survey is None or site.is_conv:
            _cure([site])
        elif site in survey.repeated:
            _cure([site], _samples_of(site, survey.repeated.pop(site)))
        elif site.is_table and site not in survey.order:
            _cure([site])
    if survey and (waiting := [site for site in sites if not site.layers]):
        _Walk(waiting, survey, batches).run(replay)
    for site in sites:
        if not site.layers:
            _cure([site])
