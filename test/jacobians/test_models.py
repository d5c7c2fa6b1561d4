import copy
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import backjac
from backjac import derivatives
from backjac.errors import BatchError, CoupledSamplesError, MemoryLimitError, UnsupportedError, UnusedInputError
from test import reference
from test.jacobians.checks import assert_close
from test.zoo import Net


def jvp(model, x, *args, **options):
    return backjac.jvp(model, x, torch.ones_like(x), *args, **options)


def vjp(model, x, *args, **options):
    return backjac.vjp(model, x, x.new_ones(len(x)), *args, outputs=0, **options)


BY_INPUT = [backjac.input_jacobian, jvp, vjp]
ALL = [*BY_INPUT, backjac.param_jacobian, backjac.ntk]


def spy(cls, method):
    return mock.patch.object(cls, method, autospec=True, side_effect=getattr(cls, method))


def test_the_shape_for_a_convolution(build, randn):
    assert backjac.input_jacobian(build(nn.Conv2d(1, 3, 5)), randn(10, 1, 5, 5)).shape == (10, 3, 1, 1, 1, 5, 5)


@pytest.mark.parametrize(("outputs", "used"), [(None, "jac_mat_prod"), ([0, 1], "jac_t_mat_prod")])
def test_the_cheaper_mode_chains_the_derivative_classes(outputs, used, model, x):
    linear = derivatives.LinearDerivatives
    with spy(linear, "jac_mat_prod") as forward, spy(linear, "jac_t_mat_prod") as reverse:
        backjac.input_jacobian(model, x, outputs=outputs)
    assert (forward.call_count, reverse.call_count) == ((2, 0) if used == "jac_mat_prod" else (0, 2))


@pytest.mark.parametrize("function", [backjac.param_jacobian, backjac.ntk])
def test_parameters_take_the_blocks_of_the_derivative_classes(function, build, randn):
    model = build(nn.Conv2d(1, 2, 2))
    with spy(type(backjac.derivatives_of(model[0], randn(2, 1, 3, 3))), "param_block") as blocks:
        function(model, randn(2, 1, 3, 3))
    assert [call.args[1] for call in blocks.call_args_list] == ["weight", "bias"]


@pytest.mark.parametrize("outputs", [2, -1, [3, 0, 3], (1,), slice(1, None, 2), torch.tensor([2, -3]), range(2), []])
def test_chosen_outputs(outputs, model, x, randn):
    index = list(outputs) if isinstance(outputs, (tuple, range)) else outputs
    expected = reference.input_jacobian(model, x).flatten(1, 2)[:, index]
    for mode in ("forward", "reverse"):
        assert_close(backjac.input_jacobian(model, x, outputs=outputs, mode=mode, chunk_size=2), expected)
    found = backjac.param_jacobian(model, x, outputs=outputs, chunk_size=2)
    assert_close(found, {name: J.flatten(1, 2)[:, index] for name, J in reference.param_jacobian(model, x).items()})
    v, u = randn(3, *x.shape), randn(3, *expected.shape[:-1])
    options = {"outputs": outputs, "chunk_size": 2}
    assert_close(backjac.jvp(model, x, v, **options), torch.einsum("n...i,vni->vn...", expected, v))
    assert_close(backjac.vjp(model, x, u, **options), torch.einsum("n...i,vn...->vni", expected, u))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outputs": [0, 4]}, IndexError, "index 4.*4 entries"),
        ({"outputs": [True, False]}, TypeError, "indices"),
        ({"outputs": [[0]]}, TypeError, "indices"),
        ({"outputs": 0.5}, TypeError, "indices"),
        ({"mode": "sideways"}, ValueError, "mode must be"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"batch_dim": "rows"}, TypeError, "batch_dim"),
        ({"batch_dim": 2}, BatchError, "no axis 2"),
    ],
)
def test_bad_options(options, error, message, model, x):
    with pytest.raises(error, match=message):
        backjac.input_jacobian(model, x, **options)


def test_bad_vectors(model, x):
    with pytest.raises(ValueError, match=r"\[6, 3\].*\[3\]"):
        backjac.jvp(model, x, x[0])
    with pytest.raises(ValueError, match=r"\[6, 2, 2\].*\[6, 3\]"):
        backjac.vjp(model, x, x)
    with pytest.raises(UnsupportedError, match="complex"):
        backjac.jvp(model, x, x * 1j)


def test_results_own_their_memory(x, randn):
    v = randn(6, 3)
    for product in (backjac.jvp, backjac.vjp):
        result = product(nn.Identity(), x, v)
        assert_close(result, v)
        assert result.data_ptr() != v.data_ptr()
    conv = nn.Conv2d(8, 8, 2).to(x, memory_format=torch.channels_last)
    results = [
        backjac.input_jacobian(conv, randn(2, 8, 2, 3)),
        *backjac.param_jacobian(conv, randn(2, 8, 2, 3)).values(),
    ]
    assert all(result.is_contiguous() and not result.requires_grad for result in results)


def test_chosen_parameters_may_be_frozen(model, x):
    expected = reference.param_jacobian(model, x)
    model[0].requires_grad_(False)
    assert list(backjac.param_jacobian(model, x)) == ["2.weight", "2.bias"]
    found = backjac.param_jacobian(model, x, params=["2.bias", model[0].weight])
    assert_close(found, {name: expected[name] for name in ("2.bias", "0.weight")})
    assert_close(backjac.param_jacobian(model.forward, x, params="0.bias"), {"0.bias": expected["0.bias"]})
    assert_close(backjac.param_jacobian(lambda x: model(x), x, params=model[0].bias), {"0": expected["0.bias"]})
    assert_close(backjac.param_jacobian(lambda x: model(x), x, params=dict(model.named_parameters())), expected)
    assert [p.requires_grad for p in model.parameters()] == [False, False, True, True]
    assert_close(backjac.input_jacobian(model.requires_grad_(False), x), reference.input_jacobian(model, x))


def test_bad_parameters(model, x):
    with pytest.raises(ValueError, match="no parameter 'head'"):
        backjac.param_jacobian(model, x, params=["head"])
    with pytest.raises(ValueError, match="same tensor"):
        backjac.param_jacobian(model, x, params={"a": model[0].bias, "b": model[0].bias})
    with pytest.raises(UnusedInputError, match="none of the parameters"):
        backjac.param_jacobian(Net(lambda m, x: m.core(x).detach(), core=model), x)
    for parameterless in (lambda x: x, model.requires_grad_(False)):
        with pytest.raises(ValueError, match="params="):
            backjac.param_jacobian(parameterless, x)


@pytest.mark.parametrize("function", ALL)
def test_further_arguments_and_structured_outputs(function, model, x, randn):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = model

        def forward(self, x, mask, *, wrap):
            return wrap(self.core(x * mask))

    mask = randn(6, 3)
    expected = function(Net(lambda m, x: m.core(x * mask), core=model), x)
    args = (None, mask) if function is backjac.ntk else (mask,)
    for wrap in [
        lambda y: (y, None),
        lambda y: {"scores": y},
        lambda y: {"hidden": 2 * y, "logits": y},
        lambda y: SimpleNamespace(hidden=2 * y, logits=y),
    ]:
        assert_close(function(Wrapper(), x, *args, wrap=wrap), expected)
    assert_close(function(functools.partial(Wrapper(), mask=mask), x, wrap=lambda y: y), expected)
    with pytest.raises(TypeError, match="tuple with 2 tensors"):
        function(Wrapper(), x, *args, wrap=lambda y: (y, y))


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, backjac.disable])
def test_any_mode_and_a_first_layer_in_place(function, context, model, x):
    expected, before = function(nn.Sequential(nn.ReLU(), model), x), x.clone()
    with context():
        x = x.clone()
        assert_close(function(nn.Sequential(nn.ReLU(inplace=True), model), x), expected)
    assert torch.equal(x, before)


@pytest.mark.parametrize("function", ALL)
def test_inputs_that_the_model_itself_made_count_as_constants(function, build, x):
    model = build(nn.Linear(3, 3), nn.Tanh())
    assert_close(function(model, model(x)), function(model, model(x).detach()))


@pytest.mark.parametrize("function", ALL)
def test_a_refusal_leaves_the_model_as_it_was(function, build, x):
    model = build(nn.Linear(3, 4), nn.BatchNorm1d(4))
    before, buffers = copy.deepcopy(model), list(model.buffers())
    with pytest.raises(CoupledSamplesError, match="BatchNorm in training mode"):
        function(model, x)
    assert_close(model.state_dict(), before.state_dict())
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))
    assert [vars(part).keys() for part in model.modules()] == [vars(part).keys() for part in before.modules()]
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_spectral_norm_in_training_does_not_advance(build, x):
    model = nn.utils.parametrizations.spectral_norm(build(nn.Linear(3, 4))[0])
    before = copy.deepcopy(model)
    kernel = backjac.ntk(model, x, tile_size=2)
    assert_close(model.state_dict(), before.state_dict())
    assert_close(kernel, reference.kernel(reference.param_jacobian(before, x)))


def test_a_cache_that_grew_is_kept(x):
    def forward(m, x):
        m.table = x.new_ones(x.shape[1])
        return x * m.table

    model = Net(forward)
    model.register_buffer("table", x.new_ones(1))
    backjac.input_jacobian(model, x)
    assert model.table.shape == (3,)


@pytest.mark.parametrize("function", ALL)
def test_refusals(function, model, x):
    with pytest.raises(CoupledSamplesError):
        function(Net(lambda m, x: m.core(x) - m.core(x).mean(0), core=model), x)
    with pytest.raises(BatchError, match="empty"):
        function(model, x[:0])
    with pytest.raises(BatchError, match="no axis 0"):
        function(Net(lambda m, x: m.core(x).sum(), core=model), x)
    with pytest.raises(UnsupportedError, match="complex"):
        function(Net(lambda m, x: m.core(x) * 1j, core=model), x)
    with pytest.raises(TypeError, match="Call a class first"):
        function(nn.Tanh, x)
    backjac.set_memory_limit(100)
    try:
        with pytest.raises(MemoryLimitError, match="fewer"):
            function(model, x)
    finally:
        backjac.set_memory_limit(None)


@pytest.mark.parametrize("function", BY_INPUT)
def test_inputs_without_a_derivative(function, model, x):
    with pytest.raises(UnsupportedError, match="embeddings"):
        function(model, x.long())
    with pytest.raises(UnusedInputError):
        function(lambda x: model(x.detach()), x)
    assert_close(function(lambda x: model(x.detach()), x, allow_unused=True), 0 * function(model, x))


def test_one_number_per_sample(build, randn):
    model, x = build(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 1), nn.Tanh(), nn.Flatten(0)), randn(4)
    expected = reference.input_jacobian(model, x)
    for mode in ("forward", "reverse"):
        assert_close(backjac.input_jacobian(model, x, mode=mode), expected)
    assert_close(backjac.jvp(model, x, x), expected * x)
    assert_close(backjac.vjp(model, x, x[None]), expected * x[None])
    assert_close(backjac.param_jacobian(model, x), reference.param_jacobian(model, x))
    assert backjac.ntk(model, x).shape == (4, 4, 1, 1)


@pytest.mark.parametrize("function", [backjac.input_jacobian, backjac.param_jacobian, backjac.ntk])
def test_samples_on_another_axis(function, build, randn):
    core, x = build(nn.GRU(2, 2))[0], randn(4, 4, 2)  # as many steps as samples
    options = {"tile_size": 2} if function is backjac.ntk else {}
    expected = function(Net(lambda m, x: m.core(x.transpose(0, 1))[0].transpose(0, 1), core=core), x)
    time_major, x = Net(lambda m, x: m.core(x)[0], core=core), x.transpose(0, 1)
    with pytest.raises(CoupledSamplesError, match="batch_dim"):
        function(time_major, x, **options)
    assert_close(function(time_major, x, batch_dim=1, **options), expected)
    mixed = Net(lambda m, x: m.core(x)[0].transpose(0, 1), core=core)
    assert_close(function(mixed, x, batch_dim=(1, 0), **options), expected)
    assert_close(function(backjac.extend(time_major, batch_dim=1), x, **options), expected)


@pytest.mark.parametrize("steps", [2, 4, 5])
def test_a_time_major_input_needs_no_batch_dim_if_the_output_has_a_row_for_each_sample(steps, build, randn):
    model, x = Net(lambda m, x: m.core(x)[0][-1], core=build(nn.GRU(2, 3))[0]), randn(steps, 4, 2)
    assert_close(backjac.param_jacobian(model, x), reference.param_jacobian(model, x))


@pytest.mark.parametrize("function", ALL)
def test_low_precision(function, model, x, device):
    expected = function(model, x)
    loose = {"check_dtype": False, "rtol": 0.05, "atol": 0.05}
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(function(model.float(), x.float()), expected, **loose)
    torch.testing.assert_close(function(model.bfloat16(), x.bfloat16()), expected, **loose)


@pytest.mark.parametrize("function", ALL)
def test_no_tensor_is_made_on_the_default_device(function, model, x):
    expected = function(model, x)
    with torch.device("meta"):
        found = function(model, x)
    assert_close(found, expected)


@pytest.mark.parametrize("function", ALL)
def test_progress(function, model, x, capsys):
    function(model, x, progress=True)
    assert function.__name__ in capsys.readouterr().err
