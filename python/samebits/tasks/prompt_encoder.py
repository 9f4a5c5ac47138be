"""From a prompt, in any of its forms, to a language model's tokens."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from samebits._base.arrays import Array, as_int, as_list, as_text
from samebits._base.errors import InvalidValueError, check_type, check_value
from samebits.data.chat import ChatTemplate
from samebits.data.tokenizer import PiecewiseTokenizer

# A text, a list of messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array


def is_tokens(prompt: Any) -> bool:
    is_listed = isinstance(prompt, list | tuple) or (
        isinstance(prompt, np.ndarray) and prompt.ndim == 1
    )
    return is_listed and len(prompt) > 0 and isinstance(prompt[0], Integral)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def as_tokens(tokens: Any, name: str) -> list[int]:
    ids = [as_int(token, f"a token of {name}") for token in as_list(tokens, name, "token ids")]
    for token in ids:
        check_value(f"a token of {name}", token, 0 <= token < 2**32, "an id in the vocabulary")
    return ids


class PromptEncoder:
    def __init__(
        self, tokenizer: PiecewiseTokenizer, template: ChatTemplate, context: int, start: list[int]
    ) -> None:
        self.tokenizer, self.template = tokenizer, template
        self._context, self._start = context, start

    def _text_of(self, prompt: Any, variables: Mapping[str, Any]) -> str | None:
        is_plain = isinstance(prompt, str) or is_tokens(prompt)
        if is_plain and variables:
            raise InvalidValueError(
                "tools and template_variables are for the chat template, and a string does not go "
                "through it; give the prompt as a list of messages"
            )
        if is_plain:
            return as_text(prompt, "prompt") if isinstance(prompt, str) else None
        check_type("prompt", prompt, list | tuple, "a string, a list of messages, or token ids")
        return as_text(self.template.render(prompt, variables=variables), "prompt")

    def _ids_of(self, text: str, adds_special: bool) -> list[int]:
        """Reads only enough to tell how much to cut from a near miss."""
        own = self.tokenizer.first(text, 2 * self._context + 1)
        return self.tokenizer.with_special(own)[0] if adds_special else own

    def _check_length(self, ids: list[int], what: str, most: int) -> None:
        if len(ids) > most:
            size = f"over {2 * self._context}" if len(ids) > 2 * self._context else len(ids)
            raise InvalidValueError(
                f"{what} {size} tokens, and the model's context holds {self._context}"
            )

    def encode(self, prompt: Prompt, variables: Mapping[str, Any]) -> list[int]:
        text = self._text_of(prompt, variables)
        is_plain = isinstance(prompt, str)
        ids = as_tokens(prompt, "prompt") if text is None else self._ids_of(text, is_plain)
        self._check_length(ids, "the prompt has", self._context)
        if not ids and not self._start:
            raise InvalidValueError("the prompt is empty, and the model has no token to start with")
        return list(ids or self._start)

    def following(
        self, prompt: Prompt, variables: Mapping[str, Any], continuation: str | Sequence[int]
    ) -> list[int]:
        """A continuation's tokens. A text is split as it is after the prompt, if that leaves the
        prompt's own tokens as they are: by itself, some tokenizers would give it a first space."""
        if isinstance(continuation, str):
            before = self._text_of(prompt, variables) or ""
            own = self._ids_of(before, False)
            joined = self._ids_of(before + as_text(continuation, "continuation"), False)
            is_kept = joined[: len(own)] == own
            ids = joined[len(own) :] if is_kept else self._ids_of(continuation, False)
        else:
            ids = as_tokens(continuation, "the continuation")
        whole = self.encode(prompt, variables) + ids
        self._check_length(whole, "the prompt and its continuation have", self._context + 1)
        return ids
