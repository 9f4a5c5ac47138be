"""Classifiers: agreement with float, and speed against ONNX Runtime's static int8."""

import csv
import logging
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import openvino_peer
import peers
import samebits as sb
from data_folder import IMAGES, SST2
from race import Files, race_on
from samebits._base.arrays import Array
from samebits.data.images import ImageEncoder
from samebits.models.resolve import open_model
from timing import alternate, median, speedup

NETWORKS = {
    "ResNet-18": "timm/resnet18.a1_in1k",
    "ResNet-50": "microsoft/resnet-50",
    "ViT-base": "google/vit-base-patch16-224",
}
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_CALIBRATION_STEP = 5
# OpenVINO's image models are only timed, so a few images calibrate them.
_OPENVINO_IMAGES = 4


class ClassifierBench:
    def __init__(self, data: Path, work: Path) -> None:
        self.data, self.work = data, work
        self.pictures = sorted((data / IMAGES).glob("*.jpg"))

    def _batches(self, model: str, calibrating: bool) -> Iterator[dict[str, Array]]:
        files = open_model(model)
        encoder = ImageEncoder(files, sb.Session(files.path).get_inputs()[0])
        for index, path in enumerate(self.pictures):
            if (index % _CALIBRATION_STEP == 0) == calibrating:
                yield encoder.stack([encoder.prepare(path, path.name)])

    def _variants(self, name: str, source: Path, model: str) -> dict[str, Path]:
        """The model's quantized files, by kind. Those that the work folder has are reused."""
        kinds = ["dynamic"] + ["dynamic, with data"] * (name == "ViT-base")
        kinds += ["static", "ort"] * (name != "ViT-base")
        files = {kind: self.work / f"{name} {kind}.onnx" for kind in kinds}
        for kind, path in files.items():
            data = self._batches(model, calibrating=True)
            if path.exists():
                continue
            if kind == "ort":
                peers.quantize_static(source, path, data)
            else:
                activations = kind.partition(",")[0]
                sb.quantize_model(
                    source, path, "int8", activations, None if kind == "dynamic" else data
                )
        return files

    def agreement(self) -> list[dict[str, Any]]:
        rows = []
        for name, model in NETWORKS.items():
            source = open_model(model).path
            sessions: dict[str, Any] = {"float": sb.Session(source)}
            for kind, path in self._variants(name, source, model).items():
                if kind == "ort":
                    sessions["ONNX Runtime, static per channel"] = peers.open_session(
                        path, 1, exact=True
                    )
                else:
                    sessions[kind] = sb.Session(path)
            logits = np.array(
                [
                    [session.run(None, feeds)[0][0] for session in sessions.values()]
                    for feeds in self._batches(model, calibrating=False)
                ]
            )
            centred = logits - logits.mean(-1, keepdims=True)
            for index, kind in list(enumerate(sessions))[1:]:
                noise = np.square(centred[:, index] - centred[:, 0]).sum()
                rows.append(
                    {
                        "model": name,
                        "kind": kind,
                        "top1": float(
                            (logits[:, index].argmax(1) == logits[:, 0].argmax(1)).mean()
                        ),
                        "snr_db": float(10 * np.log10(np.square(centred[:, 0]).sum() / noise)),
                    }
                )
        return rows

    def sentiment(self) -> list[dict[str, Any]]:
        with (self.data / SST2).open(encoding="utf-8", newline="") as file:
            examples = list(csv.DictReader(file))
        sb.quantize_model(SENTIMENT, self.work / "sst2")
        rows = []
        for kind, model in (("float32", SENTIMENT), ("int8", str(self.work / "sst2"))):
            found = sb.Classifier(model).predict([example["text"] for example in examples])
            right = [
                (best["label"] == "POSITIVE") == (example["label"] == "1")
                for (best, *_), example in zip(found, examples, strict=True)
            ]
            rows.append({"kind": kind, "accuracy": float(np.mean(right))})
        return rows

    def _random_mobilenet(self) -> Path:
        import timm
        import torch

        path = self.work / "mobilenet.onnx"
        if path.exists():
            return path
        torch.manual_seed(0)
        network, images = timm.create_model("mobilenetv2_100"), torch.randn(4, 3, 224, 224)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for _ in range(30):  # so that batch norm's statistics fit the random weights
                network(images)
            torch.onnx.export(
                network.eval(), (images[:1],), path, input_names=["pixel_values"], dynamo=False
            )
        return path

    def _timed(self, name: str) -> tuple[Path, dict[str, Path], dict[str, Array]]:
        """A network's float file, its quantized ones, and an image."""
        logging.getLogger("samebits").setLevel(logging.ERROR)
        model = NETWORKS.get(name, NETWORKS["ResNet-50"])
        source = open_model(model).path if name in NETWORKS else self._random_mobilenet()
        return (
            source,
            self._variants(name, source, model),
            next(self._batches(model, calibrating=False)),
        )

    def speed(self, threads: int, rounds: int) -> list[dict[str, Any]]:
        rows = []
        for name in ("ViT-base", "ResNet-50", "MobileNet v2"):
            source, made, feeds = self._timed(name)
            is_transformer = "static" not in made
            if is_transformer:
                theirs = list(
                    peers.quantize(source, self.work / name, peers.TIMED_VARIANTS, "vit").values()
                )
            else:
                theirs = [made["ort"]]
            images = islice(
                self._batches(NETWORKS.get(name, NETWORKS["ResNet-50"]), calibrating=True),
                _OPENVINO_IMAGES,
            )
            openvino = openvino_peer.quantize(
                source, self.work / f"{name} openvino.xml", images, is_transformer
            )
            files = Files(source, made.get("static", made["dynamic"]), theirs, openvino)
            rows.append(race_on(name, files, feeds, threads, rounds))
        return rows

    def runs(self) -> Iterator[tuple[str, Path, dict[str, Array], None]]:
        """Like EncoderBench.runs."""
        for name in ("ResNet-50", "MobileNet v2"):
            _, made, feeds = self._timed(name)
            yield name, made["static"], feeds, None

    def against_float(self, rounds: int) -> list[dict[str, Any]]:
        rows = []
        for name in ("ResNet-50", "MobileNet v2"):
            source, made, feeds = self._timed(name)
            paths = {"float": source, "static": made["static"], "dynamic": made["dynamic"]}
            times = alternate(
                {
                    kind: partial(sb.Session(path, 1).run, None, feeds)
                    for kind, path in paths.items()
                },
                rounds,
            )
            ratios = {kind: speedup(times[kind], times["float"]) for kind in ("static", "dynamic")}
            rows.append({"model": name, "ms": 1e3 * median(times["float"]), **ratios})
        return rows
