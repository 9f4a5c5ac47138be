"""Flax NNX's layers: where each keeps its product, and the classes that some of them get."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax

from samebits._base.errors import InvalidValueError
from samebits.jax._handlers import layer_handler, own_code_handler
from samebits.jax._interception import intercepting
from samebits.jax._modules import QtConv, QtDot, QtEinsum, QtProduct
from samebits.jax._packed import float_weight
from samebits.jax._weights import Probe

# The attribute that holds the product of a module that has no hook for it.
UNHOOKED = "qt_product"


@dataclass(frozen=True)
class Kind:
    op: str
    attribute: str = UNHOOKED
    product: type[QtProduct] = QtProduct
    # What the hook is in a float layer.
    default: Any = None
    kernel: str = "kernel"


_KINDS = {
    nnx.Linear: Kind("linear", "dot_general", QtDot, lax.dot_general),
    nnx.LinearGeneral: Kind("linear", "dot_general", QtDot, lax.dot_general),
    nnx.Conv: Kind("conv", "conv_general_dilated", QtConv, lax.conv_general_dilated),
    nnx.Einsum: Kind("einsum", "einsum_op", QtEinsum, jnp.einsum),
    nnx.ConvTranspose: Kind("conv"),
    nnx.Embed: Kind("embedding", kernel="embedding"),
}


def kind_of(module: Any) -> Kind | None:
    if getattr(module, "dot_general_cls", None):
        return None
    return next((kind for standard, kind in _KINDS.items() if isinstance(module, standard)), None)


def _einsum_probe(layer: Any) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    equation = layer.einsum_str.replace("...", "")
    left, right = equation.partition("->")[0].split(",")
    sizes = dict(zip(right, layer.kernel_shape, strict=False))
    return tuple(sizes.get(letter, 1) for letter in left), (equation,)


def probe_of(layer: Any, dtype: Any) -> Probe:
    """`dtype` is the kernel's."""
    dtype = layer.dtype or dtype
    if isinstance(layer, nnx.Embed):
        return Probe("take", (), (layer.num_embeddings, layer.features), dtype)
    if isinstance(layer, nnx.Einsum):
        lhs, arguments = _einsum_probe(layer)
        return Probe("einsum", lhs, tuple(layer.kernel_shape), dtype, arguments)
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        shape = tuple(layer.kernel_shape)
        rank, lhs, steps = len(shape), (1, *shape[:-2], layer.in_features), (1,) * (len(shape) - 2)
        if isinstance(layer, nnx.ConvTranspose):
            turns = {"transpose_kernel": layer.transpose_kernel}
            return Probe("conv_transpose", lhs, shape, dtype, (steps, "VALID"), turns)
        images = (0, rank - 1, *range(1, rank - 1))
        numbers = images, (rank - 1, rank - 2, *range(rank - 2)), images
        arguments = steps, "VALID", None, None, numbers, layer.feature_group_count
        return Probe("conv_general_dilated", lhs, shape, dtype, arguments)
    is_general = isinstance(layer, nnx.LinearGeneral)
    batch = tuple(layer.batch_axis.values()) if is_general else ()
    inputs, outputs = (x if is_general else (x,) for x in (layer.in_features, layer.out_features))
    depth, shared = range(len(batch), len(batch) + len(inputs)), range(len(batch))
    axes = (depth, depth), (shared, shared)
    return Probe("dot_general", (*batch, *inputs), (*batch, *inputs, *outputs), dtype, (axes,))


class Changed(nnx.Module):
    """Comes before a module's own class, and catches the products of its calls."""

    float_class: type

    def _handler(self: Any) -> Any:
        product, kind = getattr(self, UNHOOKED, None), kind_of(self)
        if product is None:
            return None
        if kind is not None:
            return layer_handler(kind.op, lambda _: product.layer())
        rules = dict(product.rule)
        return own_code_handler(
            lambda op, count: rules[op] and product.layer(rules[op], f"{op}{count}_"),
            lambda: [x.get_value() for x in vars(self).values() if isinstance(x, nnx.Param)],
        )

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with intercepting(self._handler()):
            return super().__call__(*arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_module, (type(self).__bases__[0], self.float_class), vars(self)


class ChangedTable(Changed):
    def attend(self, *arguments: Any, **options: Any) -> Any:
        with intercepting(self._handler()):
            return super().attend(*arguments, **options)


class _Unread:
    """Stands for a kernel that is gone, while the layer hands it on to its product."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, _: Any) -> Any:
        return jnp.zeros(self.shape, self.dtype)


class Converted(Changed):
    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        twin = object.__new__(changed_class(Changed, self.float_class))
        kernel = _Unread(probe_of(self, None).kernel_shape, self.param_dtype)
        vars(twin).update(vars(self), kernel=kernel)
        return twin(*arguments, **options)

    @property
    def kernel(self) -> Any:
        raise InvalidValueError(
            f"the kernel of this {self.float_class.__name__} is converted to codes, which have no "
            "gradient; train adapters with add_lora, or train the model before convert"
        )


class ConvertedTable(Changed):
    @property
    def embedding(self: Any) -> Any:
        """The values of the codes, for a model that multiplies by its table itself."""
        layer = self.qt_product.layer()
        table = float_weight(layer.stored((self.num_embeddings, self.features)), layer.packed[0])
        return table.astype(self.param_dtype)

    def _like_table(self: Any) -> Any:
        return _Unread((self.num_embeddings, self.features), self.dtype or self.param_dtype)

    def __call__(self: Any, inputs: Any, out_sharding: Any = None) -> Any:
        return self.qt_product.layer().take(self._like_table(), jnp.asarray(inputs))

    def attend(self: Any, query: Any, out_sharding: Any = None) -> Any:
        return self.qt_product.layer().dot(
            query.astype(self.dtype or query.dtype), self._like_table()[...].T
        )


@functools.cache
def changed_class(mode: type, kind: type) -> Any:
    return type(kind.__name__, (mode, kind), {"float_class": kind, "__module__": kind.__module__})


def _blank_module(mode: type, kind: type) -> Any:
    return object.__new__(changed_class(mode, kind))


def set_mode(module: Any, mode: type | None) -> None:
    """None gives the module its own class back."""
    kind: Any = getattr(module, "float_class", type(module))
    object.__setattr__(module, "__class__", kind if mode is None else changed_class(mode, kind))


def set_product(module: Any, kind: Kind | None, product: QtProduct | None) -> None:
    """`kind` is None for a module whose own code multiplies."""
    attribute = kind.attribute if kind else UNHOOKED
    if product is not None:
        setattr(module, attribute, nnx.data(product))
    elif kind and kind.default and isinstance(getattr(module, attribute), QtProduct):
        setattr(module, attribute, nnx.static(kind.default))
    elif attribute == UNHOOKED and hasattr(module, attribute):
        delattr(module, attribute)
    is_table = kind is not None and kind.op == "embedding"
    if hasattr(product, "packed"):
        set_mode(module, ConvertedTable if is_table else Converted)
    elif product is not None and attribute == UNHOOKED:
        set_mode(module, ChangedTable if is_table else Changed)
    elif isinstance(module, Changed):
        set_mode(module, None)
