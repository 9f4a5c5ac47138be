"""From texts, pairs of texts or images to labels with scores."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_list, as_optional_int, as_path, as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError, check_value
from samebits.data.images import ImageEncoder, takes_images
from samebits.data.samples import batched
from samebits.data.tokenizer import TextEncoder
from samebits.models.model import Model, open_model
from samebits.runtime.reloading import Reloading
from samebits.runtime.session import Session
from samebits.tasks.labels import read_activation, read_labels
from samebits.tasks.pooling import check_no_head

# A larger batch of images leaves the cache and gains nothing.
_IMAGES_PER_THREAD = 1
# The positions of a batch's inputs, and what the model takes for them.
_Batch = tuple[Sequence[int], Mapping[str, Array]]


class Prediction(TypedDict):
    label: str
    score: float


def _as_texts(item: Any, name: str) -> list[str]:
    if isinstance(item, str):
        return [as_text(item, name)]
    if (isinstance(item, tuple | list) and len(item) == 2) or getattr(item, "shape", None) == (2,):
        return [as_text(text, f"{name}[{index}]") for index, text in enumerate(item)]
    raise InvalidTypeError(
        f"{name} is {type(item).__name__}; this model takes a text, or a pair of two texts"
    )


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
    ) -> None:
        self._model = model = open_model(model, revision)
        self._remember(
            model, activation=activation, max_length=max_length, threads=threads, backend=backend
        )
        self._activation = read_activation(model, activation)
        self._session = Session(model, threads, backend=backend)
        self._output = _choose_output(self._session, model)
        check_no_head(model)
        self._labels: list[str] = []
        inputs = self._session.get_inputs()
        self._encoder: TextEncoder | ImageEncoder
        if not takes_images(inputs):
            self._encoder = TextEncoder(model, inputs, as_optional_int(max_length, "max_length"))
        elif max_length is None:
            self._encoder = ImageEncoder(model, inputs[0], self._session._core)
        else:
            raise InvalidValueError(f"max_length is {max_length}, but the model takes images")
        #: How many texts of the last call were cut to the model's length.
        self.truncated = 0

    @property
    def takes_images(self) -> bool:
        return isinstance(self._encoder, ImageEncoder)

    def predict(
        self,
        inputs: Iterable[Any],
        *,
        top_k: int | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> list[list[Prediction]]:
        """For each input, its labels with their scores, best first: all, or the best `top_k`.

        An input is a text, a pair of texts, or an image: a path, a Pillow image or an array.
        `progress` is called with the number of inputs in each finished batch.
        """
        kept = as_optional_int(top_k, "top_k")
        check_value("top_k", kept, kept is None or kept >= 1, "at least 1, or None for all")
        encoder = self._encoder
        if isinstance(encoder, ImageEncoder):
            batches = self._image_batches(encoder, inputs)
        else:
            batches = self._text_batches(encoder, inputs)
        found: dict[int, list[Prediction]] = {}
        for rows, feeds in batches:
            # A fixed batch has more rows than inputs.
            for row, scores in zip(rows, self._score(feeds), strict=False):
                if np.isnan(scores).any():
                    raise ModelError(f"the model gives NaN for inputs[{row}]")
                found[row] = [
                    Prediction(label=self._labels[index], score=float(scores[index]))
                    for index in np.argsort(-scores, kind="stable")[:kept]
                ]
            if progress is not None:
                progress(len(rows))
        return [found[row] for row in range(len(found))]

    def _text_batches(self, encoder: TextEncoder, inputs: Iterable[Any]) -> Iterator[_Batch]:
        listed = as_list(inputs, "inputs", "texts or pairs, such as [text]")
        texts = [_as_texts(item, f"inputs[{index}]") for index, item in enumerate(listed)]
        truncated = 0
        tokenized = (encoder.tokenize(*parts) for parts in texts)
        for rows, batch in encoder.batches(tokenized, self._session.threads):
            truncated += sum(tokens.was_truncated for tokens in batch)
            yield rows, encoder.pad(batch)[0]
        self.truncated = truncated
        encoder.note_truncated(truncated, len(texts))

    def _image_batches(self, encoder: ImageEncoder, inputs: Iterable[Any]) -> Iterator[_Batch]:
        def prepare(index: int, image: Any) -> Array:
            if isinstance(image, str | os.PathLike):
                return encoder.prepare(as_path(image, f"inputs[{index}]"), f"'{image}'")
            return encoder.prepare(image, f"inputs[{index}]")

        # The rows of one colour image would pass for grey images.
        shape = getattr(inputs, "shape", None)
        if shape is not None and len(shape) in (2, 3):
            raise InvalidTypeError(
                f"inputs is one array of {list(shape)}; it must be a list, such as [image]"
            )
        # An iterator stays lazy, so that its images are not all held at once.
        is_lazy = isinstance(inputs, Iterator)
        images = inputs if is_lazy else as_list(inputs, "inputs", "images, such as [image]")
        size = encoder.fixed_batch or _IMAGES_PER_THREAD * self._session.threads
        for batch in batched(((i, prepare(i, image)) for i, image in enumerate(images)), size):
            rows, prepared = zip(*batch, strict=True)
            yield rows, encoder.stack(prepared)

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
