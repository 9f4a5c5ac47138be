"""The sentences and figures that a report has both in the terminal and on its page."""

from samebits.quantizer.reports.report import Output, Report

_Figures = list[tuple[str, float | None]]

_ADVICE = {
    "good": "The quantized model follows the float one closely.",
    "degraded": "Check that the loss is acceptable for your task. To lower it, give {}a rule for "
    "the layers to blame.",
    "collapsed": "Do not use it as it is. Give {}a rule that leaves the layers to blame in float.",
    "unchecked": "Give --data with varied samples, to compare it with the float model.",
}


def advice_on(report: Report) -> str:
    if report.curve and report.verdict in ("degraded", "collapsed"):
        return _ADVICE[report.verdict].partition(". ")[0] + ". To lower the loss, raise --bits."
    has_scores = any(output.kind == "score" for output in report.outputs)
    if report.output.lower().endswith((".gguf", ".safetensors")):  # which have no search
        return _ADVICE[report.verdict].format("--weights with more bits, or ")
    return _ADVICE[report.verdict].format("" if has_scores else "--min-cosine, or ")


def extent_of(report: Report) -> str:
    """How much was checked, and where it came from."""
    samples = f"{report.samples:,} sample{'s' * (report.samples != 1)}"
    tokens = f" ({report.tokens:,} tokens)" * bool(report.tokens)
    if report.checked_on != "data":
        return f"{samples} of {report.checked_on}{tokens}"
    if report.built_in_tokens:
        own = report.tokens - report.built_in_tokens
        return f"{own:,} tokens of your data and {report.built_in_tokens:,} of built-in sentences"
    return f"{samples} of your data{tokens}" + "; --check-samples takes more" * report.is_partial


def figures_of(output: Output) -> list[list[str]]:
    """Lines of figures. Those that the output's users rely on come first."""
    own: _Figures = [
        ("KL divergence {:.4f} nats a token", output.kl_mean),
        ("rank correlation {:.4f}", output.rank_correlation),
        ("nearest neighbours kept {:.1%}", output.neighbour_recall),
        ("top-1 agreement {:.1%}", output.top1),
    ]
    cosines: _Figures = [
        ("cosine mean {:.5f}", output.cosine_mean),
        ("worst {:.5f}", output.cosine_min),
    ]
    errors: _Figures = [
        ("signal to noise {:.1f} dB", output.snr_db),
        ("R² {:.4f}", output.r_squared),
    ]
    lines = [own, errors] if output.kind in ("score", "label") else [own, cosines, errors]
    known = ([form.format(value) for form, value in line if value is not None] for line in lines)
    return [line for line in known if line]
