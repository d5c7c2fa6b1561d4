"""Modes, transforms, modules, loaders and the scaler. The tests of compiled and sharded models cover those two."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from backjac import _torch
from backjac._torch import runtime


def test_a_mode_that_two_hooks_open_and_close_sees_one_node(device):
    class Seeing(runtime.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, _torch.in_backward()))
            return func(*args, **(kwargs or {}))

    seen, mode = [], Seeing()
    negated = torch.ones(2, device=device, requires_grad=True).sin().neg()
    negated.grad_fn.register_prehook(lambda _: mode.push())
    negated.grad_fn.register_hook(lambda *_: mode.pop())
    negated.sum().backward()
    assert seen == [(torch.ops.aten.neg.default, True)] and not _torch.in_backward()


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda f, x: f(x), (False, False)),
        (lambda f, x: torch.vmap(f)(x), (True, False)),
        (lambda f, x: torch.func.jacrev(f)(x), (True, False)),
        (lambda f, x: checkpoint(f, x, use_reentrant=False), (False, True)),
    ],
)
def test_what_runs_the_forward_pass(run, expected):
    seen = []
    run(lambda x: seen.append((runtime.is_transformed(), runtime.saves_through_hooks())) or x.sin(), torch.ones(2))
    assert seen == [expected]


def test_the_parts_of_a_module():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
    model.register_module("absent", None)
    assert runtime.children(model) == list(model.children())
    assert set(runtime.own_tensors(model.modules())) == {*model.parameters(), *model.buffers()}
    assert runtime.is_loss_module(nn.NLLLoss()) and not runtime.is_loss_module(model)


def test_the_order_of_forward_hooks():
    module, order = nn.Identity(), []
    first, second = lambda *_: order.append(1), lambda *_: order.append(2)
    handle, _ = module.register_forward_hook(first), module.register_forward_hook(second)
    runtime.run_hook_last(module, handle)
    module(0)
    assert order == [2, 1] and runtime.forward_hooks(module) == [second, first]


def test_a_loader_and_its_iterator_show_their_sampler():
    loader = DataLoader(range(4), batch_size=2, shuffle=True)
    assert loader.sampler in runtime.samplers(loader) and loader.sampler in runtime.samplers(iter(loader))


def test_a_scaler_tells_an_optimizer_that_unscales_itself():
    class Noting(runtime.UnscalesItself, torch.optim.SGD):
        def step(self):
            return self.grad_scale.item(), self.found_inf.item(), parameter.grad.item()

    parameter, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(parameter).backward()
    assert scaler.step(Noting([parameter])) == (8, 0, 8)


def test_a_scaler_records_whether_it_has_unscaled():
    weight, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight])
    for _ in range(2):
        scaler.scale(weight.sum()).backward()
        assert not runtime.has_unscaled(scaler, optimizer)
        scaler.unscale_(optimizer)
        assert runtime.has_unscaled(scaler, optimizer)
        scaler.step(optimizer)
        scaler.update()
