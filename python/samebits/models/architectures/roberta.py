"""RoBERTa and XLM-RoBERTa: BERT with positions that count from the padding's id."""

from samebits.models.architectures.bert import Bert
from samebits.models.config import Config
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import Value


class Roberta(Bert):
    PREFIX = "roberta."

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.padding_id = config.typed("pad_token_id", (int,), "a token's id", 1)
        if not 0 <= self.padding_id < 2**31:
            raise config.wrong("pad_token_id", "a token's id")

    def positions(self, net: EncoderLayers) -> Value:
        return net.positions_after(self.padding_id)

    def classify_text(self, net: EncoderLayers, hidden: Value) -> Value:
        pooled = net.linear("classifier.dense", net.first_token(hidden))
        return net.linear("classifier.out_proj", net.op("Tanh", pooled))
