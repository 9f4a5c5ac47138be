"""State dictionaries that torch.ao has really written."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import samebits as sb
import samebits.torch as sbt
from training import distance, same_bytes

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bags = nn.Embedding(20, 16), nn.EmbeddingBag(20, 16, mode="sum")
        self.lstm = nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRU(16, 16, batch_first=True), nn.LSTMCell(16, 16)
        self.norm, self.head = nn.LayerNorm(16), nn.Sequential(nn.Linear(16, 5, bias=False))

    def forward(self, ids):
        x = self.gru(self.lstm(self.table(ids))[0])[0][:, -1]
        bags = self.bags(ids.flatten(), torch.arange(len(ids) + 1)[:-1] * ids.shape[1])
        return self.head(self.norm(self.cell(x + bags)[0]))


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_dynamic_model_keeps_its_codes(tmp_path):
    torch.manual_seed(0)
    settings = dict.fromkeys((nn.LSTM, nn.GRU, nn.LSTMCell), ao.default_dynamic_qconfig)
    settings |= dict.fromkeys((nn.Embedding, nn.EmbeddingBag), ao.float_qparams_weight_only_qconfig)
    theirs = ao.quantize_dynamic(
        Tagger().eval(), settings | {nn.Linear: ao.per_channel_dynamic_qconfig}
    )
    state, ids = through_a_file(theirs), torch.randint(20, (3, 6))
    ours = sbt.convert(Tagger().eval(), state_dict=state, quiet=True)
    assert same_bytes(ours.table(ids), theirs.table(ids))
    assert same_bytes(ours.head[0].weight.clone(), theirs.head[0].weight().dequantize())
    name = "weight_hh_l1_reverse"
    assert same_bytes(getattr(ours.lstm, name).clone(), theirs.lstm.get_weight()[name].dequantize())
    assert distance(ours(ids), theirs(ids)) < 0.03
    sb.save(sbt.from_torch_ao(state), tmp_path / "tagger.safetensors")
    again = sbt.convert(
        Tagger().eval(), state_dict=sb.load(tmp_path / "tagger.safetensors"), quiet=True
    )
    assert same_bytes(again(ids), ours(ids))


def test_a_table_of_four_bits_keeps_its_bytes():
    bags = nn.EmbeddingBag(20, 16, mode="sum", include_last_offset=True)
    bags.qconfig = ao.float_qparams_weight_only_qconfig_4bit
    theirs = torch.ao.nn.quantized.EmbeddingBag.from_float(bags)
    ours = sbt.convert(bags, state_dict=through_a_file(theirs), quiet=True)
    arguments = torch.randint(20, (9,)), torch.tensor([0, 4, 9])
    assert ours.bits == 4 and same_bytes(ours(*arguments), theirs(*arguments))


def test_a_static_model_keeps_its_weights_and_finds_ranges_as_it_runs():
    torch.manual_seed(0)
    stages = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5)
    model, x = (
        nn.Sequential(ao.QuantStub(), *stages, ao.DeQuantStub()).eval(),
        torch.randn(8, 2, 5, 5),
    )
    model.qconfig = ao.get_default_qconfig()
    observed = ao.prepare(model)
    observed(x)
    theirs = ao.convert(observed)
    ours = sbt.convert(copy.deepcopy(model), state_dict=through_a_file(theirs), quiet=True)
    assert same_bytes(ours[1].weight.clone(), theirs[1].weight().dequantize())
    assert distance(ours(x), model(x)) < distance(theirs(x), model(x))
    with pytest.raises(sb.Error, match=r"'4'.*\[5, 36\], and the model's has \[6, 36\]"):
        model[4] = nn.Linear(36, 6)
        sbt.convert(model, state_dict=theirs.state_dict())
    assert type(model[1]) is nn.Conv2d
