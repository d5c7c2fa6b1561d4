"""Which parameters an operator covers, that it leaves no trace on the model, and that it is never stale."""

import collections
import copy
import dataclasses
import functools
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backjac
from backjac._fingerprint import Fingerprint
from backjac.errors import CoupledSamplesError, ModifiedValueError, UnsupportedError
from backjac.model.named_values import NamedValues
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense
from test.zoo import Net
from test.zoo.graphs import OpaqueCube

KINDS = [GGN, Hessian, Fisher, Kronecker, Diagonal]


@pytest.fixture
def case(device):
    return dense.small(device)


@pytest.mark.parametrize("kind", [GGN, Hessian, Fisher, Diagonal])
def test_chosen_parameters_keep_their_order(kind, case):
    index = torch.tensor([*range(40, 44), *range(15)])
    operator = dense.build(kind, case, params=["2.bias", case.model[0].weight])
    assert list(operator.shapes) == ["2.bias", "0.weight"]
    whole = dense.matrix(dense.build(kind, case))
    dense.close(dense.matrix(operator), whole[index][:, index])
    dense.close(operator.diagonal(), whole.diagonal()[index])


def test_a_function_of_plain_tensors(case):
    w, b, v, c = params = [p.detach().clone().requires_grad_() for p in case.model.parameters()]
    operator = GGN(lambda x: F.linear(F.linear(x, w, b).tanh(), v, c), case.loss, dense.batches(case), params)
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))
    dense.close(operator.diagonal(), reference.ggn_matrix(case).diagonal())


def test_an_extended_model_keeps_its_sample_axis(case):
    expected = reference.fisher_matrix(case)
    model = backjac.extend(Net(lambda m, x: m.net(x).T, net=case.model), batch_dim=1)
    dense.close(
        dense.matrix(Fisher(model, lambda f, y: case.loss(f.T, y), (case.x, case.y), reduction="mean")), expected
    )


def test_coupled_samples(case, monkeypatch):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x))
    for kind, exact in (
        (GGN, reference.ggn_matrix),
        (Hessian, reference.hessian_matrix),
        (Fisher, reference.fisher_matrix),
    ):
        operator, expected = dense.build(kind, case), exact(case)
        dense.close(dense.matrix(operator), expected)
        dense.close(operator.diagonal(), expected.diagonal())
    assert dense.build(Kronecker, case).trace() > 0
    monkeypatch.setattr("backjac.operators.iterative.AFFORDABLE_COLUMNS", 10)
    for refused in (operator.diagonal, lambda: dense.build(Kronecker, case, ekfac=True)):
        with pytest.raises(CoupledSamplesError):
            refused()


@pytest.mark.parametrize("kind", [GGN, Hessian, Fisher, Kronecker])
def test_nothing_is_left_behind(kind, case):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x))
    case.model = Net(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=case.model)
    case.loss(case.model(case.x), case.y).backward()
    before, random = copy.deepcopy(case.model.state_dict()), torch.get_rng_state()
    grads, buffers = [p.grad.clone() for p in case.model.parameters()], list(case.model.buffers())
    with torch.no_grad():
        operator = dense.build(kind, case)
        operator.solve(operator @ grads, 10.0)
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in case.model.parameters()], grads, rtol=0, atol=0)
    assert all(new is old for new, old in zip(case.model.buffers(), buffers))
    assert torch.equal(torch.get_rng_state(), random)
    assert not any(module._forward_hooks for module in case.model.modules())


@pytest.mark.parametrize("kind", [GGN, Hessian, Fisher])
def test_one_batch_takes_no_new_forward_pass(kind, case):
    operator, calls = dense.build(kind, case), []
    vector = dense.matrix(operator)[0]
    case.model.register_forward_hook(lambda *_: calls.append(1))
    operator.solve(operator @ vector, 1.0)
    assert not calls


def test_a_repeated_product_makes_few_calls_beside_its_sweeps(case, monkeypatch):
    case.model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(20)), case.model).to(case.x).eval()
    operator, vector = dense.build(GGN, case), [torch.ones_like(p) for p in case.model.parameters()]
    for _ in range(2):
        operator @ vector
    monkeypatch.setattr("backjac.operators.matrix_free._Batch.__call__", lambda _, stacks: stacks)
    with torch.profiler.profile() as profile:
        operator @ vector
    assert sum(event.cpu_parent is None for event in profile.events()) < 3 * len(case.model.state_dict())


CHANGES = {
    "in place": lambda c: c.model[0].weight.mul_(2),
    "one entry, through .data": lambda c: c.model[0].weight.data[0, 0].add_(1e-3),
    "new .data": lambda c: setattr(c.model[0].bias, "data", c.model[0].bias + 1),
    "buffer": lambda c: c.model[1].running_mean.add_(1),
    "layer": lambda c: c.model.__setitem__(2, nn.Sigmoid()),
    "mode": lambda c: c.model.train(),
    "loss": lambda c: setattr(c.loss, "reduction", "sum"),
    "input": lambda c: c.x.mul_(2),
    "labels": lambda c: c.y.copy_((c.y + 1) % 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, case):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x).eval())
    operator = dense.build(Hessian, case)
    dense.matrix(operator)
    with torch.no_grad():
        CHANGES[change](case)
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))


@pytest.mark.parametrize("small", [0, 1 << 14])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change", [torch.neg, lambda w: w * 2, lambda w: w.flip(0), lambda w: w.flip(1)])
def test_a_change_that_keeps_the_sum_of_the_bits_is_followed(change, dtype, small, device, monkeypatch):
    monkeypatch.setattr("backjac._fingerprint._SMALL", small)
    case = dense.small(device, hidden=1024)
    model = copy.deepcopy(case.model).to(dtype)
    operator = Hessian(model, case.loss, (case.x.to(dtype), case.y))
    vector = case.x.new_empty(operator.shape[0], 1).normal_()
    operator @ vector
    for weight in (model[2].weight, case.model[2].weight):
        weight.data.copy_(change(weight.data))
    dense.close((operator @ vector).double(), reference.hessian_times(case, vector), 1000 * torch.finfo(dtype).eps)


LARGE = {
    "vector": lambda: torch.randn(1 << 15),
    "narrow": lambda: torch.randn(1 << 14, 3),
    "transposed": lambda: torch.randn(256, 128).T,
    "bfloat16": lambda: torch.randn(256, 128).bfloat16(),
    "complex": lambda: torch.randn(256, 128, dtype=torch.complex64),
    "integer": lambda: torch.randint(100, (256, 128)),
    "sparse": lambda: torch.randn(256, 128).to_sparse(),
}


@pytest.mark.parametrize("change", [torch.neg, lambda w: w * 2, lambda w: w.flip(0), lambda w: w.roll(1, -1)])
@pytest.mark.parametrize("kind", LARGE)
def test_a_change_without_a_version_shows_in_any_large_tensor(kind, change):
    fingerprint = Fingerprint([tensor := LARGE[kind](), torch.empty(0)])
    assert fingerprint.holds()
    values = (tensor.values() if tensor.is_sparse else tensor).data
    values.copy_(change(values))
    assert not fingerprint.holds()


@pytest.mark.parametrize("wrap", [functools.partial, lambda model: lambda x: model(x)])
def test_a_module_behind_a_function_is_spared_and_watched(wrap, case):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x))
    operator = Hessian(wrap(case.model), case.loss, (case.x, case.y), dict(case.model.named_parameters()))
    dense.matrix(operator)
    assert case.model[1].num_batches_tracked == 0
    case.model.eval()
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))


def test_a_tied_parameter_has_both_its_names(case):
    case.model.extend([nn.Linear(4, 4).to(case.x), nn.Linear(4, 4).to(case.x)])
    case.model[4].bias = case.model[2].bias
    dense.close(dense.matrix(dense.build(GGN, case, params="4.bias")), reference.ggn_matrix(case)[40:44, 40:44])
    assert list(dense.build(GGN, case, params=case.model[0].named_parameters()).shapes) == ["weight", "bias"]


def test_a_change_outside_the_model_is_followed(case):
    temperature = case.x.new_ones(()).requires_grad_()
    case.loss = lambda f, y: F.cross_entropy(f / temperature, y)
    operator = dense.build(Hessian, case)
    dense.matrix(operator)
    temperature.data.mul_(2)
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))


TEMPERATURE = 1.0


class Tempered(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def forward(self, logits):
        return logits / (TEMPERATURE * self.settings.of_module)


def tempered(logits, settings):
    return logits / settings.passed_on


NAMED = {
    "global of a module": lambda s, patch: patch.setitem(globals(), "TEMPERATURE", 2.0),
    "setting of a module": lambda s, patch: setattr(s, "of_module", 2.0),
    "setting that is passed on": lambda s, patch: setattr(s, "passed_on", 2.0),
    "item": lambda s, patch: s.table.update(scale=2.0),
    "tensor in place": lambda s, patch: s.weights[0].mul_(3),
    "through .data": lambda s, patch: s.weights.data[0].mul_(3),
    "new tensor": lambda s, patch: setattr(s, "weights", s.weights + torch.arange(4).to(s.weights)),
    "weight of a penalty that is zero": lambda s, patch: setattr(s, "strength", 5.0),
}


@pytest.mark.parametrize("size", [3, 7])
@pytest.mark.parametrize("change", NAMED)
def test_a_change_to_what_the_code_names_is_followed(change, size, case, monkeypatch):
    settings = SimpleNamespace(of_module=1.0, passed_on=1.0, strength=1.0, table={"scale": 1.0})
    settings.weights, bias = case.x.new_ones(4), case.model.append(Tempered(settings))[0].bias

    def loss(f, y):
        drift = settings.strength * (bias - bias.detach()).square().sum()
        return F.cross_entropy(settings.table["scale"] * tempered(f, settings) * settings.weights, y) + drift

    case.loss = loss
    operator = dense.build(Hessian, case, dense.batches(case, size), reduction="mean")
    before = dense.matrix(operator)
    NAMED[change](settings, monkeypatch)
    dense.close(after := dense.matrix(operator), reference.hessian_matrix(case))
    assert not torch.allclose(before, after)


@dataclasses.dataclass(slots=True)
class Weighted:
    settings: object

    @property
    def weight(self):
        return self.settings.inner["weight"][0]

    def __call__(self, f, y):
        return self.weight * F.cross_entropy(f, y)


@pytest.mark.parametrize("holder", [list, collections.deque, np.array])
def test_a_change_behind_a_loss_object_is_followed(holder, case):
    weight = holder([1.0])
    case.loss = Weighted(SimpleNamespace(inner=collections.UserDict(weight=weight), gone=weakref.proxy(Tempered(0))))
    operator = dense.build(GGN, case)
    dense.matrix(operator)
    weight[0] = 3.0
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))


def test_a_change_to_a_variable_of_a_function_or_a_likelihood_is_followed(case):
    scale = noise = 1.0
    arguments = lambda x: scale * case.model(x), case.loss, (case.x, case.y), case.model.parameters()
    operator = Fisher(*arguments, likelihood=lambda f: torch.distributions.Normal(f, noise))
    before = dense.matrix(operator)
    scale = 3.0
    dense.close(dense.matrix(operator), 9 * before)
    noise = 6.0
    dense.close(dense.matrix(operator), before / 4)


def test_a_data_set_that_the_loss_names_is_not_gone_through():
    train = [{"input_ids": list(range(500))} for _ in range(1000)]
    assert len(NamedValues([lambda: len(train)])._objects) < 5 * len(train)


def test_a_loss_that_counts_its_calls_keeps_its_graph(case):
    calls, meter = [], torch.zeros(())
    case.loss = lambda f, y: calls.append(meter.add_(1)) or F.cross_entropy(f, y)
    operator = dense.build(GGN, case)
    vector, count = dense.matrix(operator)[0], len(calls)
    operator.solve(operator @ vector, 1.0)
    assert len(calls) == count


@pytest.mark.parametrize("kind", [GGN, Kronecker])
def test_autocast_counts_only_when_the_operator_is_built(kind, case):
    case.model, case.x = case.model.float(), case.x.float()
    vector, autocast = case.x.new_ones(44), torch.autocast(case.x.device.type, torch.bfloat16)
    plain = dense.build(kind, case, dense.batches(case, 4))
    with autocast:
        mixed = dense.build(kind, case, dense.batches(case, 4))
        inside = [plain.solve(vector, 1.0), mixed @ vector]
    torch.testing.assert_close(inside, [plain.solve(vector, 1.0), mixed @ vector], rtol=0, atol=0)
    assert not torch.equal(mixed @ vector, plain @ vector)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_compiled_model(case):
    operator = GGN(torch.compile(case.model, backend="aot_eager"), case.loss, (case.x, case.y))
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model(case):
    operator = GGN(torch.jit.script(case.model), case.loss, (case.x, case.y))
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))


def test_a_change_is_followed_over_batches(case):
    operator = dense.build(GGN, case, dense.batches(case))
    case.model[0].weight.data.mul_(2)
    dense.close(operator.diagonal(), reference.ggn_matrix(case).diagonal())


def test_a_replaced_parameter_is_refused(case):
    operator = dense.build(GGN, case)
    case.model[0].weight = nn.Parameter(case.model[0].weight.detach())
    with pytest.raises(ModifiedValueError, match="replaced"):
        dense.matrix(operator)


@pytest.mark.parametrize("kind", [Kronecker, Diagonal])
def test_a_stored_operator_lets_go_of_the_model(kind, case):
    operator, model = dense.build(kind, case), weakref.ref(case.model)
    expected, case.model = dense.matrix(operator), None
    gc.collect()
    assert model() is None
    assert torch.equal(dense.matrix(operator), expected)


def test_a_hidden_second_derivative_is_refused(case):

    case.model = Net(lambda m, x: OpaqueCube.apply(m.net(x)), net=case.model)
    for kind in (GGN, Hessian):
        with pytest.raises(UnsupportedError):
            dense.matrix(dense.build(kind, case))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precision(kind, dtype, case):
    options = {"kind": "ggn"} if kind is Kronecker else {}
    expected = dense.matrix(dense.build(kind, case, **options))
    case.model, case.x = case.model.to(dtype), case.x.to(dtype)
    found = dense.matrix(dense.build(kind, case, dense.batches(case), **options))
    assert found.dtype == torch.float32
    dense.close(found.double(), expected, 10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("params", "match"),
    [
        (["1.weight"], "no parameter '1.weight'"),
        ([torch.ones(2, requires_grad=True)], "Item 0 of params"),
        (["0.weight", "0.weight"], "twice"),
        ("2.bias", "is frozen"),
        ([], "no parameters to differentiate by"),
    ],
)
def test_bad_parameters(params, match, case):
    case.model[2].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=match):
        dense.build(GGN, case, params=params)


def test_bad_losses(case):
    data = case.x, case.y
    with pytest.raises(TypeError, match="lossfunc must be"):
        GGN(case.model, nn.CrossEntropyLoss, data)
    with pytest.raises(ValueError, match="must be one number"):
        GGN(case.model, nn.CrossEntropyLoss(reduction="none"), data)
    with pytest.raises(ValueError, match="no autograd graph"):
        GGN(case.model, lambda f, y: f.detach().sum(), data)
