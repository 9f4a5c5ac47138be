"""PyTorch's tracers, transforms and wrappers take a quantized model as they take a float one."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.utils import parametrizations, parametrize

import samebits as sb
import samebits.torch as sbt
from training import RULE, STATEFUL, assert_same_bytes, assert_same_state, small_model, step

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The given buffer")

X = torch.randn(5, 2, 5, 5, generator=torch.Generator().manual_seed(0))


def reloaded(library, program):
    library.save(program, file := io.BytesIO())
    return library.load(io.BytesIO(file.getvalue()))


def exported(model, strict=False):
    free = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (X[:3],), dynamic_shapes=free, strict=strict)
    return program if strict else reloaded(torch.export, program)


GRAPHS = {
    "trace": lambda model: reloaded(torch.jit, torch.jit.trace(model, X[:3], check_trace=False)),
    "script": lambda model: reloaded(torch.jit, torch.jit.script(model)),
    "fx": torch.fx.symbolic_trace,
    "export": lambda model: exported(model).module(),
    "strict export": lambda model: exported(model, strict=True).module(),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("tool", GRAPHS)
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_graph_takes_any_batch_and_has_the_models_bytes_and_state(tool, training):
    model = small_model(STATEFUL)
    model(X)
    graph = GRAPHS[tool](copy.deepcopy(model.train(training)))
    if tool == "trace":  # tracing runs the model
        model(X[:3])
    for x in (X, 3 * X[:2]):
        assert_same_bytes(step(graph, x), step(model, x))
    assert all(torch.equal(graph.state_dict()[name], x) for name, x in model.state_dict().items())


@pytest.mark.parametrize("tool", ["eager", "compile", "script", "fx", "export"])
def test_a_range_that_was_never_calibrated_is_an_error_in_eval_mode(tool):
    others = {"eager": lambda model: model, "compile": partial(torch.compile, backend="eager")}
    call = (GRAPHS | others)[tool](small_model(STATEFUL).eval())
    # TorchScript wraps every error in its own.
    kind = RuntimeError if tool == "script" else sb.Error
    with pytest.raises(kind, match=r"layer '0' .* never calibrated.*model.train\(\)"):
        call(X)


def test_a_fixed_range_needs_no_calibration():
    options = {"act_qtype": "int8", "act_calibration_method": "fixed,2"}
    static = small_model(sb.QtRule(**options, act_static_scale=True)).eval()
    assert torch.equal(static(X), small_model(sb.QtRule(**options))(X))


def test_a_model_from_the_meta_device_starts_uncalibrated():
    with torch.device("meta"):
        model = small_model(STATEFUL)
    model.to_empty(device="cpu")
    assert (model[0].act_batches, model[0].rounding_step) == (0, 0)
    model.load_state_dict(small_model().state_dict())
    assert_same_bytes(step(model, X), step(small_model(STATEFUL), X))


def test_vmap_of_grad_gives_each_samples_gradient():
    model = small_model(RULE)

    def loss(parameters, x):
        return functional_call(model, parameters, x[None]).square().sum()

    mapped = vmap(grad(loss), (None, 0))(dict(model.named_parameters()), X)
    for index, x in enumerate(X):
        step(model, x[None])
        for name in ("0.weight", "3.weight"):
            assert torch.equal(mapped[name][index], model.get_parameter(name).grad)


def test_under_vmap_samples_share_a_range_and_stacked_models_do_not():
    mapped, plain = small_model(STATEFUL), small_model(STATEFUL)
    assert torch.equal(vmap(mapped)(X[:, None])[:, 0], plain(X))
    assert_same_state(mapped, plain)

    models, inputs = [small_model(STATEFUL), plain], torch.stack([X, 2 * X])
    state = stack_module_state(models)
    outputs = vmap(partial(functional_call, mapped))(state, inputs)
    for index, model in enumerate(models):
        assert torch.equal(outputs[index], model(inputs[index]))
        assert torch.equal(state[1]["3.act_range"][index], model[3].act_range)


def test_other_derivatives_are_refused_and_not_taken_as_zero():
    model, x = small_model(RULE), X.clone().requires_grad_()
    with pytest.raises(sb.Error, match="only first derivatives"):
        torch.func.jvp(model, (X,), (X,))
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(sb.Error, match="only first derivatives"):
        gradient.square().sum().backward()


def test_a_parametrization_can_come_first_and_be_removed_later():
    model = small_model()
    parametrizations.weight_norm(model[3])
    expected = sbt.quantize_module(model, RULE, quiet=True)(X)
    parametrize.remove_parametrizations(model[3], "weight")
    assert type(model[3]) is type(small_model(RULE)[3])
    assert torch.equal(model(X), expected)


@pytest.fixture
def mesh():
    torch.distributed.init_process_group("fake", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("quantize_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_fsdp2_trains_with_the_bytes_of_the_whole_model(mesh, quantize_first, tmp_path):
    whole, model = small_model(STATEFUL), small_model(STATEFUL if quantize_first else None)
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    sbt.quantize_module(model, STATEFUL, quiet=True)
    for x in (X, 2 * X):
        for each in (model, whole):
            each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.grad.to_local(), theirs.grad)
    assert torch.equal(get_model_state_dict(model)["3.act_range"], whole[3].act_range)
    with pytest.raises(sb.Error, match="'0' is sharded; load the full state dict"):
        sbt.export(model, X, tmp_path / "model.onnx")


def test_tensor_parallelism_is_refused(mesh):
    layer = sbt.quantize_module(nn.Linear(5, 4), RULE, quiet=True)
    with pytest.raises(sb.Error, match="tensor parallelism is not supported"):
        parallelize_module(layer, mesh, ColwiseParallel())(X)
