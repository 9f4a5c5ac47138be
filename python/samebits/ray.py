"""Embeds, classifies or generates over a Ray dataset, and serves on Ray. Needs `samebits[ray]`.

A row's bytes do not depend on its worker or its batch, so Ray may retry and spread work freely.
"""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

from samebits._base.arrays import PathArgument, as_int, as_path, as_text
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.data.texts.columns import choose_column
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.tasks import classifier, embedder
from samebits.tasks.generator import Generator
from samebits.tasks.keywords import as_limit
from samebits.tasks.modules import open_published
from samebits.tasks.reply_options import KEYWORDS

try:
    import pyarrow as pa
    from ray.data import ActorPoolStrategy, Dataset
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "samebits.ray needs Ray Data: run pip install 'samebits[ray]'", name=error.name
    ) from None

__all__ = ["classify", "deployment", "embed", "generate"]

_Load = Callable[[Model], Any]
_Apply = Callable[[Any, list[Any]], pa.Array]

_BATCH_ROWS = 256
_PREDICTIONS = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float32())]))
_COMPLETION = pa.struct(
    [
        ("text", pa.string()),
        ("tokens", pa.list_(pa.int64())),
        ("logprobs", pa.list_(pa.float64())),
        ("finish_reason", pa.string()),
        ("tool_calls", pa.list_(pa.struct([("name", pa.string()), ("arguments", pa.string())]))),
        ("seed", pa.int64()),
        ("prompt_tokens", pa.int64()),
    ]
)


def _vectors(model: embedder.Embedder, texts: list[str], **options: Any) -> pa.Array:
    vectors = model.encode(texts, **options)
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _predictions(model: classifier.Classifier, inputs: list[Any], **options: Any) -> pa.Array:
    return pa.array(model.predict(inputs, **options), _PREDICTIONS)


def _without_nulls(value: Any) -> Any:
    """Arrow gives a row's messages every key that its neighbours' have, as a null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _completions(model: Generator, prompts: list[Any], chat: bool, **options: Any) -> pa.Array:
    if chat:
        prompts = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]
    rows = [asdict(result) for result in model.complete(_without_nulls(prompts), **options)]
    for call in (call for row in rows for call in row["tool_calls"]):
        call["arguments"] = json.dumps(call["arguments"])
    return pa.array(rows, _COMPLETION)


def _values(batch: pa.Table, column: str) -> list[Any]:
    values = batch.column(choose_column(batch.column_names, column, "the dataset"))
    if values.null_count:
        raise InvalidValueError(f"the column '{column}' holds null; filter or fill those rows")
    return list(values.to_pylist())


class _Source:
    """A model of the driver's, which a worker finds by itself."""

    def __init__(self, model: PathArgument, revision: str | None, opened: Model) -> None:
        self.name = opened.hub_name or str(as_path(model, "the model").absolute())
        self._revision, self._digest = revision, opened.digest()

    def open(self) -> Model:
        model = open_model(self.name, self._revision)
        if model.digest() != self._digest:
            raise ModelError(f"'{self.name}' on this worker differs from the driver's")
        return model


class _Task:
    """Is made and checked on the driver. Each worker gets a copy, and calls it for each batch."""

    def __init__(
        self, model: PathArgument, revision: str | None, opened: Model, load: _Load, apply: _Apply
    ) -> None:
        apply(load(opened), [])  # a bad model or option fails here, before any worker starts
        self._source = _Source(model, revision, opened)
        self._load, self._apply = load, apply

    @cached_property
    def _model(self) -> Any:
        """Loaded at the first batch, so that a failure is reported as that batch's error."""
        return self._load(self._source.open())

    def __call__(self, inputs: list[Any]) -> pa.Array:
        return self._apply(self._model, inputs)


class _Worker:
    def __init__(self, task: _Task, columns: list[str], output_column: str) -> None:
        self._task, self._columns, self._output = task, columns, output_column

    def __call__(self, batch: pa.Table) -> pa.Table:
        if self._output in batch.column_names:
            raise InvalidValueError(
                f"the dataset has a column '{self._output}'; choose another output_column"
            )
        columns = [_values(batch, column) for column in self._columns]
        inputs = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        return batch.append_column(self._output, self._task(inputs))


def _map(dataset: Dataset, task: _Task, columns: list[str], output: str, **options: Any) -> Dataset:
    given = task, [as_text(name, "column") for name in columns], as_text(output, "output_column")
    return dataset.map_batches(_Worker, fn_constructor_args=given, **options)


def _options(workers: int | None, threads: int, given: dict[str, Any]) -> dict[str, Any]:
    size = as_limit(workers, "workers")
    options = {"batch_size": _BATCH_ROWS, "num_cpus": as_int(threads, "threads")} | given
    # Ray silently ignores `concurrency` if it is given `compute`, and Ray 2.50 needs one of them.
    sizes = {
        "compute": given.get("compute"),
        "workers": size,
        "concurrency": given.get("concurrency"),
    }
    chosen, *ignored = [name for name, value in sizes.items() if value is not None] or ["workers"]
    if ignored:
        log.warning("%s sets the number of workers, so %s is ignored", chosen, " or ".join(ignored))
    if chosen == "workers":
        options["compute"] = ActorPoolStrategy(size=size)
    return dict(batch_format="pyarrow", **options)


def embed(
    dataset: Dataset,
    model: PathArgument,
    column: str = "text",
    *,
    output_column: str = "embedding",
    pooling: str | None = None,
    max_length: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    truncate_dim: int | None = None,
    normalize_embeddings: bool = False,
    precision: str = "float32",
    ranges: Any = None,
    revision: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    **ray_options: Any,
) -> Dataset:
    """Adds a column of fixed-size lists: what `Embedder.encode` gives for each row's text.

    `model` is a Hugging Face name, or a path that every machine has. Each of `workers`, by default
    as many as Ray sees fit, reserves `threads` CPUs. Other keywords go to `Dataset.map_batches`.
    """
    load = partial(embedder.Embedder, pooling=pooling, max_length=max_length, threads=threads)
    apply = partial(
        _vectors,
        prompt=prompt,
        prompt_name=prompt_name,
        truncate_dim=truncate_dim,
        normalize_embeddings=normalize_embeddings,
        precision=precision,
        ranges=ranges,
    )
    task = _Task(model, revision, open_published(model, revision, embedder.PUBLISHER), load, apply)
    return _map(dataset, task, [column], output_column, **_options(workers, threads, ray_options))


def classify(
    dataset: Dataset,
    model: PathArgument,
    column: str = "text",
    *,
    pair_column: str | None = None,
    output_column: str = "predictions",
    activation: str | None = None,
    max_length: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    revision: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    **ray_options: Any,
) -> Dataset:
    """Adds a column of lists of {label, score}: what `Classifier.predict` gives for each row.

    `column` holds texts, or images' paths; `pair_column` holds each pair's second text. The rest is
    as for `embed`.
    """
    columns = [column] if pair_column is None else [column, pair_column]
    load = partial(
        classifier.Classifier, activation=activation, max_length=max_length, threads=threads
    )
    apply = partial(_predictions, top_k=top_k, prompt=prompt, prompt_name=prompt_name)
    task = _Task(
        model, revision, open_published(model, revision, classifier.PUBLISHER), load, apply
    )
    return _map(dataset, task, columns, output_column, **_options(workers, threads, ray_options))


def _for_workers(draft: PathArgument | None) -> PathArgument | None:
    is_local = draft is not None and draft != "lookup" and as_path(draft, "draft").exists()
    return as_path(draft, "draft").absolute() if is_local else draft


def generate(
    dataset: Dataset,
    model: PathArgument,
    column: str = "prompt",
    *,
    output_column: str = "completion",
    chat: bool = False,
    cache_memory: int | str | None = None,
    draft: PathArgument | None = None,
    revision: str | None = None,
    workers: int | None = None,
    threads: int = 1,
    **options: Any,
) -> Dataset:
    """Adds a column of structs: what `Generator.complete` gives for each row's prompt.

    `column` holds texts, lists of messages or token ids. With `chat`, a text is a user's message.
    It takes `complete`'s keywords, and others go to `Dataset.map_batches`. The rest is as for
    `embed`.
    """
    own = {name: options.pop(name) for name in KEYWORDS if name in options}
    if own.get("logprobs") and own["logprobs"] is not True:
        raise InvalidValueError(
            f"logprobs is {own['logprobs']}; a dataset keeps only each token's own, so give 0"
        )
    load = partial(Generator, cache_memory=cache_memory, draft=_for_workers(draft), threads=threads)
    apply = partial(_completions, chat=chat, **own)
    task = _Task(model, revision, open_model(model, revision), load, apply)
    return _map(dataset, task, [column], output_column, **_options(workers, threads, options))


def deployment(
    models: PathArgument | Iterable[PathArgument],
    *,
    replicas: int = 1,
    threads: int = 1,
    api_key: str | None = None,
    model_sampling: bool = False,
    draft: PathArgument | None = None,
    cache_memory: int | str | None = None,
    **ray_options: Any,
) -> Any:
    """The routes of `samebits serve`, as an application for `ray.serve.run`.

    Each of `replicas` loads every model and reserves `threads` CPUs. All give the same answers.
    Other keywords go to `ray.serve.deployment`. Needs `ray[serve]` and `samebits[serve]`.
    """
    from ray import serve

    from samebits.serve import create_app
    from samebits.serve.gate import MOST_REQUESTS

    listed = [models] if isinstance(models, str | os.PathLike) else list(models)
    sources = [_Source(model, None, open_model(model)) for model in listed]
    smaller = _for_workers(draft)

    def build() -> Any:
        for source in sources:
            source.open()
        return create_app(
            [source.name for source in sources],
            api_key=api_key,
            model_sampling=model_sampling,
            draft=smaller,
            cache_memory=cache_memory,
            threads=threads,
        )

    usual = {
        "name": "samebits",
        "num_replicas": replicas,
        "max_ongoing_requests": MOST_REQUESTS,
        "max_queued_requests": MOST_REQUESTS,
    }
    actor = {"num_cpus": as_int(threads, "threads")} | ray_options.pop("ray_actor_options", {})
    ingress = serve.ingress(build)()
    return serve.deployment(ingress, ray_actor_options=actor, **usual | ray_options).bind()
