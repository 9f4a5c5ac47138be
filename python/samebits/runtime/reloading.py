"""Pickling for the classes that hold a loaded model."""

from typing import Any

from samebits.models.model import Model


class Reloading:
    """A pickle holds the model's path and the options, so unpickling loads the files again."""

    _arguments: dict[str, Any]

    def _remember(self, model: Model, **options: Any) -> None:
        self._arguments = {"model": model.absolute(), **options}

    def __getstate__(self) -> dict[str, Any]:
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        options = dict(arguments)
        self.__init__(options.pop("model"), **options)  # type: ignore[misc]
