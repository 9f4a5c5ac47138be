import pytest
import torch
import transformers

from samebits.models.resolve import open_model
from support import MINILM


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """Makes the folder of a PyTorch classifier of texts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(open_model(MINILM).folder)

    def make(kind=transformers.BertForSequenceClassification, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 40}
        config = kind.config_class(
            num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5, **sizes | settings
        )
        folder = tmp_path_factory.mktemp("bert")
        kind(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return make
