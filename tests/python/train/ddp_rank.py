"""One of the two processes of test_distributed.py: ddp_rank.py RANK FOLDER"""

import copy
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import samebits as sb
import samebits.torch as sbt

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group(
    "gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank
)
torch.manual_seed(0)
rule = sb.QtRule(
    weight_qtype="int8",
    act_qtype="int8",
    bwd_qtype="int8",
    act_static_scale=True,
    act_calibration_method="minmax",
    bwd_stochastic_rounding=True,
)
layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(sbt.quantize_module(layers, [rule], quiet=True))
sharded = copy.deepcopy(layers)
x = torch.rand(32, 8, generator=torch.Generator().manual_seed(rank)) * (1, -3)[rank]


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


mesh = init_device_mesh("cpu", (2,))
for part in (sharded[0], sharded[2], sharded):
    fully_shard(part, mesh=mesh)
losses, sharded_losses = train(model), train(sharded)
with torch.no_grad():
    model(x * (1, torch.nan)[rank])
# The same data and weights on both ranks, so only the rounding's noise can differ.
same = torch.linspace(-1, 1, 64).view(8, 8).requires_grad_()
(gradient,) = torch.autograd.grad(layers(same).sum(), same)
result = {"state": layers.state_dict(), "losses": losses, "x": x, "gradient": gradient}
torch.save(result | {"sharded_losses": sharded_losses}, folder / f"{rank}.pt")
distributed.destroy_process_group()
