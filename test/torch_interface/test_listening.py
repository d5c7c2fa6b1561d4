"""A backward pass that backjac does not look at runs as if nothing listened. Afterwards PyTorch is as it was."""

import contextlib
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backjac
from backjac.errors import BackjacError
from backjac.extensions import BatchL2Grad
from backjac.optim import KFAC
from test.checks import assert_batch_grad, mlp, shares_of


def _entry(*args, **kwargs):
    return torch.autograd._engine_run_backward(*args, **kwargs)


def _selective(p):
    return checkpoint(torch.sin, p, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts([]))


def _jagged(p):
    return torch.nested.nested_tensor_from_jagged(p[:, None], torch.tensor([0, 1, 3])).sin().values()


ONE = (torch.ones(()),)
PASSES = {
    "by_position": lambda p: _entry((p.sum(),), ONE, False, False, (), True, True),
    "by_keyword": lambda p: _entry(
        (p.sum(),), grad_tensors=ONE, keep_graph=False, create_graph=False, accumulate_grad=True
    ),
    "without_inputs": lambda p: _entry((p.sum(),), ONE, False, False, allow_unreachable=True, accumulate_grad=True),
    "from_an_edge": lambda p: torch.autograd.backward([get_gradient_edge(p.sin())], [torch.ones(3)]),
    "to_an_edge": lambda p: torch.autograd.grad(p.sin().sum(), [get_gradient_edge(p)]),
    "from_a_leaf": lambda p: p.backward(torch.ones(3)),
    "from_nothing": lambda p: torch.autograd.backward([]),
    "batched": lambda p: torch.autograd.grad(p.sin(), p, torch.eye(3), is_grads_batched=True),
    "transformed": lambda p: torch.func.hessian(lambda q: q.sin().sum())(p),
    "reentrant": lambda p: checkpoint(torch.sin, p, use_reentrant=True).sum().backward(),
    "selective": lambda p: _selective(p).sum().backward(),
    "jagged": lambda p: _jagged(p).sum().backward(),
    "complex": lambda p: (p * 1j).exp().backward(torch.ones(3, dtype=torch.complex64)),
    "constant": lambda p: p.detach().sum().backward(),
}


def outcome(run):
    parameter = nn.Parameter(torch.arange(3.0))
    try:
        return run(parameter), parameter.grad
    except RuntimeError as error:
        assert not isinstance(error, BackjacError) and "does not require grad" in str(error)
        return None


@pytest.mark.parametrize("name", PASSES)
def test_an_unrelated_pass_beside_an_optimizer(name, device):
    expected = outcome(PASSES[name])
    with contextlib.closing(KFAC(mlp(device)[0])):
        torch.testing.assert_close(outcome(PASSES[name]), expected)


def test_an_argument_of_a_later_release_is_passed_on(device, monkeypatch):
    (model, x, y), engine, seen = mlp(device), torch.autograd._engine_run_backward, []

    def later_engine(*args, novelty=None, **kwargs):
        seen.append(novelty)
        return engine(*args, **kwargs)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", later_engine)
    loss = F.cross_entropy(model(x), y)
    with backjac.extract(BatchL2Grad()):
        _entry((loss,), (torch.ones_like(loss),), False, False, (), True, accumulate_grad=True, novelty=7)
    assert seen == [7] and model[0].weight.batch_l2.shape == (5,)
    assert_batch_grad(model, shares_of(model(x), y))


def global_state():
    """Each object that these modules and classes hold, and the hooks of all modules."""
    names = "autograd", "autograd.graph", "nn.functional", "nn.modules.module", "utils.checkpoint", "_dynamo.eval_frame"
    owners = [*(sys.modules[f"torch.{name}"] for name in names), torch.Tensor, nn.Module, torch.autograd.Function]
    state = {(owner.__name__, name): id(value) for owner in owners for name, value in vars(owner).items()}
    hooks = vars(nn.modules.module).items()
    state |= {name: list(table) for name, table in hooks if name.startswith("_global_") and isinstance(table, dict)}
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return state, modes, torch.is_grad_enabled(), torch.backends.cudnn.enabled


@pytest.mark.parametrize("ending", ["inside the block", "after the block", "deleted"])
def test_pytorch_is_as_before_once_all_have_closed(ending, device):
    model, x, y = mlp(device)
    torch.optim.SGD(model.parameters())  # PyTorch imports its compiler, which patches some of its classes
    gc.collect()  # optimizers of other tests
    with torch.compiler.set_stance("eager_on_recompile"):
        before = global_state()
        optimizer = KFAC(model)
        with backjac.extract(BatchL2Grad()):
            F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()
            optimizer.step()
            if ending == "inside the block":
                optimizer.close()
            assert global_state() != before
        if ending == "after the block":
            optimizer.close()
        if ending == "deleted":
            del optimizer
        backjac.operators.GGN(model, F.cross_entropy, (x, y)).trace()
        backjac.ntk(model, x)
        with pytest.raises(BackjacError), backjac.extract(BatchL2Grad()):
            nn.Parameter(torch.ones(())).exp().backward()
        assert global_state() == before
