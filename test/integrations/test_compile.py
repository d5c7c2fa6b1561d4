"""Compiled models run eagerly when their graph is needed, and only then."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.debugging import aot_eager

import backjac
from backjac import extensions as E
from backjac.errors import BackjacError
from backjac.optim import KFAC, DiagonalNewton, HessianFree, LevenbergMarquardt
from test import reference
from test.optim.training import batch, flat, mlp, train

every_way = pytest.mark.parametrize("way", ["wrapper", "in place", "block"])


class Counter:
    """A backend that counts its compilations, and the calls of what it compiled."""

    def __init__(self, backend=lambda graph, _: graph):
        torch.compiler.reset()
        self.backend, self.compilations, self.calls = backend, 0, 0

    def __call__(self, graph, inputs):
        self.compilations += 1
        compiled = self.backend(graph, inputs)

        def call(*arguments):
            self.calls += 1
            return compiled(*arguments)

        return call


class Block(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def build(device):
    first, activation, last = mlp(device)
    return Block(torch.nn.Sequential(Block(torch.nn.Sequential(first, activation)), last))


def compiled(model, way, backend):
    if way == "wrapper":
        return torch.compile(model, backend=backend, fullgraph=True)
    (model if way == "in place" else model.inner[0]).compile(backend=backend)
    return model


@every_way
def test_extract_gives_every_quantity_and_other_passes_stay_compiled(way, device):
    model, twin, counter, (x, y) = (
        backjac.extend(build(device)),
        backjac.extend(build(device)),
        Counter(aot_eager),
        batch(device),
    )
    call, asked = compiled(model, way, counter), (E.BatchGrad(), E.DiagGGNExact(), E.DiagHessian(), E.KFLR())
    for _ in range(2):
        F.cross_entropy(call(x), y).backward()
        for forward in (call, twin):
            with backjac.extract(*asked):
                F.cross_entropy(forward(x), y).backward()
    assert (counter.compilations, counter.calls) == (1, 2)
    for found, expected in zip(model.parameters(), twin.parameters()):
        for name in (extension.attribute for extension in asked):
            torch.testing.assert_close(getattr(found, name), getattr(expected, name))

    model.zero_grad()
    loss = F.cross_entropy(call(x), y)
    with pytest.raises(BackjacError, match=r"torch\.compile.*inside the extract block"), backjac.extract(*asked):
        loss.backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("make", "way", "in_closure"),
    [(KFAC, "wrapper", True), (KFAC, "block", False), (DiagonalNewton, "in place", False)],
)
def test_only_the_steps_that_measure_run_eagerly(make, way, in_closure, device):
    model, twin, counter = build(device), build(device), Counter()
    call, optimizer, eager, due = compiled(model, way, counter), make(model), [], []
    for step in range(14):
        x, y = batch(device, seed=step)

        def closure(x=x, y=y):
            model.zero_grad()
            F.cross_entropy(call(x), y).backward()

        before = counter.calls
        with torch.no_grad():
            call(x)
        assert counter.calls == before + 1
        due.append(optimizer._curvature.is_due())
        optimizer.step(closure if in_closure else closure())
        eager.append(counter.calls == before + 1)
    assert eager == due and not all(due) and counter.compilations == 2
    torch.testing.assert_close(flat(model), train(twin, make(twin), range(14)))

    optimizer.close()
    call(x)
    assert counter.calls == 14 + due.count(False) + 1


@pytest.mark.parametrize("make", [KFAC, HessianFree, lambda model: LevenbergMarquardt(model.parameters())])
def test_closures_that_are_tried_run_eagerly(make, device):
    def result(way):
        model, x = build(device), batch(device)[0]
        call, optimizer = compiled(model, way, Counter(aot_eager)) if way else model, make(model)
        for _ in range(2):
            optimizer.step(lambda: (call(x) - x[:, :3]).square().sum())
        return flat(model)

    torch.testing.assert_close(result("block"), result(None))


def test_operators_and_jacobians_run_a_compiled_model(device):
    def results(way):
        model, (x, y) = build(device), batch(device)
        call = compiled(model, way, Counter(aot_eager)) if way else model
        return backjac.operators.GGN(call, F.cross_entropy, (x, y)).trace(), backjac.ntk(call, x)

    torch.testing.assert_close([results("block"), results("wrapper")], [results(None)] * 2)


def test_the_users_stance_holds_outside_the_block(device):
    model, counter, (x, y) = backjac.extend(build(device)), Counter(), batch(device)
    call = compiled(model, "wrapper", counter)
    with torch.compiler.set_stance("fail_on_recompile"):
        with backjac.extract(E.BatchL2Grad()):
            F.cross_entropy(call(x), y).backward()
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            call(x)
    call(x)
    assert counter.calls == 1


@every_way
def test_samples_are_followed_through_a_compiled_model(way, device):
    model, (x, _) = build(device), batch(device)
    model.inner[0].requires_grad_(False)
    x = x[: len(x) // 2 * 2].unflatten(0, (-1, 2))
    model.register_forward_hook(lambda _, args, out: out.transpose(0, 1))
    (expected,) = reference.gradients([model(row[None]).sin().sum() for row in x], model.inner[1].bias)
    run = compiled(backjac.extend(model), way, Counter())
    run(x).sum().backward()  # a plain pass, in which compiled code may meet the mode that watches
    with backjac.extract(E.BatchGrad()):
        run(x).sin().sum().backward()
    torch.testing.assert_close(model.inner[1].bias.grad_batch, expected)
