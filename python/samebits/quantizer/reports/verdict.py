"""The measures that each kind of output is judged by, and their limits."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from samebits.quantizer.reports.report import Output

# The direction of fewer values says little: near zero, any rounding turns it.
_FEWEST_FOR_A_COSINE = 8
_LOST_CHANNELS = 0.02


class Measure(NamedTuple):
    """A value beyond `degraded` or `collapsed` gets that verdict."""

    label: str
    form: str
    degraded: float
    collapsed: float | None
    is_loss: bool = False  # whether a larger value is worse

    def verdict(self, value: float) -> str:
        sign = -1 if self.is_loss else 1
        if self.collapsed is not None and sign * value < sign * self.collapsed:
            return "collapsed"
        return "degraded" if sign * value < sign * self.degraded else "good"

    def limit_text(self, limit: float) -> str:
        return f"{limit:.0%}" if "%" in self.form else f"{limit:g}"


_MEAN_COSINE = Measure("mean cosine to float", "{:.4f}", 0.99, 0.9)
_WORST_COSINE = Measure("worst sample's cosine", "{:.4f}", 0.9, None)
_TOP1 = Measure("top-1 agreement", "{:.1%}", 0.9, 0.5)
# The next token is often a near tie.
_TOKEN_TOP1 = _TOP1._replace(degraded=0.85)
_KL = Measure("KL divergence", "{:.4f} nats a token", 0.05, 1.0, is_loss=True)
_RANK = Measure("rank correlation", "{:.4f}", 0.98, 0.8)
_NEIGHBOURS = Measure("share of nearest neighbours kept", "{:.1%}", 0.85, 0.5)
_R_SQUARED = Measure("R²", "{:.4f}", 0.9, 0.5)
# The same limits, for outputs that do not vary enough to have an R².
_SNR = Measure("signal to noise", "{:.1f} dB", 10, 3)


def has_direction(output: "Output") -> bool:
    """Whether a cosine says anything of use about this output."""
    is_wide = (output.sample_size or _FEWEST_FOR_A_COSINE) >= _FEWEST_FOR_A_COSINE
    return is_wide and output.kind != "language"


def judges_channels(output: "Output") -> bool:
    return output.kind not in ("language", "score", "label")


def _candidates(output: "Output") -> Iterator[tuple[Measure, float | None]]:
    if output.kind == "language":
        # Adding a number to all of a token's logits changes their cosine, and nothing else.
        yield from ((_KL, output.kl_mean), (_TOKEN_TOP1, output.top1))
        return
    if has_direction(output):
        yield from ((_MEAN_COSINE, output.cosine_mean), (_WORST_COSINE, output.cosine_min))
    if output.kind in ("classes", "label"):
        yield _TOP1, output.top1
    yield from ((_RANK, output.rank_correlation), (_NEIGHBOURS, output.neighbour_recall))
    if output.r_squared is not None:
        # Shifted scores can still be ranked by. Logits hardly vary if the data has one class.
        is_usable = output.rank_correlation is not None or (
            output.kind == "classes" and output.top1 == 1
        )
        yield _R_SQUARED._replace(collapsed=None) if is_usable else _R_SQUARED, output.r_squared
    elif output.kind != "label" and output.rank_correlation is None:
        yield _SNR, output.snr_db


def measures_of(output: "Output") -> list[tuple[Measure, float]]:
    return [(measure, value) for measure, value in _candidates(output) if value is not None]


def problems_of(output: "Output") -> Iterator[tuple[str, str]]:
    if output.broken_samples:
        yield "collapsed", f"it has NaN or infinity in {output.broken_samples} of the samples"
    for measure, value in measures_of(output):
        if (verdict := measure.verdict(value)) != "good":
            yield verdict, f"its {measure.label} is {measure.form.format(value)}"
    lost, channels = len(output.lost_channels), len(output.channel_snr_db)
    if judges_channels(output) and lost > _LOST_CHANNELS * channels:
        yield "collapsed", f"{lost} of its {channels} channels are mostly noise"
