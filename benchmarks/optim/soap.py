"""SOAP (Vyas et al., 2024), written from the paper's description: Adam in the eigenbasis of Shampoo's factors."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


class SOAP(torch.optim.Optimizer):
    """With the paper's defaults. A tensor is a matrix of its first axis by the rest; vectors get plain Adam."""

    def __init__(self, params: Iterable[Tensor], lr: float, beta: float = 0.95, period: int = 10) -> None:
        super().__init__(params, {"lr": lr})
        self.beta, self.period = beta, period

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.sub_(self._direction(parameter).view_as(parameter), alpha=group["lr"])

    def _direction(self, parameter: Tensor) -> Tensor:
        state, is_matrix = self.state[parameter], parameter.squeeze().dim() > 1
        gradient = parameter.grad.squeeze().flatten(1) if is_matrix else parameter.grad
        grams = [gradient @ gradient.T, gradient.T @ gradient] if is_matrix else []
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient), squares=torch.zeros_like(gradient))
            state.update(factors=[(1 - self.beta) * gram for gram in grams])
            state.update(bases=[torch.linalg.eigh(gram.double())[1].flip(1).to(gram) for gram in grams])
            return torch.zeros_like(gradient)  # in its own eigenbasis, a gradient is diagonal but for rounding
        step = state["step"] = state["step"] + 1
        bases, mass = state["bases"], 1 - self.beta**step
        mean = state["mean"].lerp_(gradient, 1 - self.beta)
        squares = state["squares"].lerp_(_rotate(gradient, bases).square(), 1 - self.beta)
        direction = _rotate(mean, bases) / mass / ((squares / mass).sqrt() + 1e-8)
        direction = _rotate(direction, [basis.T for basis in bases])
        for axis, (factor, gram) in enumerate(zip(state["factors"], grams)):
            factor.lerp_(gram, 1 - self.beta)
            if step % self.period == 0:  # one step of the power method, largest eigenvalue first
                product = factor @ bases[axis]
                order = (bases[axis] * product).sum(0).argsort(descending=True)
                state["squares"] = state["squares"].index_select(axis, order)
                bases[axis] = torch.linalg.qr(product[:, order])[0]
        return direction


def _rotate(matrix: Tensor, bases: list[Tensor]) -> Tensor:
    return bases[0].T @ matrix @ bases[1] if bases else matrix
