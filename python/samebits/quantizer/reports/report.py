"""What quantize_model and compare return."""

from dataclasses import asdict, dataclass, field
from typing import Any

# A result below one of these is degraded. Below the second number of a pair, it has collapsed.
_MEAN_COSINE = (0.99, 0.9)
_TOP1 = (0.9, 0.5)
_WORST_COSINE = 0.9
_LOST_CHANNELS = 0.02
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

    def problems(self) -> list[tuple[str, str]]:
        """Each problem of this output, as its verdict and a sentence."""
        found = []
        measures = [("its mean cosine to float", self.cosine_mean, _MEAN_COSINE, ".4f")]
        if self.top1 is not None and "logit" in self.name.lower():
            measures.append(("its top-1 agreement", self.top1, _TOP1, ".1%"))
        for label, value, (degraded, collapsed), form in measures:
            if value < degraded:
                verdict = "collapsed" if value < collapsed else "degraded"
                found.append((verdict, f"{label} is {value:{form}}"))
        if self.cosine_min < _WORST_COSINE:
            found.append(("degraded", f"its worst sample has a cosine of {self.cosine_min:.4f}"))
        lost, channels = len(self.lost_channels), len(self.channel_snr_db)
        if lost > _LOST_CHANNELS * channels:
            found.append(("collapsed", f"{lost} of its {channels} channels are mostly noise"))
        return [(verdict, f"'{self.name}': {text}") for verdict, text in found]


@dataclass(frozen=True)
class Report:
    """`verdict` is good, degraded, collapsed, or unchecked if there was nothing to check on."""

    output: str
    input_bytes: int
    output_bytes: int
    layers: list[Layer]
    checked_on: str | None = None
    samples: int = 0
    outputs: list[Output] = field(default_factory=list)
    search: dict[str, Any] | None = None

    @property
    def cosine_mean(self) -> float | None:
        means = [output.cosine_mean for output in self.outputs]
        return sum(means) / len(means) if means else None

    @property
    def cosine_min(self) -> float | None:
        return min((output.cosine_min for output in self.outputs), default=None)

    @property
    def problems(self) -> list[str]:
        return [text for output in self.outputs for _, text in output.problems()]

    @property
    def verdict(self) -> str:
        found = {verdict for output in self.outputs for verdict, _ in output.problems()}
        return min(found, default="good" if self.outputs else "unchecked")

    @property
    def blamed(self) -> list[Layer]:
        """The layers with the largest effect, largest first."""
        ranked = sorted(self.layers, key=lambda layer: -(layer.effect or 0))[:_BLAMED]
        least = _BLAMED_SHARE * (ranked[0].effect or 0) if ranked else 0
        return [layer for layer in ranked if (layer.effect or 0) > least]

    def to_dict(self) -> dict[str, Any]:
        summary = ("verdict", "problems", "cosine_mean", "cosine_min")
        blamed = [layer.name for layer in self.blamed]
        return {name: getattr(self, name) for name in summary} | {"blamed": blamed} | asdict(self)

    def to_html(self) -> str:
        """The report as one HTML page, which needs no other file."""
        from samebits.quantizer.reports.page import render

        return render(self)
