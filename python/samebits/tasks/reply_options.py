"""The keywords that say how a reply is written, checked."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import as_float, as_int, as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_type, check_value

MOST_LOGPROBS = 100
# Small enough for a JSON number to hold exactly.
_FRESH_SEED_BITS = 48


@dataclass(frozen=True)
class ReplyOptions:
    max_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Iterable[str] = ()
    logprobs: int | None = None
    json_schema: Any = None
    regex: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, **keywords: Any) -> "ReplyOptions":
        if unknown := keywords.keys() - set(KEYWORDS):
            raise InvalidTypeError(
                f"there is no keyword {min(unknown)}; the keywords are {', '.join(KEYWORDS)}"
            )
        given = cls(**keywords)
        count = as_int(given.max_tokens, "max_tokens")
        check_value("max_tokens", count, count >= 0, "0 or more")
        _core.check_sampling(given.sampling(), given.penalties())
        return replace(
            given, max_tokens=count, stop=_stops(given.stop), logprobs=_logprobs(given.logprobs)
        )

    def with_seed(self) -> "ReplyOptions":
        return replace(self, seed=secrets.randbits(_FRESH_SEED_BITS)) if self.seed is None else self

    def sampling(self) -> _core.Sampling:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        seed = 0 if self.seed is None else as_int(self.seed, "seed")
        is_finite = 0 <= as_float(temperature, "temperature") < 1e30
        check_value("temperature", temperature, is_finite, "0 or more, and finite")
        is_count = top_k is None or as_int(top_k, "top_k") > 0
        check_value("top_k", top_k, is_count, "1 or more, or None")
        check_value("top_p", top_p, 0 < as_float(top_p, "top_p") <= 1, "above 0 and at most 1")
        check_value("seed", seed, seed >= 0, "0 or more, or None")
        least = as_float(self.min_p, "min_p")
        share = max(float(top_p), 1e-30)  # which is not 0 in float32
        return _core.Sampling(float(temperature), int(top_k or 0), share, seed, least)

    def penalties(self) -> _core.Penalties:
        check_type("logit_bias", self.logit_bias, Mapping | None, "a dictionary of token ids")
        biases = {
            as_int(token, "a key of logit_bias"): as_float(bias, "a value of logit_bias")
            for token, bias in (self.logit_bias or {}).items()
        }
        names = ("repetition_penalty", "frequency_penalty", "presence_penalty")
        return _core.Penalties(biases, *(as_float(getattr(self, name), name) for name in names))

    def variables(self) -> dict[str, Any]:
        """What the chat template is given."""
        check_type("template_variables", self.template_variables, Mapping | None, "a dictionary")
        variables = dict(self.template_variables or {})
        if self.tools is None:
            return variables
        if "tools" in variables:
            raise InvalidValueError("tools is given twice: by itself, and in template_variables")
        return variables | {"tools": self.tools}


KEYWORDS = [each.name for each in fields(ReplyOptions)]


def _stops(stop: Any) -> tuple[str, ...]:
    listed = [stop] if isinstance(stop, str) or not np.iterable(stop) else stop
    texts = tuple(as_text(text, "stop") for text in listed)
    if "" in texts:
        raise InvalidValueError("stop has an empty text, which would stop at once")
    return texts


def _logprobs(logprobs: Any) -> int | None:
    if logprobs is None or isinstance(logprobs, bool):
        return 0 if logprobs else None
    count = as_int(logprobs, "logprobs")
    check_value("logprobs", count, 0 <= count <= MOST_LOGPROBS, f"from 0 to {MOST_LOGPROBS}")
    return count
