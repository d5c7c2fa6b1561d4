"""A pass that replays what an earlier one compiled gives what a fresh one gives, and what autograd gives."""

import concurrent.futures
import contextlib
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac._torch import graph as _torch
from backjac.derivatives import Derivatives
from backjac.derivatives.registry import RULES
from backjac.engine.graph import structure, sweep, trace
from backjac.engine.graph.cache import GraphCache
from backjac.engine.ops import Op
from backjac.engine.samples import planner
from backjac.errors import CoupledSamplesError, ModifiedValueError
from backjac.extensions import BatchGrad, DiagGGNExact
from test import reference
from test.checks import assert_batch_grad, assert_refused, mlp, shares_of, stored
from test.models.test_random_graphs import check
from test.zoo import CASES, FLOAT32_INSIDE, Net

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")


@pytest.fixture(autouse=True)
def _empty_caches():
    trace.WIRINGS.clear()
    trace.SIZES.clear()
    structure.FORMS.clear()


@pytest.fixture(autouse=True)
def _cached_decisions_read_only_the_settings_in_the_key(monkeypatch):
    deciding, option = [], _torch.option

    def checked_option(node, name, *default):
        for step in (step for step in deciding.copy() if step.node is node):
            is_recorded = hasattr(type(node), f"_saved_{name}")
            has_own_key = step.op.settings_reader.__func__ is not Op.settings_reader.__func__
            assert name in step.op.settings or has_own_key or not is_recorded, f"{step.kind} reads {name}"
        return option(node, name, *default)

    def watched(decide):
        def watching(step, *args):
            deciding.append(step)
            try:
                return decide(step, *args)
            finally:
                deciding.remove(step)

        return watching

    for name, module in list(sys.modules.items()):
        if name.startswith("backjac.") and vars(module).get("option") is option:
            monkeypatch.setattr(module, "option", checked_option)
    monkeypatch.setattr(planner, "route_by_rule", watched(planner.route_by_rule))
    monkeypatch.setattr(sweep, "choose_operation", watched(sweep.choose_operation))


@pytest.fixture
def planned(monkeypatch):
    """One entry for each time that a plan was worked out step by step."""
    calls, planned = [], planner.Planner.planned
    monkeypatch.setattr(planner.Planner, "planned", lambda self: calls.append(None) or planned(self))
    return calls


def assert_right(model, *inputs):
    assert_batch_grad(model, model(*inputs).flatten(1).sin().sum(1))


@pytest.mark.parametrize("name", [name for name in CASES if name != "graph/checkpoint_reentrant"])
def test_zoo_with_new_values(name, device):
    earlier, case = CASES[name]().to(device), CASES[name]().to(device)
    with torch.no_grad():
        for parameter in earlier.model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for each in earlier, case:
        loss = each.loss(backjac.extend(each.model)(each.x), each.y)
        with backjac.extract(BatchGrad()):
            loss.backward()
    tolerance = 1e-5 if name in FLOAT32_INSIDE else 1e-10
    expected = reference.batch_grad(CASES[name]())
    torch.testing.assert_close(stored(case.model), expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_graphs_with_new_values_and_sizes(seed, device):
    for values, samples in enumerate([2, 2, 3, 2]):
        with contextlib.suppress(*[CoupledSamplesError] * (seed % 2)):
            check(seed, samples, seed % 2 == 1, device, values)


class Blocks(nn.Module):
    """For ``[N, T, 3]``: alike layers, a time-major stretch, and parameters that are sliced and broadcast."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.positions, self.scale = nn.Parameter(torch.randn(9, 3)), nn.Parameter(torch.randn(1, 1, 3))

    def forward(self, x):
        h = x + self.positions[: x.shape[1]]
        for first, second in self.layers[:2], self.layers[2:]:
            h = (h @ first(h).mT).softmax(-1) @ h * self.scale
            h = h + second(h.transpose(0, 1)).tanh().transpose(0, 1) + h.mean(1, keepdim=True)
        return h


def test_a_new_size_takes_over_the_plan(planned, device):
    model = backjac.extend(Blocks().to(device, torch.float64))
    for samples, length in (5, 7), (5, 7), (2, 7), (7, 4), (5, 8):
        assert_right(model, torch.randn(samples, length, 3).to(device, torch.float64))
    assert len(planned) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_sizes_that_are_one_or_equal_by_chance(order, device):
    model = backjac.extend(Blocks().to(device, torch.float64))
    for samples, length in [(2, 5), (3, 3), (4, 4), (2, 2), (1, 5), (1, 3), (5, 1), (3, 1), (1, 1), (2, 9)][::order]:
        assert_right(model, torch.randn(samples, length, 3).to(device, torch.float64))


@pytest.mark.parametrize(
    "operation",
    [
        lambda h: h.view(-1, 4).cumsum(1).view_as(h),
        lambda h: h.view(2, -1, 2).transpose(1, 2).softmax(1).transpose(1, 2).reshape(-1, 4).softmax(1).view_as(h),
        lambda h: F.layer_norm(h.view(-1, 4), [4]).view_as(h),
    ],
)
def test_a_size_that_comes_to_couple_the_samples(operation, device):
    model = backjac.extend(Net(lambda m, x: operation(m.layer(x)), layer=nn.Linear(3, 1)).to(device, torch.float64))
    for length in 8, 12, 6, 16, 10:
        with pytest.raises(CoupledSamplesError) if length % 4 else contextlib.nullcontext():
            assert_right(model, torch.randn(2, length, 3).to(device, torch.float64))


def test_a_size_that_comes_to_move_the_samples_to_another_axis(device):
    def forward(m, x):
        h = m.first(x.transpose(0, 1)).reshape(-1, 6, 2)
        return m.second(h.tanh()).view(-1, len(x), 2).transpose(0, 1)

    model = backjac.extend(Net(forward, first=nn.Linear(3, 2), second=nn.Linear(2, 2)).to(device, torch.float64))
    for samples, length in (6, 5), (3, 8), (12, 5), (4, 9), (2, 15), (6, 7):
        assert_right(model, torch.randn(samples, length, 3).to(device, torch.float64))


def test_a_new_size_finds_its_wiring(device):
    model, x, _ = mlp(device)
    assert_right(model, x)
    steps = trace.WIRINGS.steps
    assert_right(model, x[:3])
    assert trace.WIRINGS.steps == steps > 0


def test_new_routing_with_the_same_sizes(device):
    def forward(m, x, order):
        return m.second(m.first(x)[order])[order.argsort()]

    model = backjac.extend(Net(forward, first=nn.Linear(3, 4), second=nn.Linear(4, 2)).to(device, torch.float64))
    for order in [0, 1, 2, 3], [2, 0, 3, 1], [3, 2, 1, 0]:
        assert_right(model, torch.randn(4, 3).to(device, torch.float64), torch.tensor(order, device=device))


def test_indices_that_come_to_couple_the_samples(device):
    model = Net(lambda m, x, rows: (h := m.layer(x)) * h[rows], layer=nn.Linear(3, 3)).to(device, torch.float64)
    x = torch.randn(3, 3).to(device, torch.float64)
    assert_right(backjac.extend(model), x, torch.arange(3, device=device))
    with pytest.raises(CoupledSamplesError):
        assert_right(model, x, torch.arange(3, device=device).roll(1))


@pytest.mark.parametrize(
    "operation",
    [torch.softmax, torch.cumsum, lambda h, dim: h.roll(1, dim) * h, lambda h, dim: h.transpose(dim, 2) * h],
)
def test_a_setting_that_comes_to_couple_the_samples(operation, device):
    model = Net(lambda m, x, dim: operation(m.layer(x), dim), layer=nn.Linear(3, 3)).to(device, torch.float64)
    x = torch.randn(3, 3, 3).to(device, torch.float64)
    assert_right(backjac.extend(model), x, 1)
    with pytest.raises(CoupledSamplesError):
        assert_right(model, x, 0)


def test_steps_of_one_graph_that_differ_only_in_a_setting(device):
    def forward(m, x):
        return sum(m.layer(x).cumsum(dim).sin() for dim in m.dims)

    model = backjac.extend(Net(forward, layer=nn.Linear(3, 3)).to(device, torch.float64))
    x = torch.randn(3, 3, 3).to(device, torch.float64)
    for model.dims in (0, 1), (1, 0):
        with pytest.raises(CoupledSamplesError):
            assert_right(model, x)


def test_one_graph_with_its_samples_on_either_axis(device):
    x = torch.randn(3, 3, 3).to(device, torch.float64)
    for axis in 0, 1:
        model = Net(lambda m, x: m.layer(x).tanh(), layer=nn.Linear(3, 3)).to(device, torch.float64)
        output = backjac.extend(model, batch_dim=axis)(x)
        assert_batch_grad(model, output.sin().sum((1 - axis, 2)))


def test_a_plan_that_lets_coupled_samples_pass_serves_no_quantity_that_refuses_them(device):
    model, x, y = mlp(device, nn.BatchNorm1d(6))
    loss = F.cross_entropy(model(x), y)
    with pytest.raises(CoupledSamplesError), backjac.extract(BatchGrad(), debug=True):  # whose table lets them pass
        loss.backward()


def test_a_constant_that_comes_to_be_the_batch(device):
    model = Net(lambda m, x, c: x * m.layer(c).sum(0), layer=nn.Linear(3, 3)).to(device, torch.float64)
    x, constant = torch.randn(2, 4, 3).to(device, torch.float64)
    model.constant = constant
    wrapper = backjac.extend(Net(lambda m, x: m.inner(x, m.inner.constant), inner=model))
    assert_right(wrapper, x)
    model.constant = x
    with pytest.raises(CoupledSamplesError):
        assert_right(wrapper, x)


def test_train_and_eval(device):
    model, x, _ = mlp(device, nn.BatchNorm1d(6), nn.Dropout(0.5))
    assert_right(model.eval(), x)
    model[1].train()
    with pytest.raises(CoupledSamplesError, match="BatchNorm"):
        assert_right(model, x)
    model.train()[1].eval()
    for _ in range(2):
        assert_right(model, x)


def test_freezing(device):
    model, x, _ = mlp(device)
    for parameter in [*model.parameters()] * 2:
        assert_right(model, x)
        parameter.requires_grad_(not parameter.requires_grad or parameter is model[2].bias)


def test_a_change_in_place_is_noticed_in_every_pass(device):
    model, x, y = mlp(device)
    with backjac.extract(DiagGGNExact()):
        F.cross_entropy(model(x), y).backward()
    other = mlp(device)[0]
    loss = F.cross_entropy(other(x), y)
    x.mul_(2)
    assert_refused(other, loss, ModifiedValueError, "changed in place", DiagGGNExact())


def test_a_newly_registered_layer(device):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(6))

        def forward(self, x):
            return x + self.bias

    columns = []

    class ShiftDerivatives(Derivatives):
        def jac_mat_prod(self, mat):
            return mat

        def jac_t_mat_prod(self, mat):
            return mat

        def bias_jac_t_mat_prod(self, mat, sum_batch=True):
            columns.append(len(mat))
            return mat.sum(1) if sum_batch else mat

    model, x, _ = mlp(device, Shift())
    assert_right(model, x)
    backjac.register(Shift)(ShiftDerivatives)
    try:
        assert not columns
        assert_right(backjac.extend(model), x)
        assert columns == [1]
    finally:
        del RULES[Shift]


def test_two_threads(device):
    def work(model, x, y):
        for samples in [5, 3, 4, 5] * 3:
            assert_batch_grad(model, shares_of(model(x[:samples]), y[:samples]))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(work, *mlp(device)) for _ in range(2)]:
            future.result()


def test_nothing_is_kept_alive(device):
    def run():
        held = torch.ones((), device=device)

        class Twice(torch.autograd.Function):
            forward = backward = staticmethod(lambda _, x: x * (1 + held))

        model, x, y = mlp(device, Net(lambda m, x: Twice.apply(x)), nn.LayerNorm(6))
        output = model(x)
        with backjac.extract(BatchGrad(), DiagGGNExact()):
            F.cross_entropy(output, y).backward(retain_graph=True)
        return [weakref.ref(each) for each in (model, x, output, held, *model.parameters())]

    references = run()
    for _ in range(2):  # a class dies one collection after its instances
        gc.collect()
    assert trace.SIZES.steps > 0 and [reference() for reference in references] == [None] * len(references)


def test_the_cache_is_bounded_and_drops_the_least_recently_used():
    cache, made = GraphCache(capacity=30), []
    for key in "abacab":
        cache.get((key,), 14, lambda key=key: made.append(key))
        assert cache.steps <= 30
    assert made == list("abcb")
