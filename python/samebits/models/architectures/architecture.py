"""What an architecture provides, and the two kinds of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from samebits import _core
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import Value
from samebits.models.task import Head, Task
from samebits.models.weights import Weights


class Architecture(ABC):
    """Is made from config.json alone, so a wrong setting is refused before any download."""

    # What the family's class in transformers takes for a key that config.json lacks.
    DEFAULTS: ClassVar[Mapping[str, Any]]

    @classmethod
    def completed(cls, config: Config) -> Config:
        return config.with_defaults(cls.DEFAULTS)

    @abstractmethod
    def __init__(self, config: Config) -> None:
        """Takes the completed configuration."""

    def keeps_exports_bytes(self, head: Head) -> bool:
        """Whether its graph gives the bytes of PyTorch's export, which a release used instead."""
        return True

    @abstractmethod
    def build(self, graph: _core.Graph, weights: Weights, task: Task) -> None: ...


class Decoder(Architecture):
    PREFIX = "model."
    padding_id: int | None = None

    @abstractmethod
    def hidden_states(self, net: DecoderLayers, prefix: str) -> Value:
        """Adds every layer up to the last norm. `prefix` starts the modules' names."""

    def finish_logits(self, net: DecoderLayers, logits: Value) -> Value:
        return logits

    def add_language_model(self, net: DecoderLayers) -> None:
        net.add_logits(self.finish_logits(net, net.head(self.hidden_states(net, self.PREFIX))))

    def build(self, graph: _core.Graph, weights: Weights, task: Task) -> None:
        net = DecoderLayers(graph, weights, generates=task.head is Head.LANGUAGE)
        if task.head is Head.LANGUAGE:
            return self.add_language_model(net)
        hidden = self.hidden_states(net, "" if task.head is Head.NONE else self.PREFIX)
        if task.head is Head.NONE:
            net.add_output("last_hidden_state", hidden, *net.axes)
        elif task.head is Head.SEQUENCE:
            last = net.op("Unsqueeze", net.last_token(hidden, self.padding_id), [1])
            scores = net.op("Squeeze", net.linear("score", last, has_bias=False), [1])
            net.add_output("logits", scores, net.axes[0])
        else:
            logits = self.finish_logits(net, net.head_for(task.scored, net.last_token(hidden)))
            if len(task.scored) > 1:
                logits = net.op("Sub", *net.split(logits, 1, 1))
            net.add_output("logits", logits, net.axes[0])


class Encoder(Architecture):
    # Starts the encoder's modules' names in a model that has a head.
    PREFIX: ClassVar[str]

    @abstractmethod
    def hidden_states(self, net: EncoderLayers, prefix: str) -> Value: ...

    @abstractmethod
    def classify_text(self, net: EncoderLayers, hidden: Value) -> Value: ...

    def classify_tokens(self, net: EncoderLayers, hidden: Value) -> Value:
        return net.linear("classifier", hidden)

    def score_answers(self, net: EncoderLayers, hidden: Value) -> Value:
        return net.linear("qa_outputs", hidden)

    def build(self, graph: _core.Graph, weights: Weights, task: Task) -> None:
        net = EncoderLayers(graph, weights, task.takes_token_types)
        hidden = self.hidden_states(net, "" if task.head is Head.NONE else self.PREFIX)
        if task.head is Head.NONE:
            net.add_output("last_hidden_state", hidden, *net.axes)
        elif task.head is Head.SEQUENCE:
            net.add_output("logits", self.classify_text(net, hidden), net.axes[0])
        elif task.head is Head.TOKENS:
            net.add_output("logits", self.classify_tokens(net, hidden), *net.axes)
        else:
            ends = net.split(self.score_answers(net, hidden), 1, 1)
            for name, scores in zip(("start_logits", "end_logits"), ends, strict=True):
                net.add_output(name, net.op("Squeeze", scores, [2]), *net.axes)
