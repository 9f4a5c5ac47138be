import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import samebits as sb


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (
            {"additional_qt_config": {}},
            TypeError,
            "no option 'additional_qt_config'.*clip_gradients",
        ),
        ({"weight_qtype": "int9"}, ValueError, "weight_qtype is 'int9'.*int2.*float8_e5m2"),
        ({"weight_qtype": "\ud800"}, ValueError, "weight_qtype has a lone surrogate"),
        ({"bwd_qtype": torch.bfloat16}, ValueError, "bwd_qtype is 'bfloat16'"),
        (
            {"act_calibration_method": "absmax,x"},
            ValueError,
            "act_calibration_method is 'absmax,x'",
        ),
        ({"bwd_calibration_method": "rms"}, ValueError, "bwd_calibration_method is 'rms'.*rms,f"),
        ({"weight_calibration_method": None}, TypeError, "weight_calibration_method is None"),
        ({"act_qtype": "e4m3", "act_calibration_method": "minmax"}, ValueError, "for integers"),
        ({"tile_size": 0}, ValueError, "tile_size is 0"),
        ({"tile_size": 1.5}, TypeError, "tile_size is 1.5"),
        ({"weight_qtype": "mxfp4", "tile_size": 16}, ValueError, "tile_size is 16.*32, the block"),
        ({"act_qtype": "trellis3"}, ValueError, "act_qtype is 'trellis3'.*for weights"),
        ({"weight_qtype": "trellis3", "tile_size": 32}, ValueError, "tile_size is 32.*each output"),
        ({"act_batch_axes": (0,)}, ValueError, "act_batch_axes.*static"),
        ({"clip_gradients": "no"}, TypeError, "clip_gradients is 'no'"),
        ({"op_names": ["matmul"]}, ValueError, "'matmul'.*linear, conv"),
        ({"module_path": "("}, ValueError, "module_path is '\\('"),
        ({"act_static_scale": True}, ValueError, "act_qtype is None"),
        ({"bwd_stochastic_rounding": True}, ValueError, "bwd_qtype is None"),
        ({"bwd_stochastic_rounding": True, "bwd_qtype": "e5m2"}, ValueError, "for integers"),
    ],
)
def test_a_bad_rule_is_refused_by_name(options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        sb.QtRule(**options)
    assert isinstance(caught.value, sb.Error)


def test_a_rule_is_a_value_and_takes_the_frameworks_dtypes():
    rule = sb.QtRule(weight_qtype=torch.int8, act_qtype=jnp.int8, bwd_qtype=np.dtype("int8"))
    assert isinstance(rule, sb.Rule)
    assert {rule, pickle.loads(pickle.dumps(rule))} == {
        sb.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8")
    }
    assert repr(rule) == "QtRule(weight_qtype='int8', act_qtype='int8', bwd_qtype='int8')"
