"""From texts, pairs of texts or images to labels with scores."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict, overload

import numpy as np
from PIL.Image import Image

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_list, as_optional_int, as_path, as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError, log
from samebits._base.progress import Progress
from samebits.data.images import ImageEncoder, takes_images
from samebits.data.samples import as_texts, batched
from samebits.data.tokenizer import TextEncoder
from samebits.models.model import Model
from samebits.runtime.reloading import Reloading
from samebits.runtime.session import Session
from samebits.tasks import keywords
from samebits.tasks.labels import read_activation, read_labels, scores_pairs
from samebits.tasks.modules import check_scores_come_from_graph, open_published
from samebits.tasks.prompts import Prompts

PUBLISHER = "cross-encoder"
# A larger batch of images leaves the cache and gains nothing.
_IMAGES_PER_THREAD = 1
# The positions of a batch's inputs, and what the model takes for them.
_Batch = tuple[Sequence[int], Mapping[str, Array]]
_Numbered = Iterable[tuple[int, Any]]


class Prediction(TypedDict):
    label: str
    score: float


class Hit(TypedDict):
    corpus_id: int
    score: float
    text: NotRequired[str]


def _choose_output(session: Session, model: Model) -> str:
    names = [port.name for port in session.get_outputs()]
    if "logits" in names:
        return "logits"
    if len(names) > 1 or names[0] in ("last_hidden_state", "sentence_embedding", "features"):
        raise ModelError(
            f"'{model.path}' gives {', '.join(names)}, and a classifier gives logits; "
            "use Embedder for vectors, or Session for any output"
        )
    return names[0]


class Classifier(Reloading):
    """Classifies texts, pairs of texts or images, with the same bytes for an input in any batch.

    `model` is a folder, an ONNX file with its configuration beside it, or a Hugging Face name.
    `activation` (softmax, sigmoid or none) and `max_length` override that configuration.
    """

    def __init__(
        self,
        model: PathArgument | Model,
        *,
        activation: str | None = None,
        max_length: int | None = None,
        threads: int | None = None,
        backend: str | None = None,
        revision: str | None = None,
        **others: Any,
    ) -> None:
        keywords.check_foreign("Classifier", others, keywords.OF_CLASSIFIER)
        self._model = model = open_published(model, revision, PUBLISHER)
        self._remember(
            model, activation=activation, max_length=max_length, threads=threads, backend=backend
        )
        self._activation = read_activation(model, activation)
        self._session = Session(model, threads, backend=backend)
        self._output = _choose_output(self._session, model)
        check_scores_come_from_graph(model)
        self._prompts = Prompts(model)
        self._labels: list[str] = []
        inputs = self._session.get_inputs()
        self._encoder: TextEncoder | ImageEncoder
        if not takes_images(inputs):
            self._encoder = TextEncoder(model, inputs, as_optional_int(max_length, "max_length"))
        elif max_length is None:
            self._encoder = ImageEncoder(model, inputs[0], self._session._core)
        else:
            raise InvalidValueError(f"max_length is {max_length}, but the model takes images")
        self._has_noted_two_texts = False
        #: How many texts of the last call were cut to the model's length.
        self.truncated = 0

    @property
    def takes_images(self) -> bool:
        return isinstance(self._encoder, ImageEncoder)

    @overload
    def predict(self, inputs: PathArgument | Image, **options: Any) -> list[Prediction]: ...
    @overload
    def predict(self, inputs: tuple[str, str], **options: Any) -> list[Any]: ...
    @overload
    def predict(self, inputs: Iterable[Any], **options: Any) -> list[list[Prediction]]: ...
    def predict(
        self,
        inputs: Any,
        *,
        top_k: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        progress: Progress | None = None,
        **others: Any,
    ) -> list[Any]:
        """For each input, its labels with their scores, best first: all, or the best `top_k`.

        An input is a text, a pair of texts, or an image: a path, a Pillow image or an array.
        One string, path or Pillow image gives its labels alone, and so does a tuple of two strings
        if the model is a cross-encoder. A list is always several inputs.
        `prompt` goes before each first text; `prompt_name` takes one from the configuration.
        `batch_size` is the most inputs in a batch, and changes no result.
        `progress` is called with the number of inputs in each finished batch.
        """
        keywords.check_foreign("Classifier.predict", others, keywords.OF_PREDICT)
        kept = keywords.as_limit(top_k, "top_k")
        size = keywords.as_limit(batch_size, "batch_size")
        prefix = self._choose_prompt(prompt, prompt_name)
        is_single = isinstance(inputs, str | os.PathLike | Image) or self._is_one_pair(inputs)
        listed = [inputs] if is_single else self._listed(inputs)
        total = len(listed) if isinstance(listed, list) else None
        with keywords.reporting("classifying", total, show_progress_bar, progress) as reports:
            found = list(self._stream([listed], prefix, kept, size, *reports))
        return found[0] if is_single else found

    def rank(
        self,
        query: str,
        texts: Iterable[str],
        top_k: int | None = None,
        *,
        return_documents: bool = False,
        **options: Any,
    ) -> list[Hit]:
        """Scores each text for the query, and lists them best first: all, or the best `top_k`.

        A hit has the text's position as `corpus_id`, its `score`, and with `return_documents` the
        `text` itself. Equal scores keep their texts' order. Other keywords are those of `predict`.
        """
        kept = keywords.as_limit(top_k, "top_k")
        has_texts = keywords.is_set(return_documents, "return_documents")
        query = as_text(query, "query")
        self._check_ranks(query)
        given = as_list(texts, "texts", "strings")
        listed = [as_text(text, f"texts[{index}]") for index, text in enumerate(given)]
        found = self.predict([(query, text) for text in listed], **options)
        hits = [Hit(corpus_id=at, score=labels[0]["score"]) for at, labels in enumerate(found)]
        best = sorted(hits, key=lambda hit: -hit["score"])[:kept]
        if has_texts:
            for hit in best:
                hit["text"] = listed[hit["corpus_id"]]
        return best

    def _count_labels(self, text: str) -> int:
        """A graph need not declare its output's shape, so a given text is scored to find it."""
        assert isinstance(self._encoder, TextEncoder)
        if not self._labels:
            self._score(self._encoder.pad([self._encoder.tokenize(*self._encoder.trial(text))])[0])
        return len(self._labels)

    def _check_ranks(self, query: str) -> None:
        if self.takes_images:
            raise InvalidValueError("ranking needs a model of texts, and this one takes images")
        if self._count_labels(query) > 1:
            raise InvalidValueError(
                f"ranking needs a model's one score, and this one gives {len(self._labels)}; "
                "classify the pairs instead, with predict or with --column and --pair-column"
            )

    def _choose_prompt(self, prompt: str | None, name: str | None) -> str:
        chosen = self._prompts.choose(prompt, name)
        if chosen and self.takes_images:
            raise InvalidValueError(f"the prompt is {chosen!r}, but the model takes images")
        return chosen

    def _is_one_pair(self, inputs: Any) -> bool:
        """Two strings could be two texts too. They are a pair if both the type and model say so."""
        if self.takes_images or not isinstance(inputs, tuple | list) or len(inputs) != 2:
            return False
        if not all(isinstance(text, str) for text in inputs):
            return False
        is_tuple = isinstance(inputs, tuple)
        label_count = self._count_labels(as_text(inputs[0], "inputs[0]"))
        is_for_pairs = scores_pairs(self._model, label_count == 1)
        if is_tuple != is_for_pairs and not self._has_noted_two_texts:
            self._has_noted_two_texts = True
            log.warning("taking the two strings as two texts; [(first, second)] is one pair")
        return is_tuple and is_for_pairs

    def _listed(self, inputs: Any) -> Iterable[Any]:
        if not self.takes_images:
            return as_list(inputs, "inputs", "texts or pairs, or one text")
        # The rows of one colour image would pass for grey images.
        shape = getattr(inputs, "shape", None)
        if shape is not None and len(shape) in (2, 3):
            raise InvalidTypeError(
                f"inputs is one array of {list(shape)}; it must be a list, such as [image]"
            )
        # An iterator stays lazy, so that its images are not all held at once.
        is_lazy = isinstance(inputs, Iterator)
        return inputs if is_lazy else as_list(inputs, "inputs", "images, such as [image]")

    def _stream(
        self,
        chunks: Iterable[Iterable[Any]],
        prompt: str,
        top_k: int | None,
        batch_size: int | None,
        *reports: Progress,
    ) -> Iterator[list[Prediction]]:
        """Yields each input's labels in order. A chunk is read when the one before is done."""
        encoder, done = self._encoder, 0
        self.truncated = 0
        for chunk in chunks:
            numbered = enumerate(chunk, done)
            if isinstance(encoder, ImageEncoder):
                batches = self._image_batches(encoder, numbered, batch_size)
            else:
                batches = self._text_batches(encoder, numbered, prompt, batch_size)
            found: dict[int, list[Prediction]] = {}
            for rows, feeds in batches:
                # A fixed batch has more rows than inputs.
                for row, scores in zip(rows, self._score(feeds), strict=False):
                    if np.isnan(scores).any():
                        raise ModelError(f"the model gives NaN for inputs[{row}]")
                    found[row] = [
                        Prediction(label=self._labels[index], score=float(scores[index]))
                        for index in np.argsort(-scores, kind="stable")[:top_k]
                    ]
                for report in reports:
                    report(len(rows))
                while done in found:
                    yield found.pop(done)
                    done += 1
        if isinstance(encoder, TextEncoder):
            encoder.note_truncated(self.truncated, done)

    def _text_batches(
        self, encoder: TextEncoder, inputs: _Numbered, prompt: str, batch_size: int | None
    ) -> Iterator[_Batch]:
        texts = [(index, as_texts(item, f"inputs[{index}]")) for index, item in inputs]
        tokenized = (encoder.tokenize(*own, prompt=prompt) for _, own in texts)
        for rows, batch in encoder.batches(tokenized, self._session.threads, batch_size):
            self.truncated += sum(tokens.was_truncated for tokens in batch)
            yield [texts[row][0] for row in rows], encoder.pad(batch)[0]

    def _image_batches(
        self, encoder: ImageEncoder, inputs: _Numbered, batch_size: int | None
    ) -> Iterator[_Batch]:
        def prepare(index: int, image: Any) -> Array:
            if isinstance(image, str | os.PathLike):
                return encoder.prepare(as_path(image, f"inputs[{index}]"), f"'{image}'")
            return encoder.prepare(image, f"inputs[{index}]")

        size = encoder.fixed_batch or _IMAGES_PER_THREAD * self._session.threads
        prepared = ((index, prepare(index, image)) for index, image in inputs)
        for batch in batched(prepared, min(size, batch_size or size)):
            rows, images = zip(*batch, strict=True)
            yield rows, encoder.stack(images)

    def _score(self, feeds: Mapping[str, Array]) -> Array:
        (output,) = self._session.run([self._output], feeds)
        count = len(next(iter(feeds.values())))
        is_flat = self.takes_images and all(size == 1 for size in output.shape[2:])
        if output.shape[:1] != (count,) or (output.ndim > 2 and not is_flat) or not output.size:
            raise ModelError(
                f"the output '{self._output}' has shape {list(output.shape)}, and a classifier "
                "gives [batch, labels]; use Session for a score at each token or pixel"
            )
        logits = output.reshape(count, -1)
        if len(self._labels) != logits.shape[1]:
            self._labels = read_labels(self._model, logits.shape[1])
        usual = "sigmoid" if logits.shape[1] == 1 else "softmax"
        return _core.class_scores(logits, self._activation or usual, self._session._core)
