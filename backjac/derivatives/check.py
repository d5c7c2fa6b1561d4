"""A checker for derivative classes, against plain autograd."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backjac.derivatives.base import Derivatives
from backjac.derivatives.binding import derivatives_of, run_forward
from backjac.errors import UnsupportedError

_VECTORS = 3
_RELATIVE, _ABSOLUTE = 1e-8, 1e-11


def check_derivatives(module: nn.Module, x: Tensor, *args: Any, **forward_kwargs: Any) -> None:
    """Check the class registered for ``module`` against plain autograd, on a float64 copy of the call.

    Checks Jᵀu and Jv for the input and each of the layer's own parameters, the adjoint identity
    ⟨u, Jv⟩ = ⟨Jᵀu, v⟩, the per-row products, that the layer treats rows independently, and that no product
    changes its stack. The layer, ``x`` and the state of the random number generator stay as they were.

    Args:
        module: A layer with a registered derivative class.
        x: A small batch, with its rows on axis 0.
        *args: Further arguments of ``forward``.
        **forward_kwargs: Keyword arguments of ``forward``.

    Raises:
        AssertionError: Names the first product that is wrong or missing.
    """
    module = copy.deepcopy(module).double().requires_grad_()
    x = _double(x)
    x.requires_grad_(x.is_floating_point())
    args, forward_kwargs = tuple(map(_double, args)), {key: _double(value) for key, value in forward_kwargs.items()}
    same_draws = functools.partial(torch.random.fork_rng, [x.device] if x.is_cuda else [])
    with torch.enable_grad():
        with same_draws():
            derivatives = derivatives_of(module, x, *args, **forward_kwargs)
        with same_draws():
            output = run_forward(module, x, *args, **forward_kwargs)
    for grad_mode in (False, True):  # a class may take other kernels where it need not be differentiable
        with torch.set_grad_enabled(grad_mode):
            check = _Check(derivatives, output)
            if x.requires_grad:
                check.input_products(x)
            for name, parameter in module.named_parameters(recurse=False):
                check.parameter_products(name, parameter)


def _double(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


class _Check:
    """Compares one bound class with autograd. First derivatives suffice: Jv is right if <u, Jv> is for random u."""

    def __init__(self, derivatives: Derivatives, output: Tensor) -> None:
        self.derivatives, self.output = derivatives, output
        self.generator = torch.Generator().manual_seed(0)
        self.u = self.random_stack(output)

    def input_products(self, x: Tensor) -> None:
        self.both_directions("", x, self.derivatives.jac_mat_prod, self.derivatives.jac_t_mat_prod)
        rule = type(self.derivatives).__name__
        if self.output.shape[:1] != x.shape[:1]:
            raise AssertionError(f"{rule} needs independent rows, but the layer changes their number.")
        for row in range(len(x)):
            reached = self.autograd(x, self.only_row(row)[:1])[0]
            if reached[:row].any() or reached[row + 1 :].any():
                raise AssertionError(f"{rule} needs independent rows, but output row {row} depends on other rows.")

    def parameter_products(self, name: str, parameter: Tensor) -> None:
        d = self.derivatives
        transposed = functools.partial(d.param_jac_t_mat_prod, name)
        self.both_directions(f"{name}_", parameter, functools.partial(d.param_jac_mat_prod, name), transposed)
        rows = torch.stack([self.autograd(parameter, self.only_row(row)) for row in range(len(self.output))], 1)
        per_row: dict[str, Callable[[Tensor], Tensor]] = {
            f"{name}_jac_t_mat_prod(sum_batch=False)": lambda u: transposed(u, sum_batch=False),
            f"{name}_block": lambda u: d.param_block(name, u).dense(),
        }
        for label, product in per_row.items():
            self.compare(label, self.call(label, product, self.u, rows.shape), rows)

    def both_directions(
        self, prefix: str, source: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> None:
        v, expected = self.random_stack(source), self.autograd(source, self.u)
        jt_u = self.call(f"{prefix}jac_t_mat_prod", backward, self.u, v.shape)
        self.compare(f"{prefix}jac_t_mat_prod", jt_u, expected)
        j_v = self.call(f"{prefix}jac_mat_prod", forward, v, self.u.shape)
        self.compare(f"{prefix}jac_mat_prod", _inner(self.u, j_v), _inner(expected, v))
        self.compare(f"{prefix}jac_mat_prod (adjoint identity)", _inner(self.u, j_v), _inner(jt_u, v))

    def call(self, label: str, product: Callable[[Tensor], Tensor], mat: Tensor, shape: torch.Size) -> Tensor:
        argument = mat.clone()
        try:
            result = product(argument).detach()
        except UnsupportedError as error:
            raise self.failure(label, f"is missing: {error}") from error
        if not torch.equal(argument, mat):
            raise self.failure(label, "changes the stack that it is given.")
        if result.shape != shape or result.dtype != mat.dtype:
            raise self.failure(label, f"gives {result.dtype} {tuple(result.shape)}, not {mat.dtype} {tuple(shape)}.")
        return result

    def compare(self, label: str, actual: Tensor, expected: Tensor) -> None:
        error, size = (actual - expected).norm().item(), expected.norm().item()
        if not error <= _RELATIVE * size + _ABSOLUTE:
            raise self.failure(label, f"is off by {error:.2e}, where the right answer has norm {size:.2e}.")

    def failure(self, label: str, reason: str) -> AssertionError:
        return AssertionError(f"{type(self.derivatives).__name__}.{label} {reason}")

    def autograd(self, source: Tensor, stack: Tensor) -> Tensor:
        grads = [torch.autograd.grad(self.output, source, u, retain_graph=True, materialize_grads=True) for u in stack]
        return torch.stack([grad.detach().to_dense() for (grad,) in grads])

    def only_row(self, row: int) -> Tensor:
        stack = torch.zeros_like(self.u)
        stack[:, row] = self.u[:, row]
        return stack

    def random_stack(self, like: Tensor) -> Tensor:
        shape = (_VECTORS, *like.shape)
        return torch.randn(shape, generator=self.generator, dtype=torch.float64, device="cpu").to(like.device)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """``[V, V]``: the inner product of each vector of one stack with each of the other."""
    return a.flatten(1) @ b.flatten(1).T
