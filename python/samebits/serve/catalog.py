"""The models that a server has. All are loaded at its start, and a request can only choose one."""

from collections.abc import Iterable
from os.path import abspath
from pathlib import Path
from typing import Any, TypeVar

from samebits._base.arrays import PathArgument, as_path
from samebits._base.errors import InvalidValueError
from samebits.models.architectures import DECODERS
from samebits.models.model import Model
from samebits.models.modules import list_modules
from samebits.models.resolve import open_model
from samebits.models.task import is_language_model
from samebits.serve.encoders import RankingModel, VectorModel
from samebits.serve.errors import ApiError
from samebits.serve.metrics import Metrics
from samebits.serve.writer import Writer
from samebits.tasks.classifier import Classifier
from samebits.tasks.embedder import Embedder
from samebits.tasks.generator import Generator

Served = Writer | VectorModel | RankingModel
Kind = TypeVar("Kind", Writer, VectorModel, RankingModel)

_TASKS = {Writer: "generate", VectorModel: "embed", RankingModel: "rerank"}


def _name_of(given: PathArgument, model: Model) -> str:
    if model.hub_name:
        return "/".join(model.hub_name.split("/")[:2])
    path = Path(abspath(as_path(given, "the model")))  # noqa: PTH100 (a link keeps its own name)
    return path.name if path.is_dir() else Path(abspath(model.root)).name  # noqa: PTH100


def _kind_of(model: Model) -> type[Served]:
    config = model.config()
    modules = [module.kind for module in list_modules(model.root)]
    if "Pooling" in modules:
        return VectorModel
    classes = config.texts("architectures")
    if "LogitScore" in modules or any(
        name.endswith("ForSequenceClassification") for name in classes
    ):
        return RankingModel
    is_known = bool(classes) or config.text("model_type") in DECODERS
    return Writer if is_known and is_language_model(config) else VectorModel


class Catalog:
    def __init__(
        self,
        models: Iterable[PathArgument],
        metrics: Metrics,
        threads: int | None,
        model_sampling: bool,
        **speed: Any,
    ) -> None:
        self.models: dict[str, Served] = {}
        generators = {}
        for given in models:
            model = open_model(given)
            name, kind = _name_of(given, model), _kind_of(model)
            if name in self.models:
                raise InvalidValueError(f"two models are named '{name}'; rename or link a folder")
            if kind is Writer:
                generators[name] = own = Generator(model, threads=threads, **speed)
                defaults = own.model_sampling if model_sampling else {}
                self.models[name] = Writer(name, own, defaults, metrics)
            elif kind is VectorModel:
                self.models[name] = VectorModel(name, Embedder(model, threads=threads))
            else:
                self.models[name] = RankingModel(name, Classifier(model, threads=threads))
        if not self.models:
            raise InvalidValueError("models is empty; a server needs at least one")
        metrics.watch(generators)

    def named(self, name: str) -> Served:
        """A repository's model also answers to its name without the owner, if no other does."""
        short = [each for each in self.models if each.rpartition("/")[2] == name]
        if name not in self.models and len(short) != 1:
            message = f"there is no model '{name[:200]}'; this server has {', '.join(self.models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return self.models.get(name) or self.models[short[0]]

    def choose(self, name: str | None, kind: type[Kind]) -> Kind:
        able = [each for each in self.models.values() if isinstance(each, kind)]
        chosen = self.named(name) if name else able[0] if len(able) == 1 else None
        if isinstance(chosen, kind):
            return chosen
        names = ", ".join(each.name for each in able) or "none"
        problem = f"the model '{name}' cannot {_TASKS[kind]}" if name else "name a model"
        raise ApiError(400, f"{problem}; those here that can {_TASKS[kind]}: {names}", "model")

    def describe(self, model: Served, created: int) -> dict[str, Any]:
        usual = {"id": model.name, "object": "model", "created": created, "owned_by": "samebits"}
        own = {}
        if isinstance(model, Writer):
            own = {
                "system_fingerprint": model.fingerprint,
                "context_length": model.generator.context_length,
                "has_chat_template": model.generator.has_chat_template,
            }
        return usual | {"task": _TASKS[type(model)]} | own
