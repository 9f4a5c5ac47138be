"""Puts an encoder's texts through its chat template, as sentence-transformers does."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from samebits._base.errors import InvalidValueError, ModelError
from samebits.data.chat import ChatTemplate
from samebits.data.tokenizer import PiecewiseTokenizer
from samebits.models.config import Config
from samebits.models.model import Model

# A template that has one of these takes a message's content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


class MessageEncoder:
    def __init__(self, model: Model, settings: Config, tokenizer: PiecewiseTokenizer) -> None:
        """`settings` is the Transformer module's configuration."""
        self._template, self._tokenizer = ChatTemplate(model), tokenizer
        if not self._template.exists:
            raise ModelError(
                f"{settings.file} asks for messages, and the model has no chat template"
            )
        own = settings.section("modality_config").section("message")
        form = own.choice("format", ("auto", "flat", "structured"), "auto")
        has_signs = any(sign in self._template.default for sign in _SIGNS_OF_PARTS)
        self._takes_parts = has_signs if form == "auto" else form == "structured"
        variables = settings.section("processing_kwargs").section("chat_template")
        for key in ("max_length", "padding", "truncation"):
            if key in variables:
                raise variables.wrong(key, "absent; max_length= sets where texts are cut")
        self._keeps_ending = variables.flag("restore_suffix", True)
        self._ending = lru_cache(maxsize=8)(self._find_ending)
        self._variables = {"add_generation_prompt": False} | variables

    def _rendered(self, prompt: str, texts: Sequence[str]) -> str:
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        each = [*[("system", prompt)] * bool(prompt), *zip(roles, texts, strict=True)]
        messages: list[dict[str, Any]] = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if self._takes_parts else text,
            }
            for role, text in each
        ]
        return self._template.render(messages, self._variables)

    def _find_ending(self, prompt: str, count: int) -> list[int]:
        """The tokens that the template puts after any texts."""
        first, second = (
            [*self._tokenizer.ids(self._rendered(prompt, [filler] * count))][::-1]
            for filler in ("alpha", "0 beta gamma 1")
        )
        if first == second:
            raise ModelError("the model's chat template leaves out the texts that it is given")
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return [token for token, _ in shared][::-1]

    def ids(
        self, prompt: str, texts: Sequence[str], most: int, keeps_end: bool
    ) -> tuple[list[int], bool]:
        """Also whether they were cut. The model reads the last token, so the ending stays."""
        ending = self._ending(prompt, len(texts))
        if len(ending) >= most:
            raise InvalidValueError(
                f"max_length is {most}, and the template's ending takes {len(ending)}"
            )
        read = self._tokenizer.last if keeps_end else self._tokenizer.first
        ids = read(self._rendered(prompt, texts), most + 1)
        if len(ids) <= most or keeps_end:
            return ids[-most:], len(ids) > most
        kept = ending if self._keeps_ending else []
        return ids[: most - len(kept)] + kept, True
