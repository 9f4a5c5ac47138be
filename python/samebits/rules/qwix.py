"""Translates a rule of Qwix into the options of a QtRule. Qwix itself is not imported."""

from typing import Any

from samebits._base.errors import InvalidTypeError, InvalidValueError

_OP_NAMES = {
    "dot_general": "linear",
    "dot": "linear",
    "einsum": "einsum",
    "conv_general_dilated": "conv",
    "ragged_dot": "ragged_dot",
}
# Those that have the same name and meaning here. Qwix's None is the default here.
_FORWARD = ("weight_qtype", "act_qtype", "weight_calibration_method", "act_calibration_method")
_BACKWARD = ("bwd_qtype", "bwd_calibration_method")


def _tile_size(size: Any) -> Any:
    """Qwix reads the float 1.0 as the whole axis."""
    return None if isinstance(size, float) and size == 1 else size or None


def _additional_options(rule: Any) -> dict[str, Any]:
    given = dict(getattr(rule, "additional_qt_config", None) or {})
    options = {"clip_gradients": not given.pop("disable_gradient_clipping", False)}
    has_gradient_type = getattr(rule, "bwd_qtype", None) is not None
    if given.get("use_original_residuals") is False and not has_gradient_type:
        options["use_original_residuals"] = given.pop("use_original_residuals")
    elif given.get("use_original_residuals") == (not has_gradient_type):
        del given["use_original_residuals"]  # it is what QtProvider chooses anyway
    if given:
        raise InvalidValueError(
            f"additional_qt_config has {min(given)!r}, which samebits lacks; it takes "
            "disable_gradient_clipping, and use_original_residuals in a rule without bwd_qtype"
        )
    return options


def options_of_qwix(rule: Any) -> dict[str, Any]:
    if not all(hasattr(rule, name) for name in ("act_batch_axes", "op_names", *_FORWARD)):
        raise InvalidTypeError(
            f"rule is {type(rule).__name__}; it must be a qwix.QuantizationRule or qwix.QtRule"
        )
    given = [rule.op_names] if isinstance(rule.op_names, str) else rule.op_names
    ops = tuple(dict.fromkeys(_OP_NAMES[name] for name in given if name in _OP_NAMES))
    options: dict[str, Any] = {
        # Qwix joins a module's path with slashes. A pattern that matches nothing stands for a rule
        # whose operators are no products.
        "module_path": rule.module_path.replace("/", r"\.") if ops or not given else "(?!)",
        "op_names": ops,
        "like_qwix": True,
    }
    if rule.weight_qtype is None:  # QtProvider then leaves the whole product in float
        return options
    has_gradient_type = getattr(rule, "bwd_qtype", None) is not None
    names = (*_FORWARD, *_BACKWARD * has_gradient_type)
    options |= {name: value for name in names if (value := getattr(rule, name)) is not None}
    options["tile_size"] = _tile_size(rule.tile_size)
    options["disable_channelwise_axes"] = getattr(rule, "disable_channelwise_axes", False)
    options["use_original_residuals"] = True
    if rule.act_static_scale:
        options |= {"act_static_scale": True, "act_batch_axes": tuple(rule.act_batch_axes)}
    if has_gradient_type:
        options["bwd_weight_grad_tile_size"] = _tile_size(rule.bwd_weight_grad_tile_size)
        # Qwix adds its noise only to the gradients that become integers.
        is_integer = "int" in str(getattr(rule.bwd_qtype, "__name__", rule.bwd_qtype))
        options["bwd_stochastic_rounding"] = is_integer and rule.bwd_stochastic_rounding is not None
    return options | _additional_options(rule)
