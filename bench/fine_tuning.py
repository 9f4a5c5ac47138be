"""A language model at 3 bits: what distilling its scales wins back, and what QLoRA needs."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapters
import samebits as sb
import samebits.torch as sbt
from data_folder import WIKITEXT
from decoders import Ours
from samebits._base.arrays import Array

Row = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BITS = 3
_JUDGED_WINDOWS, _JUDGED_TOKENS = 4, 512
_WINDOW, _BATCH, _EPOCHS = 256, 2, 2
_CALIBRATION_WINDOWS = 32
_RATE, _WARM_UP_STEPS = 2.2e-3, 5
# A bias moves in units of its layer's output, and far more slowly than a gain.
_BIAS_SHARE = 0.05
_TEACHER = sb.Rule(op_names=["linear"], weight_qtype="int8", act_qtype="int8", rotate=True)


def _rates(model: Any, window: Tensor) -> dict[Tensor, float]:
    """The share of the learning rate for each parameter that trains."""
    norm = model.model.norm.weight
    rates = {norm: float(norm.abs().mean())}

    def note(layer: Any, _: Any, output: Tensor) -> None:
        # The first token's activations are far larger than all others.
        rates[layer.bias] = _BIAS_SHARE * float(output[:, 1:].square().mean().sqrt())
        rates.update((x, 1.0) for x in (layer.input_gain, layer.output_gain) if x is not None)

    hooks = [x.register_forward_hook(note) for x in model.modules() if hasattr(x, "input_gain")]
    with torch.no_grad():
        model(window[None])
    for hook in hooks:
        hook.remove()
    return rates


def _distill(model: Any, teacher: Any, windows: Tensor) -> None:
    sbt.convert(model, train_scales=True)
    rates = _rates(model, windows[0])
    groups = [{"params": x.requires_grad_(), "lr": _RATE * share} for x, share in rates.items()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-6)
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(len(windows)) for _ in range(_EPOCHS)]).split(_BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / len(order))
    )
    for ids in map(windows.__getitem__, order):
        with torch.no_grad():
            wanted = teacher(ids, use_cache=False).logits.softmax(-1)
        logits = model(ids, use_cache=False).logits
        logits.backward((logits.detach().softmax(-1) - wanted) / ids.numel())  # that of the KL
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    sbt.convert(model).requires_grad_(False)


def _logits(model: Any, ids: Tensor) -> Any:
    return model(ids[None]).logits[0]


def _exact_layers(model: Any, folder: Path, ids: Array) -> str:
    """How many of a file's linear layers give the module's bytes, from the inputs that they get."""
    file = onnx.load(folder / "model.onnx")
    constants = {x.name for x in file.graph.initializer}
    layers = {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    nodes = {name: [x for x in file.graph.node if x.name.split("/")[0] == name] for name in layers}
    del file.graph.output[:]
    ends = {}
    for name, own in nodes.items():
        made = constants.union(*(node.output for node in own))
        ends[name] = next(x for node in own for x in node.input if x not in made), own[-1].output[0]
    wanted = list(dict.fromkeys(x for pair in ends.values() for x in pair))
    file.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, wanted))
    onnx.save(file, opened := folder.with_name("opened.onnx"))
    session = sb.Session(opened)
    feeds = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.arange(ids.size)[None],
    }
    empty = np.zeros((1, model.config.num_key_value_heads, 0, model.config.head_dim), np.float32)
    feeds |= {past.name: empty for past in session.get_inputs()[len(feeds) :]}
    values = dict(zip(wanted, session.run(None, feeds), strict=True))
    same = sum(
        layers[name](torch.from_numpy(values[x])).numpy().tobytes() == values[y].tobytes()
        for name, (x, y) in ends.items()
    )
    return f"{same} of {len(layers)}"


class FineTuningBench:
    def __init__(self, data: Path, work: Path) -> None:
        self.work = work / "fine-tuning"
        self.work.mkdir(exist_ok=True)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        self._float: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self._float.requires_grad_(False)
        text = (data / WIKITEXT).read_text("utf-8")
        half = len(text) // 2
        starts = range(0, half, half // _JUDGED_WINDOWS)[:_JUDGED_WINDOWS]
        self._judged = [
            self._ids(text[x : x + 16 * _JUDGED_TOKENS], _JUDGED_TOKENS)[0] for x in starts
        ]
        self._windows = self._ids(text[half:], _WINDOW)
        if not (self.work / "quantized").exists():
            (self.work / "calibration.txt").write_text(text[-half // 2 :], "utf-8")
            data_file = self.work / "calibration.txt"
            sb.quantize_model(MODEL, self.work / "quantized", bits=_BITS, data=data_file)

    def _ids(self, text: str, window: int) -> Tensor:
        ids = torch.tensor(self._tokenizer(text, verbose=False).input_ids)
        return ids[: len(ids) // window * window].view(-1, window)

    def _row(self, name: str, logits_of: Callable[[Tensor], Tensor], **rest: Any) -> Row:
        def divergence(ids: Tensor) -> float:
            expected = self._float(ids[None]).logits[0].log_softmax(-1)
            return float(
                (expected.exp() * (expected - logits_of(ids).log_softmax(-1))).sum(1).mean()
            )

        return {"model": name, "kl": float(np.mean(list(map(divergence, self._judged)))), **rest}

    def _folder_row(self, name: str, folder: Path, **rest: Any) -> Row:
        engine = Ours(folder, torch.get_num_threads())

        def logits_of(ids: Tensor) -> Tensor:
            engine.restart()
            return torch.from_numpy(engine.feed(ids.tolist(), len(ids)))

        megabytes = sum(x.stat().st_size for x in folder.glob("*.onnx*")) / 1e6
        return self._row(name, logits_of, mb=megabytes, **rest)

    def _stage(self, name: str, make: Callable[[Any], object]) -> Any:
        """A converted model, whose state is kept in the work folder."""
        model, path = copy.deepcopy(self._float), self.work / f"{name}.pt"
        if path.exists():
            return sbt.convert(model, state_dict=torch.load(path), quiet=True).requires_grad_(False)
        make(model)
        torch.save(model.state_dict(), path)
        return model

    def _convert(self, model: Any) -> None:
        page = Path(sb.__file__).with_name("quantizer") / "varied.txt"
        batches = self._windows[-_CALIBRATION_WINDOWS:].split(8)
        sbt.calibrate(model, [self._ids(page.read_text("utf-8"), _WINDOW), *batches])
        sbt.convert(model, self.work / "quantized" / "rules.toml")

    def _train(self, model: Any) -> None:
        sbt.convert(model, state_dict=self._stage("converted", self._convert).state_dict())
        teacher = sbt.convert(copy.deepcopy(self._float), _TEACHER, float_kernels=True, quiet=True)
        _distill(model, teacher, self._windows)

    def distillation(self) -> list[Row]:
        rows = [self._folder_row(f"`quantize --bits {_BITS}`", self.work / "quantized")]
        for name, make in (("converted", self._convert), ("distilled", self._train)):
            model = self._stage(name, make)
            rows.append(self._row(name, partial(_logits, model)))
        sbt.export(model, None, folder := self.work / "exported")
        exact = _exact_layers(model, folder, self._judged[0][:32].numpy()[None])
        rows.append(self._folder_row("distilled and exported", folder, exact=exact))
        best = min(row["kl"] for row in rows[:2])
        return [row | {"removed": 1 - row["kl"] / best} for row in rows]

    def adapter_memory(self) -> list[Row]:
        self._stage("converted", self._convert)
        return adapters.measure(MODEL, self.work / "converted.pt")
