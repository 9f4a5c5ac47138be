"""What quantize_model and compare return."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from samebits.quantizer.reports.verdict import problems_of

Kind = Literal["language", "classes", "label", "score", "embedding", "values"]
_BLAMED = 5
_BLAMED_SHARE = 0.05


@dataclass(frozen=True)
class Layer:
    """The measurements from `snr_db` on are None unless the layers were examined."""

    name: str
    op: str
    shape: list[int]
    weights: str
    activations: str
    affine: bool | None = None  # whether a token's codes have a zero point of their own
    reason: str | None = None  # why the weight stays in float, if it does
    tile_size: int | None = None
    cures: list[str] = field(default_factory=list)
    snr_db: float | None = None  # of the layer's own output
    effect: float | None = None  # 1 - cosine at the model's output, if only this layer is quantized
    input_outlier: float | None = None
    outlier_channel: int | None = None
    weight_outlier: float | None = None
    bytes: int | None = None
    ms: float | None = None
    bits: float | None = None  # for each of its weights, with the scales


@dataclass(frozen=True)
class Output:
    name: str
    cosine_mean: float
    cosine_min: float
    snr_db: float
    top1: float | None  # for integers, the share that are equal
    channel_axis: int | None
    channel_snr_db: list[float]
    lost_channels: list[int]
    worst_samples: list[dict[str, Any]]
    cosine_counts: list[int]  # of samples, by the number of nines in their cosine, in half steps
    kind: Kind = "values"
    sample_size: int | None = None  # the most values that one sample has
    broken_samples: int = 0  # those with NaN or infinity where the float model has a number
    r_squared: float | None = None
    kl_mean: float | None = None  # in nats a token
    rank_correlation: float | None = None
    neighbour_recall: float | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A released pickle has no kind, and its logits are still judged by top-1 agreement."""
        kind = "classes" if "logit" in state["name"].lower() else "values"
        vars(self).update({"kind": kind} | state)

    def problems(self) -> list[tuple[str, str]]:
        """Each problem of this output, as its verdict and a sentence."""
        return [(verdict, f"'{self.name}': {text}") for verdict, text in problems_of(self)]


@dataclass(frozen=True)
class Report:
    """`verdict` is good, degraded, collapsed, or unchecked if there was too little to check on."""

    output: str
    input_bytes: int
    output_bytes: int
    layers: list[Layer]
    checked_on: str | None = None
    samples: int = 0
    outputs: list[Output] = field(default_factory=list)
    search: dict[str, Any] | None = None
    tokens: int = 0
    built_in_tokens: int = 0  # how many of `tokens` are not the user's
    is_partial: bool = False  # whether the data has more samples than were checked
    bits: float | None = None  # the whole file's, for each weight of its layers
    seed: int | None = None  # of the text that the model wrote to be calibrated on, if it did
    # With `bits=`: other sizes, each with its expected KL divergence or else 1 - cosine.
    curve: Sequence[tuple[float, float]] = ()
    cache: str | None = None  # the type of a language model's keys and values, if just quantized

    @property
    def cosine_mean(self) -> float | None:
        means = [output.cosine_mean for output in self.outputs]
        return sum(means) / len(means) if means else None

    @property
    def cosine_min(self) -> float | None:
        return min((output.cosine_min for output in self.outputs), default=None)

    @property
    def kl_mean(self) -> float | None:
        """A language model's mean KL divergence from the float model, in nats a token."""
        return next((each.kl_mean for each in self.outputs if each.kl_mean is not None), None)

    @property
    def top1(self) -> float | None:
        """The share of tokens or samples whose likeliest class is the float model's."""
        return next((each.top1 for each in self.outputs if each.top1 is not None), None)

    @property
    def problems(self) -> list[str]:
        return [text for output in self.outputs for _, text in output.problems()]

    @property
    def verdict(self) -> str:
        found = {verdict for output in self.outputs for verdict, _ in output.problems()}
        # A score that never varied could be a constant.
        is_checked = any(
            each.kind != "score" or each.r_squared is not None for each in self.outputs
        )
        return min(found, default="good" if is_checked else "unchecked")

    @property
    def blamed(self) -> list[Layer]:
        """The layers with the largest effect, largest first."""
        ranked = sorted(self.layers, key=lambda layer: -(layer.effect or 0))[:_BLAMED]
        least = _BLAMED_SHARE * (ranked[0].effect or 0) if ranked else 0
        return [layer for layer in ranked if (layer.effect or 0) > least]

    def to_dict(self) -> dict[str, Any]:
        summary = ("verdict", "problems", "cosine_mean", "cosine_min", "kl_mean", "top1")
        blamed = [layer.name for layer in self.blamed]
        return {name: getattr(self, name) for name in summary} | {"blamed": blamed} | asdict(self)

    def to_html(self) -> str:
        """The report as one HTML page, which needs no other file."""
        from samebits.quantizer.reports.page import render

        return render(self)
