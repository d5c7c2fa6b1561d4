"""Every function that runs a model takes the same batches, gives the same errors, and leaves no trace."""

import collections
import copy
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.errors import BatchError, ModifiedValueError
from backjac.operators import GGN, Diagonal, Hessian
from test import reference
from test.operators import dense
from test.zoo import Net


@pytest.fixture
def case(device):
    return dense.small(device)


def jacobian(case):
    return reference.ggn_parts(case)[0].view(7, 4, -1)


def gradients(case):
    return reference.fisher_root(case) * 7**0.5


def variance(case):
    return jacobian(case).square() @ (reference.ggn_matrix(case).diag() + 1).reciprocal()


def predictive_variance(model, x, case):
    op = dense.build(Diagonal, case)
    return op.predictive_variance(model, x, 1.0, diagonal=True, params=case.model.parameters())


#: Each gives a result for ``(model, x, case)``, and has its oracle beside it.
USES = {
    "operator": (lambda m, x, c: dense.matrix(GGN(m, c.loss, (x, c.y), c.model.parameters())), reference.ggn_matrix),
    "influence": (
        lambda m, x, c: backjac.self_influence(m, c.loss, (x, c.y), params=c.model.parameters()),
        lambda c: gradients(c).square().sum(1),
    ),
    "jacobian": (
        lambda m, x, c: torch.cat(
            [j.flatten(2) for j in backjac.param_jacobian(m, x, params=c.model.parameters()).values()], 2
        ),
        jacobian,
    ),
    "kernel": (
        lambda m, x, c: backjac.ntk(m, x, params=c.model.parameters(), kind="trace", tile_size=2),
        lambda c: jacobian(c).flatten(1) @ jacobian(c).flatten(1).T,
    ),
    "variance": (predictive_variance, variance),
}
Pair = collections.namedtuple("Pair", "a b")
FORMS = {  # from two terms of x: the batch, and a function of it that gives x
    "tuple": (lambda a, b: (a, b), lambda net: lambda a, b: net(a + b)),
    "list, with a default": (lambda a, b: [a, b], lambda net: lambda a, b=0: net(a + b)),
    "dict": (lambda a, b: {"b": b, "a": a}, lambda net: lambda a, b=0, **_: net(a + b)),
    "dict, with a number first": (
        lambda a, b: {"scale": a.new_ones(()), "a": a, "b": b},
        lambda net: lambda a, b, scale: net(scale * (a + b)),
    ),
    "whole tuple": (lambda a, b: (a, b), lambda net: lambda pair: net(pair[0] + pair[1])),
    "whole named tuple": (Pair, lambda net: lambda pair: net(pair.a + pair.b)),
    "whole dict": (lambda a, b: {"a": a, "b": b}, lambda net: lambda batch: net(batch["a"] + batch["b"])),
    "wrapped tuple": (lambda a, b: ((a, b),), lambda net: lambda pair, mask=None: net(pair[0] + pair[1])),
    "changed in place": (lambda a, b: (a, b), lambda net: lambda a, b: net(a.add_(b))),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_batches(form, case):
    part, model = torch.randn_like(case.x), Net(None, net=case.model)
    x, model.forward = FORMS[form][0](case.x - part, part), FORMS[form][1](case.model)
    for use, oracle in USES.values():
        for each in model, model.forward:
            dense.close(use(each, x, case), oracle(case))
    assert max(backjac.verify(model, case.loss, x, case.y).values()) < 1e-12
    assert len(backjac.explain(model, x)) == 4


@pytest.mark.parametrize("use", USES)
def test_the_same_errors(use, case):
    calls = []

    def broken(a, b=None):
        calls.append(b)
        raise KeyError("of the model itself")

    with pytest.raises(KeyError, match="itself"):
        USES[use][0](broken, (case.x, case.x), case)
    assert len(calls) == 1
    with pytest.raises(TypeError, match="model must be a module or a function.*Call a class first"):
        USES[use][0](nn.Tanh, case.x, case)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'b'"):
        USES[use][0](lambda a, b: a, {"a": case.x}, case)
    with pytest.raises(BatchError, match="batch is empty"):
        USES[use][0](case.model, case.x[:0], case if use == "variance" else replace(case, y=case.y[:0]))
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.filterwarnings("error:.*global hooks")
@pytest.mark.parametrize("use", USES)
def test_a_function_may_call_a_compiled_module(use, case):
    compiled = torch.compile(case.model, backend="eager")
    dense.close(USES[use][0](lambda x: compiled(x), case.x, case), USES[use][1](case))


def test_a_model_is_verified_and_explained_in_inference_mode(case):
    with torch.inference_mode():
        x, y = case.x.clone(), case.y.clone()
        assert max(backjac.verify(case.model, case.loss, x, y).values()) < 1e-12
        assert len(backjac.explain(case.model, x)) == 4


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_module_keeps_its_buffers_however_a_function_reaches_it(use, checkpointed, case):
    hidden = SimpleNamespace(layers=[nn.Sequential(Counter().eval(), case.model)])
    buffer, state = hidden.layers[0][0].calls, torch.get_rng_state()

    def model(x):
        return checkpoint(hidden.layers[0], x, use_reentrant=False) if checkpointed else hidden.layers[0](x)

    dense.close(USES[use][0](model, case.x, case), USES[use][1](case))
    assert hidden.layers[0][0].calls is buffer and not buffer
    assert torch.equal(torch.get_rng_state(), state)


def test_modules_of_the_loss_are_spared_and_those_of_other_threads_left_alone(case):
    own, foreign = Counter(), Counter()

    def lossfunc(f, y):
        thread = threading.Thread(target=foreign, args=(f,))
        thread.start(), thread.join()
        return nn.CrossEntropyLoss()(own(f), y)

    dense.close(dense.matrix(GGN(case.model, lossfunc, dense.batches(case))), reference.ggn_matrix(case))
    assert not own.calls and foreign.calls


def test_an_operator_follows_a_module_that_a_function_reaches_through_an_object(case):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x))
    holder = SimpleNamespace(model=case.model)
    operator = Hessian(lambda x: holder.model(x), case.loss, (case.x, case.y), case.model.parameters())
    dense.matrix(operator)
    case.model.eval()
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))
    case.model[0].weight = copy.deepcopy(case.model[0].weight)
    with pytest.raises(ModifiedValueError, match="replaced"):
        dense.matrix(operator)


@pytest.mark.parametrize("size", [7, 4])
def test_an_operator_follows_the_settings_of_a_module(size, case):
    case.model[1] = nn.Softplus()
    operator = dense.build(Hessian, case, dense.batches(case, size))
    dense.matrix(operator)
    case.model[1].beta = 3.0
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))


def test_a_model_that_counts_its_calls_is_not_run_for_each_product(case):
    case.model.calls = 0
    case.model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    operator = dense.build(GGN, case)
    dense.matrix(operator)
    calls, matrix = case.model.calls, dense.matrix(operator)
    assert case.model.calls == calls
    dense.close(matrix, reference.ggn_matrix(case))


def test_the_second_of_two_dicts_is_never_dropped(case):
    model = Net(None, net=case.model)
    model.forward = lambda x, y: F.cross_entropy(model.net(x), y)
    first, second = ({"x": x, "y": y} for x, y in dense.batches(case, 4))
    for use in Hessian, backjac.self_influence:
        with pytest.raises(ValueError, match="If they are two batches"):
            use(model, lambda loss, _: loss, (first, second), reduction="mean")
    operator = Hessian(model, lambda loss, _: loss, [(first, None), (second, None)], reduction="mean")
    dense.close(dense.matrix(operator), reference.hessian_matrix(case))
