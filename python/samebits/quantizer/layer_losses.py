"""Measures what the outputs lose through each layer, and rotates the layers that lose most."""

from collections.abc import Collection
from dataclasses import replace

from samebits import _core
from samebits.quantizer.reports.layers import first_tokens
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage, steps_of
from samebits.quantizer.writer import Writer
from samebits.rules.rule import Rule, resolve

# The layers are fitted to the start of the samples, and probed from two later places.
_FITTED_TOKENS = 2048
_PROBE_TOKENS = 64
# A rotation takes time in every run, so layers get one only until the lost cosine is under this.
_ENOUGH = 6e-4
# About what a rotation leaves of an int8 layer's loss.
_LEFT_AFTER_ROTATING = 0.1
_ROTATED_BLOCK = 32


def measure_losses(
    write: Writer, rules: list[Rule], ports: Ports, progress: OnStage
) -> list[float]:
    """Each layer's KL divergence, or else lost cosine, if it alone is quantized. 0 if not known."""
    batches = write.fitting
    if not batches:
        return [0] * len(rules)
    places = sorted({len(batches) // 3, 2 * len(batches) // 3})
    probes = [batch for at in places for batch in first_tokens(ports, batches[at:], _PROBE_TOKENS)]
    is_language = ports.is_language_model and "logits" in ports.outputs
    write.core.choose([resolve(rule) for rule in rules])
    return write.core.layer_losses(
        first_tokens(ports, batches, _FITTED_TOKENS),
        write.cures,
        _core.Probes(probes, ["logits"] if is_language else ports.outputs, is_language),
        steps_of("measuring layers", progress),
    )


def with_rotations(
    write: Writer, rules: list[Rule], fixed: Collection[int], ports: Ports, progress: OnStage
) -> list[Rule]:
    """Rotates dynamic int8 layers, starting with those that lose most for each of their inputs."""
    free = [
        index
        for index, (layer, rule) in enumerate(zip(write.layers, rules, strict=True))
        if index not in fixed
        and (layer.op, rule.weight_qtype, rule.act_qtype) == ("linear", "int8", "int8")
        and layer.shape[0] % _ROTATED_BLOCK == 0
    ]
    if not free or any(rule.act_static_scale for rule in rules):
        return rules
    losses, rotated = measure_losses(write, rules, ports, progress), list(rules)
    left = sum(losses[index] for index in free)
    for index in sorted(free, key=lambda index: -losses[index] / write.layers[index].shape[0]):
        if left > _ENOUGH:
            rotated[index] = replace(rules[index], rotate=True, act_calibration_method="absmax")
            left -= (1 - _LEFT_AFTER_ROTATING) * losses[index]
    return rotated
