"""Training runs that race to the lowest training loss that tuned Adam attains.

Adam gets the best of three or four constant learning rates, on the first seed. backjac's optimizers run with their
defaults, except that HessianFree is held to 20 iterations of CG. A rival stops at the target, after Adam's number
of steps, or after the problem's `patience` times Adam's time.
The clock stands still while the loss is measured.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from backjac import optim
from benchmarks.optim.problems import Data, Problem

MEASUREMENTS = 60

Step = Callable[[Tensor, Tensor], object]


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


class Run(NamedTuple):
    """A loss curve, and the metrics on the test data at its lowest point."""

    curve: list[Point]
    test_loss: float
    test_accuracy: float | None

    @property
    def best(self) -> Point:
        return min(self.curve, key=lambda point: point.loss)


def _loop(model: nn.Module, problem: Problem, *optimizers: torch.optim.Optimizer) -> Step:
    def step(x: Tensor, y: Tensor) -> None:
        model.zero_grad()
        problem.loss(model(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def _adam(model: nn.Module, problem: Problem, rate: float) -> Step:
    return _loop(model, problem, torch.optim.Adam(model.parameters(), rate, fused=True))


def _muon(model: nn.Module, problem: Problem, rate: float) -> Step | None:
    """For the hidden linear layers, at the scale of Adam's tuned rate. Adam takes the rest."""
    hidden = [module.weight for module in model.modules() if isinstance(module, nn.Linear)][:-1]
    if not hidden:
        return None
    muon = torch.optim.Muon(hidden, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    rest = [parameter for parameter in model.parameters() if parameter not in set(hidden)]
    return _loop(model, problem, muon, torch.optim.Adam(rest, rate, fused=True))


def _lbfgs(model: nn.Module, problem: Problem, rate: float) -> Step | None:
    """On the full batch, which it needs, where that is small enough."""
    if len(problem.train[0]) > 10 * problem.batch:
        return None
    x, y = (tensor.to(next(model.parameters()).device) for tensor in problem.train)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=1, max_eval=25, history_size=20, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = problem.loss(model(x), y)
        loss.backward()
        return loss

    return lambda *_: optimizer.step(closure)


def _hessian_free(model: nn.Module, problem: Problem, rate: float) -> Step:
    optimizer = optim.HessianFree(model, max_iterations=20)
    return lambda x, y: optimizer.step(lambda: problem.loss(model(x), y))


RIVALS: dict[str, Callable[[nn.Module, Problem, float], Step | None]] = {
    "KFAC": lambda model, problem, _: _loop(model, problem, optim.KFAC(model)),
    "EKFAC": lambda model, problem, _: _loop(model, problem, optim.KFAC(model, ekfac=True)),
    "DiagonalNewton": lambda model, problem, _: _loop(model, problem, optim.DiagonalNewton(model)),
    "HessianFree": _hessian_free,
    "Muon": _muon,
    "L-BFGS": _lbfgs,
}


def compare(name: str, problem: Problem, rivals: list[str], seeds: int, device: str) -> dict[str, list[Run]]:
    """Each optimizer's runs, one for each seed. Adam's come first."""
    with tqdm(
        desc=name, total=len(problem.adam_rates) - 1 + seeds * (1 + len(rivals)), leave=False, disable=None
    ) as bar:

        def run(make: Callable[..., Step | None], rate: float, seed: int, adam: Run | None = None) -> Run | None:
            torch.manual_seed(seed)
            model = problem.model().to(device)
            step = make(model, problem, rate)
            result = step and _train(model, step, problem, seed, device, adam)
            bar.update()
            return result

        trials = {rate: run(_adam, rate, 0) for rate in problem.adam_rates}
        rate = min(trials, key=lambda rate: trials[rate].best.loss)
        adam = [trials[rate], *(run(_adam, rate, seed) for seed in range(1, seeds))]
        results = {f"Adam, lr {rate:g}": adam}
        for rival in rivals:
            results[rival] = [run(RIVALS[rival], rate, seed, adam[seed]) for seed in range(seeds)]
    return {label: runs for label, runs in results.items() if all(runs)}


def _train(model: nn.Module, step: Step, problem: Problem, seed: int, device: str, adam: Run | None) -> Run:
    probe = tuple(tensor[: problem.probe].to(device) for tensor in problem.train)
    test = tuple(tensor.to(device) for tensor in problem.test)
    target, limit = (adam.best.loss, problem.patience * adam.curve[-1].seconds) if adam else (-math.inf, math.inf)
    curve = [Point(0, 0.0, _evaluate(model, problem, probe, training=True)[0])]
    metrics, seconds, period = _evaluate(model, problem, test, training=False), 0.0, -(-problem.steps // MEASUREMENTS)
    for count, batch in zip(range(1, problem.steps + 1), problem.batches(seed, device)):
        start = _clock(device)
        step(*batch)
        seconds += _clock(device) - start
        if count % period and seconds < min(limit, curve[-1].seconds + limit / 20):
            continue
        loss = _evaluate(model, problem, probe, training=True)[0]
        if loss < min(point.loss for point in curve):
            metrics = _evaluate(model, problem, test, training=False)
        curve.append(Point(count, seconds, loss))
        if not loss > target or seconds >= limit:
            break
    return Run(curve, *metrics)


@torch.no_grad()
def _evaluate(model: nn.Module, problem: Problem, data: Data, training: bool) -> tuple[float, float | None]:
    """The loss and, if there are classes, the accuracy. BatchNorm's running statistics stay as they are."""
    x, y = data
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    out = torch.func.functional_call(model.train(training), buffers, (x,))
    model.train()
    return problem.loss(out, y).item(), None if y.is_floating_point() else (out.argmax(-1) == y).float().mean().item()


def _clock(device: str) -> float:
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
