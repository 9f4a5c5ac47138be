"""The texts of many kinds that GPTQ fits a language model to, without or beside the user's data.

A model that is fitted to one kind of text alone loses more on every other kind.
"""

import math
from functools import partial
from importlib import resources

import numpy as np

from samebits import _core
from samebits.data.decoder_inputs import feeds_for, is_cache, window_size
from samebits.data.tokenizer import PiecewiseTokenizer, load_tokenizer
from samebits.quantizer.journal import Journal
from samebits.quantizer.reports.data import Batch, Samples
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage
from samebits.runtime.session import Session

# The model goes on from each of these, so that its texts are of many kinds.
_OPENINGS = (
    "The", "import ", "In 19", "Question:", "def ", "Once", "#include <", "= History =\n",
    "How to", "class ", "Officials said", "1.", '"I', "function ", "Abstract\n", "Dear",
    "She was born", "for (", "Let x", "The film", "Le", "<div", "According to", "    if ",
    "During the war", "Why", "SELECT ", "The species", "Yesterday", "from ", "| Name |", "It is",
)  # fmt: skip
_TEXTS = 64
_LONGEST_TEXT = 128
# So many texts are written at once as their keys and values allow.
_CACHE_BYTES = 1 << 29
_MOST_AT_ONCE = 32


def _texts_at_once(ports: Ports, length: int) -> int:
    caches = (port.shape or () for port in ports.inputs if is_cache(port.name))
    floats = sum(math.prod(size for size in shape[1:] if type(size) is int) for shape in caches)
    is_free = all(not port.shape or type(port.shape[0]) is not int for port in ports.inputs)
    fitting = max(_CACHE_BYTES // max(4 * floats * length, 1), 1)
    return min(fitting, _MOST_AT_ONCE) if is_free else 1


def _write_texts(ports: Ports, seed: int, progress: OnStage) -> list[list[int]]:
    """Samples from the float model at a temperature of 1. Returns the texts' tokens."""
    tokenizer = PiecewiseTokenizer(load_tokenizer(ports.model))
    length = min(_LONGEST_TEXT, window_size(ports.model))
    openings = [list(tokenizer.ids(opening))[: length - 1] or [0] for opening in _OPENINGS]
    texts = [[*openings[index % len(openings)]] for index in range(_TEXTS)]
    session = Session(ports.model, _core.num_threads())
    pasts = [port.name for port in ports.inputs if is_cache(port.name)]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    step = _texts_at_once(ports, length)
    for first in range(0, _TEXTS, step):
        own = texts[first : first + step]
        cache: Batch = {}
        for position in range(length - 1):
            progress("writing text", first * length + position * len(own), _TEXTS * length)
            ids = np.array([[text[position]] for text in own])
            logits, *presents = session.run(outputs, feeds_for(ids, ports.inputs, position) | cache)
            cache = dict(zip(pasts, presents, strict=True))
            last = np.ascontiguousarray(logits[:, -1], np.float32)
            drawn = _core.sample_tokens(last, (seed * _TEXTS + first) % 2**63, position)
            for text, token in zip(own, drawn, strict=True):
                text += [token] * (len(text) == position + 1)
    return texts


def own_text(samples: Samples, seed: int, journal: Journal, progress: OnStage) -> list[Batch]:
    texts = journal.step("text", seed, [], partial(_write_texts, samples.ports, seed, progress))
    feeds = (feeds_for(np.array([text]), samples.ports.inputs) for text in texts)
    return list(samples.as_batches(feeds))


def with_varied_text(samples: Samples, takes_more: bool) -> list[Batch]:
    """The user's first texts, and a built-in page of code, mathematics and other languages."""
    text = resources.files(__package__).joinpath("varied.txt").read_text("utf-8")
    return [*(samples.twice_first() if takes_more else samples.first), *samples.built_in([text])]
