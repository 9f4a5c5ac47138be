"""`make losses`: trains each example under each rule, and renews docs/training.md and its plot."""

import argparse
import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import data_folder
import report
import samebits.torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

Run = tuple[str, Iterable[tuple[int, float]]]

PAGE = report.ROOT / "docs" / "training.md"
_COLUMNS: report.Columns = {
    "model": report.text("model"),
    "rule": report.text("rule"),
    "validation loss": report.text("loss", ".4f"),
    "against float": report.text("change", "+.2%"),
}


def _characters(text: Any) -> Iterator[Run]:
    import train_characters as example
    from training_common import INT4

    models = {name: example.make_model(text) for name in example.RULES}
    for name, model in models.items():
        yield name, example.train(model, text, example.STEPS, name)
    for name, method in (("int4 afterwards", "absmax"), ("int4 afterwards, mse weights", "mse")):
        rule = replace(INT4, weight_calibration_method=method)
        model = samebits.torch.quantize_module(copy.deepcopy(models["float"]), [rule])
        yield name, [(example.STEPS, example.validation_loss(model, text))]


def _digits(_: Any) -> Iterator[Run]:
    import train_cnn as example

    for name, rule in example.RULES.items():
        yield name, example.train(example.make_model(rule), example.STEPS)


def _experts(text: Any) -> Iterator[Run]:
    import train_experts as example

    for name, rule in example.RULES.items():
        yield name, example.train(example.make_model(text, rule), text, example.STEPS)


MODELS = {"character model": _characters, "CNN": _digits, "mixture of experts": _experts}


def measure(text: Any) -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)
    for model, runs in MODELS.items():
        final = {}
        for rule, losses in runs(text):
            curve = {step: round(loss, 5) for step, loss in losses}
            final[rule] = curve[max(curve)]
            yield {
                "model": model,
                "rule": rule,
                "loss": final[rule],
                "change": final[rule] / final["float"] - 1,
                "curve": curve,
            }


def draw(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((12, 3.8), layout="constrained")
    rules = list(dict.fromkeys(row["rule"] for row in rows))
    lines = {}
    for axes, model in zip(figure.subplots(1, len(MODELS)), MODELS, strict=True):
        for row in (row for row in rows if row["model"] == model):
            steps, losses = [int(step) for step in row["curve"]], list(row["curve"].values())
            # int8 lies on top of float, so float is drawn broad and pale.
            is_float = row["rule"] == "float"
            (lines[row["rule"]],) = axes.plot(
                steps,
                losses,
                "x" if len(steps) == 1 else "-",
                color="0.75" if is_float else f"C{rules.index(row['rule']) - 1}",
                linewidth=4 if is_float else 1.3,
            )
        axes.set(title=model, xlabel="step", ylabel="validation loss")
        if model == "CNN":
            axes.set_yscale("log")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _render(result: Mapping[str, Any]) -> str:
    machine = f"On {result['cpu']}, with PyTorch {version('torch')} and JAX {version('jax')}:"
    return "\n".join([machine, "", *report.table(_COLUMNS, result["losses"]), ""])


def publish(rows: Sequence[Mapping[str, Any]]) -> None:
    result = report.describe_run() | {"losses": rows}
    print(_render(result))
    report.publish(result, report.RESULTS / "losses", PAGE, _render)
    draw(rows, PAGE.with_name("training-losses.svg"))


def main() -> None:
    from training_common import Text

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/performance.md")
    data = parser.parse_args().data
    data_folder.require(data, data_folder.SHAKESPEARE)
    publish(list(measure(Text(data / data_folder.SHAKESPEARE))))


if __name__ == "__main__":
    main()
