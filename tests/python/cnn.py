"""Small generated convolutional networks, exported by PyTorch."""

import warnings

import numpy as np
import torch
from torch import nn

from support import normal


def block(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 5, 2), nn.MaxPool2d(3, 2, 1))
        self.same = nn.Sequential(block(16, 16, 3), block(16, 16, 3, activation=nn.Identity))
        self.wide = nn.Sequential(block(16, 32, 3, 2), block(32, 32, activation=nn.Identity))
        self.short = block(16, 32, 1, 2, activation=nn.Identity)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, x):
        x = self.stem(x)
        x = torch.relu(x + self.same(x))
        return self.head(torch.relu(self.short(x) + self.wide(x)))


class Mobile(nn.Module):
    """Depthwise filters, a squeeze-and-excite gate, and the activations of its family."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 16, 3, 2, activation=nn.Hardswish)
        self.expand = nn.Sequential(
            block(16, 40, activation=nn.ReLU6), block(40, 40, 3, 1, 40, nn.SiLU)
        )
        self.gate = nn.Sequential(
            nn.Conv2d(40, 8, 1), nn.ReLU(), nn.Conv2d(8, 40, 1), nn.Hardsigmoid()
        )
        self.project = block(40, 16, activation=nn.Identity)
        self.last = block(16, 24, 3, 2, 2)
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        x = self.stem(x)
        y = self.expand(x)
        y = self.project(y * self.gate(y.mean((2, 3), keepdim=True)))
        return self.head(self.last(x + y).mean((2, 3)))


class Hourglass(nn.Module):
    """Pads, pools, both ways of growing again, and a concatenation."""

    def __init__(self):
        super().__init__()
        self.first = block(3, 8, 3)
        self.down = nn.Sequential(nn.AvgPool2d(2), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 16, 2))
        self.up = nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(8), nn.Sigmoid())
        self.grow = nn.Upsample(scale_factor=2)
        self.last = nn.Conv2d(32, 2, 3)

    def forward(self, x):
        x = self.first(x)
        small = self.down(x)
        return self.last(torch.cat([x, self.up(small), self.grow(small)], 1))


NETWORKS = {"residual": Residual, "mobile": Mobile, "hourglass": Hourglass}


def images(count, seed=0):
    """Each with a contrast and colour of its own, so that their outputs differ."""
    tint = normal(count, 3, 1, 1, seed=seed)
    return normal(count, 3, 24, 24, seed=seed) * np.abs(tint[:, :1]).clip(0.5, 1.5) + tint / 2


def export(name, path):
    """With batch norm left in the graph, and statistics that fit the data."""
    torch.manual_seed(0)
    network = NETWORKS[name]()
    with torch.no_grad():
        for seed in range(30):
            network(torch.from_numpy(images(8, seed)))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.from_numpy(images(2)),),
            path,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            do_constant_folding=False,
            dynamo=False,
            opset_version=17,
        )
    return path
