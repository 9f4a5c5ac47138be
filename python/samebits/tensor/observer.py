"""Calibration on a stream of batches."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from samebits import _core
from samebits._base.arrays import Array, as_float, as_floats, as_text
from samebits._base.errors import InvalidValueError, check_type
from samebits.tensor.parameters import as_layout
from samebits.tensor.qtensor import QTensor

Result = TypeVar("Result")


class Observer:
    """Gives the parameters that `quantize` would give for all its batches at once.

    The batches' order and sizes, and how observers were merged, do not matter. The exception is a
    moving average: with `averaging_constant`, each batch moves the range that fraction of the way
    to the batch's own range. `min_scale` is the smallest scale to give; PyTorch's observers use
    2**-23. Threads may share an observer, and `samebits.save` and pickle can store one.
    """

    def __init__(
        self,
        dtype: str = "int8",
        axis: int | None = None,
        tile_size: int | None = None,
        calibration: str = "absmax",
        *,
        averaging_constant: float | None = None,
        min_scale: float = 0.0,
    ) -> None:
        settings = *as_layout(dtype, axis, tile_size), as_text(calibration, "calibration")
        if averaging_constant is not None:
            averaging_constant = as_float(averaging_constant, "averaging_constant")
        self._adopt(_core.Observer(*settings, averaging_constant, as_float(min_scale, "min_scale")))

    def _adopt(self, core: _core.Observer) -> "Observer":
        self._core = core
        self._lock, self._is_in_use = threading.RLock(), False
        return self

    def _use(self, method: Callable[..., Result], *arguments: Any, changes: bool = False) -> Result:
        """Calls the core. Only a signal handler can enter during another call, and it may read."""
        with self._lock:
            was_in_use = self._is_in_use
            if changes and was_in_use:
                raise InvalidValueError(
                    "a signal handler cannot change an observer whose call it has interrupted; it "
                    "can read or save that observer"
                )
            try:
                self._is_in_use = True
                return method(*arguments)
            finally:
                self._is_in_use = was_in_use

    def _snapshot(self) -> _core.Observer:
        return self._use(self._core.copy)

    def update(self, x: Any) -> "Observer":
        """Adds a batch. One that is empty is ignored; one that is refused changes nothing."""
        self._use(self._core.update, as_floats(x, "x"), changes=True)
        return self

    def merge(self, other: "Observer") -> "Observer":
        """Adds what another observer with the same settings has seen."""
        check_type("other", other, Observer, "an Observer")
        self._use(self._core.merge, other._snapshot(), changes=True)
        return self

    def range(self) -> tuple[Array, Array]:
        """(min, max): the values that the codes will cover, which include 0."""
        return self._use(self._core.calibrate)[:2]

    def qparams(self) -> tuple[Array, Array]:
        """(scale, zero_point), as float32 and int32."""
        return self._use(self._core.calibrate)[2:]

    def quantize(self, x: Any) -> QTensor:
        """Quantizes x with the parameters that qparams() gives. x is not added as a batch."""
        return QTensor(self._use(self._core.quantize, as_floats(x, "x")))

    def __getstate__(self) -> bytes:
        return _core.item_to_bytes(self._snapshot())

    def __setstate__(self, state: bytes) -> None:
        self._adopt(_core.item_from_bytes(state))

    def __repr__(self) -> str:
        shown = [
            f"{name}={value:g}" if name == "averaging_constant" else f"{name}={value!r}"
            for name, value in self._core.describe().items()
            if value is not None
        ]
        return f"Observer({', '.join(shown)})"
