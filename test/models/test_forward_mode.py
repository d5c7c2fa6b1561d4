"""J v against Jᵀ u by plain autograd, over the sample inputs of PyTorch's own operator tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import backjac
from backjac._torch.graph import _stem
from backjac.engine import Linearization, ops
from backjac.engine.ops.registered import RegisteredCall


def test_sweeps_agree_with_autograd_on_the_samples_of_pytorch_operator_tests(device):
    """A quick run takes a part of the operators, and ``--hypothesis-profile thorough`` takes all."""
    extent = ["6", "1"] if settings.default.max_examples > 25 else ["2", "7"]
    command = [sys.executable, "-m", "test.models.operator_samples", device.type, *extent]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stdout + run.stderr
    verdicts = json.loads(run.stdout.splitlines()[-1])
    assert len(verdicts["right"]) > max(50, 20 * len(verdicts.get("refused", ())))


@pytest.mark.parametrize("function", [lambda t: t.logcumsumexp(-1), lambda t: t.logit(0.2)])
def test_where_a_backward_is_not_linear_at_zero(function, device):
    x = torch.tensor([[0.0, 0.5, 1.0], [0.3, 0.1, 0.6]], dtype=torch.float64, device=device)
    expected = torch.stack([torch.autograd.functional.jacobian(function, row) for row in x])
    torch.testing.assert_close(backjac.input_jacobian(function, x, mode="forward"), expected)


FUSED = {
    "addmm": lambda a, b, c: torch.addmm(a, b, c, beta=0.5, alpha=3),
    "baddbmm": lambda a, b, c: torch.baddbmm(a, b[None], c[None], beta=0.5, alpha=3),
    "layer_norm": lambda a, b, c: torch.layer_norm(a, (3,), b[0], c[0]),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("columns", [1, 2])
def test_products_that_take_all_three_operands_at_once(name, columns, device):
    operands = tuple(torch.randn(3, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3))
    stacks = torch.randn(3, columns, 3, 3, dtype=torch.float64, device=device)
    jacobians = torch.autograd.functional.jacobian(FUSED[name], operands)
    expected = sum(torch.einsum("...ij,vij->v...", *each) for each in zip(jacobians, stacks))
    (found,) = Linearization([FUSED[name](*operands)], operands, plain=True).jvp(stacks.unbind())
    torch.testing.assert_close(found, expected)


def test_each_entry_is_named_after_a_node_or_an_operator():
    x = torch.ones(1, requires_grad=True)
    names = {_stem(name) for name in dir(torch._C._functions)}
    names |= {name.partition("::")[2].partition(".")[0].strip("_") for name in torch._C._dispatch_get_all_op_names()}
    assert {name for name in ops.OPS if not name.endswith(".apply")} - names <= {"MiopenCtcLoss"}  # a recent one
    assert ops.op_of(RegisteredCall.apply(x, x).grad_fn) is ops.Registered
