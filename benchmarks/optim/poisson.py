"""A 2-32-1 tanh network in float64 solves ``-Δu = f`` on the unit square, for u = sin(πx) sin(πy)."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from backjac.optim import LevenbergMarquardt

SECONDS = 8.0  # for each run
PATIENCE = 60.0  # for LevenbergMarquardt to reach the target
GRID, BOUNDARY_WEIGHT, TARGET = 20, 30.0, 1e-6
ADAM_RATES = (3e-3, 1e-2, 3e-2)


class Point(NamedTuple):
    """The state of a run. The error is the relative L2 error, on a finer grid than the one that is fitted."""

    step: int
    seconds: float
    loss: float
    error: float


def _grid(count: int, device: str) -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(0, 1, count, dtype=torch.float64, device=device)] * 2)


def _solution(x: Tensor) -> Tensor:
    return (math.pi * x).sin().prod(1)


class Poisson:
    """One network, with its residual and its error."""

    def __init__(self, seed: int, device: str) -> None:
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).to(device, torch.float64)
        points, self._probes = _grid(GRID, device), _grid(64, device)
        on_edge = ((points == 0) | (points == 1)).any(1)
        self._edge, self._inside = points[on_edge], points[~on_edge].requires_grad_()
        self._source = 2 * math.pi**2 * _solution(self._inside.detach())

    def residual(self) -> Tensor:
        x = self._inside
        (slopes,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        laplacian = sum(torch.autograd.grad(slopes[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2))
        return torch.cat([laplacian + self._source, BOUNDARY_WEIGHT * self.net(self._edge)[:, 0]])

    def loss(self) -> Tensor:
        return self.residual().square().sum() / 2

    def backward(self) -> Tensor:
        self.net.zero_grad()
        loss = self.loss()
        torch.autograd.backward(loss, inputs=list(self.net.parameters()))
        return loss.detach()

    @torch.no_grad()
    def error(self) -> float:
        exact = _solution(self._probes)
        return float((self.net(self._probes)[:, 0] - exact).norm() / exact.norm())


Method = Callable[[Poisson], Callable[[float], object]]
"""Sets an optimizer up, and returns its step as a function of the fraction of the time that is spent."""


def levenberg_marquardt(problem: Poisson) -> Callable[[float], object]:
    optimizer = LevenbergMarquardt(problem.net.parameters())
    return lambda _: optimizer.step(problem.residual)


def lbfgs(problem: Poisson) -> Callable[[float], object]:
    optimizer = torch.optim.LBFGS(
        problem.net.parameters(), tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )
    return lambda _: optimizer.step(problem.backward)  # type: ignore[no-untyped-call]


def adam(rate: float) -> Method:
    """With a cosine decay of the rate, without which its error would only jitter."""

    def method(problem: Poisson) -> Callable[[float], object]:
        optimizer = torch.optim.Adam(problem.net.parameters())

        def step(spent: float) -> object:
            optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * spent)) / 2
            return optimizer.step(problem.backward)

        return step

    return method


def run(method: Method, seed: int, device: str, budget: float, patience: float = 0.0) -> list[Point]:
    """About 80 points within the budget, and more until the target or ``patience``. Measuring them is not timed."""
    problem = Poisson(seed, device)
    step, count, seconds = method(problem), 0, 0.0
    curve = [Point(0, 0.0, problem.loss().item(), problem.error())]
    while seconds < budget or (seconds < patience and min(point.error for point in curve) >= TARGET):
        began = time.perf_counter()
        while (now := seconds + time.perf_counter() - began) < seconds + budget / 80:
            step(now / budget)
            count += 1
        loss = problem.loss().item()  # this waits for the device
        seconds += time.perf_counter() - began
        curve.append(Point(count, seconds, loss, problem.error()))
    return curve


def chart(results: dict[str, list[list[Point]]], path: Path) -> None:
    """Loss and error against time, with one line for each seed."""
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for index, (name, curves) in enumerate(results.items()):
        for seed, curve in enumerate(curves):
            _, seconds, losses, errors = zip(*curve)
            left.semilogy(seconds, losses, color=f"C{index}", linewidth=1, label=None if seed else name)
            right.semilogy(seconds, errors, color=f"C{index}", linewidth=1)
    right.axhline(TARGET, color="grey", linestyle=":")
    left.set(xlabel="seconds", ylabel="training loss", xlim=0)
    right.set(xlabel="seconds", ylabel="relative L2 error", xlim=0)
    figure.suptitle("Poisson's equation with a 2-32-1 network")
    figure.legend(loc="outside lower center", ncols=len(results), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def main(args: argparse.Namespace) -> None:
    """Give each optimizer the same time, print a table and save a chart. Adam's rate is chosen on the first seed."""
    budget, patience, seeds = (SECONDS / 10, 0.0, 1) if args.quick else (SECONDS, PATIENCE, args.seeds)
    tuning = {rate: run(adam(rate), 0, args.device, budget) for rate in ADAM_RATES}
    rate = min(tuning, key=lambda rate: tuning[rate][-1].error)
    results = {
        "LevenbergMarquardt": [run(levenberg_marquardt, seed, args.device, budget, patience) for seed in range(seeds)],
        "L-BFGS": [run(lbfgs, seed, args.device, budget) for seed in range(seeds)],
        f"Adam, lr {rate:g}": [tuning[rate], *(run(adam(rate), seed, args.device, budget) for seed in range(1, seeds))],
    }
    print(f"\n| Poisson, {budget:g} s each | Steps | Training loss | Relative L2 error | Seconds to {TARGET:g} |")
    print("|---|---|---|---|---|")
    for name, curves in results.items():
        ends = [next(point for point in curve if point.seconds >= budget) for curve in curves]
        errors = ", ".join(f"{end.error:.1e}" for end in ends)
        times = ", ".join(next((f"{p.seconds:.1f}" for p in curve if p.error < TARGET), "missed") for curve in curves)
        steps, loss = median(end.step for end in ends), median(end.loss for end in ends)
        print(f"| {name} | {steps:.0f} | {loss:.1e} | {errors} | {times} |")
    args.out.mkdir(parents=True, exist_ok=True)
    chart(results, path := args.out / "poisson.png")
    print("\nSteps and losses are medians; errors and times are for each seed.")
    print(f"For the last column, LevenbergMarquardt may take {max(budget, patience):g} s. Saved {path}")
