"""A model's inputs and outputs, and what its users take each output for."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.data.decoder_inputs import is_cache, takes_cache
from samebits.data.tokenizer import load_tokenizer
from samebits.models.model import Model
from samebits.quantizer.reports.report import Kind
from samebits.runtime.session import Port
from samebits.tasks.labels import scores_pairs
from samebits.tasks.pooling import POOLED_OUTPUT, TOKEN_OUTPUTS, Head, read_head, read_truncate_dim

# The sizes of a sample's output that is taken for a vector to search with.
_VECTOR_SIZES = range(16, 16385)


class Ports:
    """A model with its inputs, and the outputs that are judged. No weight is loaded.

    The files beside the model only help to judge it, so one that is refused is done without.
    """

    def __init__(self, model: Model) -> None:
        self.model, graph = model, model.graph()
        self.stored_bytes = graph.stored_bytes
        self.inputs = [Port(*port) for port in graph.inputs()]
        self.is_decoder = takes_cache(self.inputs)
        self.takes_texts = any(port.name == "input_ids" for port in self.inputs)
        self._shapes = {name: shape or () for name, _, shape in graph.outputs()}
        self.outputs = [name for name in self._shapes if not (self.is_decoder and is_cache(name))]

    @cached_property
    def _label_count(self) -> int | None:
        with suppress(ModelError):
            if isinstance(labels := self.model.config().get("id2label"), dict | list):
                return len(labels)
        return None

    @cached_property
    def tokenizer(self) -> Any:
        with suppress(ModelError):
            return load_tokenizer(self.model) if self.takes_texts else None
        return None

    @cached_property
    def is_language_model(self) -> bool:
        """Whether it gives logits over a vocabulary for each token, as a tagger does not."""
        shape = self._shapes.get("logits", ())
        has_vocabulary = len(shape) == 3 and shape[2] not in (1, self._label_count)
        return self.is_decoder or (self.takes_texts and has_vocabulary)

    @property
    def is_text_embedder(self) -> bool:
        return self.takes_texts and not {*TOKEN_OUTPUTS, POOLED_OUTPUT}.isdisjoint(self.outputs)

    @property
    def takes_pairs(self) -> bool:
        """Whether it is made to score pairs of texts, as far as that shows before it is run."""
        has_logits = "logits" in self.outputs
        shape = self._shapes["logits" if has_logits else self.outputs[0]]
        # An embedder's configuration may name one label too, as BGE's does.
        has_one_label = has_logits and self._label_count == 1
        has_one_score = len(shape) == 1 or shape[1:] == (1,) or has_one_label
        with suppress(ModelError):
            return scores_pairs(self.model, has_one_score)
        return has_one_score

    def free_axes(self, name: str) -> set[int]:
        return {axis for axis, size in enumerate(self._shapes[name]) if not isinstance(size, int)}

    def kind_of(self, name: str, sample: Array) -> Kind:
        """`sample` is one sample's part of the output, with a first axis of 1."""
        is_float, has_logits = sample.dtype.kind == "f", "logit" in name.lower()
        if sample.size == 1:
            return "score" if is_float else "label"
        if not is_float or sample.shape[-1] == 1:
            return "values"
        if has_logits and self.is_language_model:
            return "language"
        if has_logits or sample.shape[1:] == (self._label_count,):
            return "classes"
        is_pooled = self.takes_texts and (name in TOKEN_OUTPUTS or name == self.outputs[0])
        has_vectors = sample.ndim == 2 or (sample.ndim == 3 and is_pooled)
        return "embedding" if has_vectors and sample.shape[-1] in _VECTOR_SIZES else "values"

    @cached_property
    def _head(self) -> Head:
        with suppress(ModelError):
            return read_head(self.model, None) or Head(["mean"])
        return Head(["mean"])

    @cached_property
    def _truncate_dim(self) -> int | None:
        with suppress(ModelError):
            return read_truncate_dim(self.model)
        return None

    def vector_of(self, name: str, sample: Array) -> Array:
        """The vector that users get from one sample's embedding output, without its padding."""
        if sample.ndim == 3:
            head = self._head if name in TOKEN_OUTPUTS else Head(["mean"])
            sample = head.pool(sample, np.ones(sample.shape[:2], np.int64), None)
        size = self._truncate_dim if name in (*TOKEN_OUTPUTS, POOLED_OUTPUT) else None
        vector: Array = sample[0, :size].copy()
        return vector
