"""Answers any number of prompts into a JSON Lines file, and resumes after a stop."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from samebits._base.errors import Error, log
from samebits._base.progress import Progress
from samebits.tasks.generator import Generator
from samebits.tasks.partial_file import open_partial_file
from samebits.tasks.prompt_encoder import Prompt
from samebits.tasks.reply import Completion, Reply, run_replies
from samebits.tasks.reply_options import ReplyOptions
from samebits.tasks.tally import Tally

# A kill loses the finished replies of at most this long.
_SAVE_SECONDS = 1


def record_of(result: Completion) -> dict[str, Any]:
    """Without what was not asked for, and without cached_tokens, which differs from run to run."""
    record = asdict(result)
    del record["cached_tokens"], record["tool_calls"]
    return {name: value for name, value in record.items() if value is not None}


def _tokens_of(reply: Reply) -> str:
    return str(reply.prompt)


class Summary(NamedTuple):
    prompts: int
    resumed: int
    tokens: int
    cut_short: int
    digest: str


class GenerationJob:
    """Reads the texts once, so that a bad one is found early. `as_prompt` makes each a prompt."""

    def __init__(
        self,
        generator: Generator,
        texts: Iterable[str],
        as_prompt: Callable[[str], Prompt],
        options: ReplyOptions,
    ) -> None:
        self._texts, self._as_prompt = texts, as_prompt
        self._reply_to = generator._replier(options)
        whole = Tally(self._replies(tries_each=True), _tokens_of)
        whole.skip()
        self.count = whole.count
        # All that decides the bytes. The tokens stand for the texts, their template and its date.
        self._identity = {"model": generator.fingerprint, "input": whole.digest} | {
            f"--{name.replace('_', '-')}": json.dumps(value)
            for name, value in asdict(options).items()
        }

    def _replies(self, tries_each: bool = False) -> Iterator[Reply]:
        for number, text in enumerate(self._texts, 1):
            try:
                reply = self._reply_to(self._as_prompt(text))
                if tries_each:  # for the engine's own checks, such as whether it fits the cache
                    reply.start()
                    reply.cancel()
            except Error as error:
                raise type(error)(f"in prompt {number}, {error}") from None
            yield reply

    def run(self, output: Path, restart: bool, start: Callable[[int], Progress]) -> Summary:
        """`start` takes the number of prompts done already, and returns a callback for more."""
        seen = Tally(self._replies(), _tokens_of)
        with open_partial_file(output, self._identity, restart) as file:
            resumed = file.rows
            seen.skip(resumed)
            if resumed:
                log.warning("resuming after %d of %d prompts", resumed, self.count)
            totals = dict(file.progress or {"tokens": 0, "cut_short": 0})
            advance, lines, due = start(resumed), list[str](), time.monotonic()

            def save(is_last: bool = False) -> None:
                nonlocal due
                if lines and (is_last or time.monotonic() > due):
                    file.append(len(lines), "".join(lines).encode(), dict(totals))
                    lines.clear()
                    due = time.monotonic() + _SAVE_SECONDS

            for index, reply in enumerate(run_replies(seen, save), resumed):
                lines.append(json.dumps({"index": index} | record_of(reply.completion())) + "\n")
                totals["tokens"] += len(reply.written)
                totals["cut_short"] += reply.finish_reason == "length"
                advance(1)
            save(is_last=True)
            seen.check_unchanged(self._identity["input"])
        return Summary(self.count, resumed, **totals, digest=file.digest[:16])
