"""Runs both cells of each row in docs/equivalents.md."""

import copy
import re
from dataclasses import replace

import jax.numpy as jnp
import pytest
import qwix
import torch
import torchao.quantization
from flax import nnx
from torch import nn
from torch.ao import quantization as ao

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from support import ROOT
from training import distance, normal

PAGE = (ROOT / "docs/equivalents.md").read_text()
ROWS = {
    f"{section.split()[0]}: {job}": cells
    for section in PAGE.split("\n## ")[1:]
    for job, *cells in re.findall(r"^\| ([^`|]+) \| `(.+)` \| `(.+)` \|$", section, re.MULTILINE)
}
TYPES = {"weight_qtype": jnp.int8, "act_qtype": jnp.int8}
NAMES = {
    **vars(torchao.quantization),
    "QATConfig": torchao.quantization.qat.QATConfig,
    "INT8": sb.Rule(weight_qtype="int8", act_qtype="int8"),
    "rule": qwix.QtRule(**TYPES),
    "lora": qwix.LoraRule(**TYPES, rank=4, alpha=16),
    **{"ao": ao, "jnp": jnp, "nn": nn, "nnx": nnx, "qwix": qwix, "torch": torch},
    **{"sb": sb, "sbj": sbj, "sbt": sbt, "replace": replace},
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = ao.QuantStub(), ao.DeQuantStub()
        self.body, self.head = nn.Linear(64, 96), nn.Linear(96, 32)

    def forward(self, x):
        return self.leave(self.head(self.body(self.enter(x)).relu()))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.gru = nn.Embedding(50, 32), nn.LSTM(32, 32), nn.GRU(32, 32)

    def forward(self, ids):
        return self.gru(self.lstm(self.table(ids))[0])[0]


def subject(job):
    torch.manual_seed(0)
    if job.startswith("Qwix"):
        return nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0))), jnp.asarray(normal(1, 64, 64))
    if job.endswith(("recurrent layers", "tables")):
        return Sequences(), torch.randint(50, (8, 16))
    return Layers(), torch.randn(64, 64)


def test_every_row_is_found():
    assert (
        len(ROWS) == len(re.findall(r"^\| [a-zA-Z0-9][^`]*` *\w.*` \|$", PAGE, re.MULTILINE)) > 15
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", ROWS)
def test_samebits_is_about_as_close_to_float_as_the_peer(job):
    model, x = subject(job)
    errors = []
    for cell in ROWS[job]:
        names = NAMES | {"model": copy.deepcopy(model), "x": x}
        exec(cell, names)
        with torch.no_grad():
            errors.append(distance(names["model"](names["x"]), model(x)))
    peer, ours = errors
    assert 0 < ours < 1.15 * peer
