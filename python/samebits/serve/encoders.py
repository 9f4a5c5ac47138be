"""/v1/embeddings and /v1/rerank."""

import asyncio
import base64
from collections.abc import Iterable
from typing import Any

import numpy as np
from starlette.responses import Response

from samebits import _core
from samebits._base.arrays import as_text
from samebits.data.tokenizer import TextEncoder
from samebits.serve.batcher import Batcher
from samebits.serve.bodies import EmbeddingBody, RerankBody
from samebits.serve.errors import ApiError, json_response
from samebits.tasks.classifier import Classifier
from samebits.tasks.embedder import Embedder


def _usage(
    encoder: TextEncoder, inputs: Iterable[tuple[str, ...]], name: str, may_cut: bool
) -> dict[str, int]:
    count = 0
    for index, texts in enumerate(inputs):
        tokens = encoder.tokenize(*(as_text(text, f"{name}[{index}]") for text in texts))
        if tokens.was_truncated and not may_cut:
            message = (
                f"{name}[{index}] makes more than the {encoder.max_length} tokens that the model "
                "takes; split it, or set truncate to true"
            )
            raise ApiError(400, message, name, "context_length_exceeded")
        count += len(tokens.ids)
    return {"prompt_tokens": count, "total_tokens": count}


class VectorModel:
    def __init__(self, name: str, embedder: Embedder) -> None:
        self.name, self._embedder = name, embedder
        self._size = embedder.encode([]).shape[1]
        # A batch has one prompt.
        self._batchers: dict[str, Batcher] = {}

    def _batcher(self, prompt: str) -> Batcher:
        if prompt not in self._batchers:
            request = self._embedder._request(prompt, None, None, False, "float32", None, None)
            self._batchers[prompt] = Batcher(lambda x: list(self._embedder._encode(x, request)))
        return self._batchers[prompt]

    async def embed(self, body: EmbeddingBody) -> Response:
        if (body.dimensions or 0) > self._size:
            message = f"dimensions is {body.dimensions}, and the model's vectors have {self._size}"
            raise ApiError(400, message, "dimensions")
        texts = [body.input] if isinstance(body.input, str) else body.input
        prompt = self._embedder._prompts.choose(None, body.prompt_name)
        inputs = ((prompt + text,) for text in texts)
        encoder = self._embedder._encoder
        usage = await asyncio.to_thread(_usage, encoder, inputs, "input", body.truncate)
        rows = await self._batcher(prompt).results(texts)
        return await asyncio.to_thread(self._response, body, rows, usage)

    def _response(self, body: EmbeddingBody, rows: list[Any], usage: dict[str, int]) -> Response:
        vectors = np.stack(rows)
        if not np.isfinite(vectors).all():
            raise ApiError(500, "the model gives values that are not finite")
        if body.dimensions:
            vectors = _core.normalize_rows(vectors[:, : body.dimensions])
        is_plain = body.encoding_format == "float"
        each = (v.tolist() if is_plain else base64.b64encode(v.tobytes()).decode() for v in vectors)
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(each)]
        return json_response({"object": "list", "model": self.name, "data": data, "usage": usage})


class RankingModel:
    def __init__(self, name: str, classifier: Classifier) -> None:
        classifier._check_ranks("a")
        assert isinstance(classifier._encoder, TextEncoder)
        self.name, self._encoder = name, classifier._encoder
        self._prompt = classifier._choose_prompt(None, None)
        self._batcher = Batcher(classifier.predict)

    async def rerank(self, body: RerankBody) -> Response:
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        inputs = ((self._prompt + body.query, text) for text in texts)
        usage = await asyncio.to_thread(_usage, self._encoder, inputs, "documents", body.truncate)
        found = await self._batcher.results([(body.query, text) for text in texts])
        results: list[dict[str, Any]] = [
            {"index": index, "relevance_score": labels[0]["score"]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index, labels in enumerate(found)
        ]
        best = sorted(results, key=lambda result: -result["relevance_score"])[: body.top_n]
        return json_response({"model": self.name, "results": best, "usage": usage})
