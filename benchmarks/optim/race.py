"""Training runs against the final loss of tuned AdamW.

Every run warms up over 5% of its steps and then decays linearly to zero. AdamW's rivals get a share of its steps.
A peer's learning rate is the best on a grid of factors of 2, on the first seed; the grid grows until the best is not
at its edge. It is halved if that gives a better median over the seeds.
backjac's optimizers run with their defaults, except that HessianFree is held to 20 iterations of CG.
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import update_bn

from backjac import optim
from benchmarks.optim.problems import Data, Problem
from benchmarks.optim.soap import SOAP


class Run(NamedTuple):
    """One training run, with the losses at its end."""

    steps: int
    seconds: float
    loss: float  # the one that decides
    test_loss: float
    refreshed_loss: float | None  # that after BatchNorm's statistics have been measured afresh, on ten training batches


def _adamw(parameters: list[nn.Parameter], rate: float) -> Optimizer:
    return torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


def _muon(model: nn.Module, rate: float) -> list[Optimizer]:
    """For the matrices between the embeddings and the head, at AdamW's scale. AdamW takes the rest."""
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    outer = {module.weight for module in model.modules() if module is head or isinstance(module, nn.Embedding)}
    hidden = [p for p in model.parameters() if p.dim() == 2 and p not in outer]
    rest = _adamw([p for p in model.parameters() if p not in set(hidden)], rate)
    return (
        [rest, torch.optim.Muon(hidden, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")] if hidden else [rest]
    )


def _kfac(model: nn.Module, factor: float = 1.0, **options: object) -> list[Optimizer]:
    optimizer = optim.KFAC(model, **options)
    optimizer.param_groups[0]["lr"] *= factor
    return [optimizer]


PEERS: dict[str, Callable[[nn.Module, float], list[Optimizer]]] = {
    "AdamW": lambda model, rate: [_adamw(list(model.parameters()), rate)],
    "Muon": _muon,
    "SOAP": lambda model, rate: [SOAP(model.parameters(), rate)],
}
OURS: dict[str, Callable[[nn.Module], list[Optimizer]]] = {
    "KFAC": _kfac,
    "KFAC-lr/3": partial(_kfac, factor=1 / 3),
    "KFAC-lr*3": partial(_kfac, factor=3),
    "EKFAC": partial(_kfac, ekfac=True),
    "DiagonalNewton": lambda model: [optim.DiagonalNewton(model)],
    "HessianFree": lambda model: [optim.HessianFree(model, max_iterations=20)],
    "LevenbergMarquardt": lambda model: [optim.LevenbergMarquardt(model.parameters())],
}
FULL_BATCH = ("HessianFree", "LevenbergMarquardt")  # they race on full batches only, for a twentieth of the steps


@dataclass
class Race:
    """The runs on one problem. Each is kept in ``cache``, if there is one, and read from there if it exists."""

    name: str
    problem: Problem
    device: str
    clock: Callable[[], float] = time.perf_counter
    cache: Path | None = None

    def compare(self, rivals: list[str], seeds: int) -> dict[str, list[Run]]:
        """Each optimizer's runs, one for each seed. AdamW's come first."""
        results, rate = {}, self.problem.rate
        for name in dict.fromkeys(["AdamW", *rivals]):
            if name in PEERS:
                rate = self._steadied(name, self._tuned(name, rate), seeds)
                results[f"{name}, lr {rate:g}"] = [self._run(name, seed, rate) for seed in range(seeds)]
            elif name not in FULL_BATCH or self.problem.batch == len(self.problem.train[0]):
                results[name] = [self._run(name, seed) for seed in range(seeds)]
        return results

    def __post_init__(self) -> None:
        self._runs: dict[str, Run] = {}

    def _tuned(self, name: str, rate: float) -> float:
        while True:
            best = min((rate, rate / 2, rate * 2), key=lambda each: self._run(name, 0, each).loss)
            if best == rate:
                return rate
            rate = best

    def _steadied(self, name: str, rate: float, seeds: int) -> float:
        """The first seed may have been lucky at a rate that is too high for the others."""

        def typical(rate: float) -> float:
            return median(self._run(name, seed, rate).loss for seed in range(seeds))

        return min((rate, rate / 2), key=typical) if self._run(name, 0, rate / 2).loss < typical(rate) else rate

    def _run(self, name: str, seed: int, rate: float | None = None) -> Run:
        share = 1 if name == "AdamW" else 1 / 20 if name in FULL_BATCH else self.problem.share
        if "-lr" in name:
            share = self.problem.other_share or share
        steps = max(2, round(share * self.problem.steps))
        key = f"{self.name} {name} {rate} {steps} {seed}".replace("/", "_")
        file = self.cache and self.cache / f"{key}.json"
        if file and file.exists():
            return Run(*json.loads(file.read_text()))
        if key not in self._runs:
            torch.manual_seed(seed)
            model = self.problem.model().to(self.device)
            optimizers = OURS[name](model) if rate is None else PEERS[name](model, rate)
            self._runs[key] = self._train(model, optimizers, steps, seed)
            print(f"{self.name}: {name}, lr {rate or 'its own'}, seed {seed}: {self._runs[key]}", file=sys.stderr)
            if file:
                file.write_text(json.dumps(self._runs[key]))
        return self._runs[key]

    def _train(self, model: nn.Module, optimizers: list[Optimizer], steps: int, seed: int) -> Run:
        problem, warm = self.problem, max(1, steps // 20)
        schedule = lambda step: min((step + 1) / warm, (steps - step) / (steps - warm))  # noqa: E731
        schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, schedule) for optimizer in optimizers]
        start = self._now()
        for batch in islice(problem.batches(seed, self.device), steps):
            self._step(model, optimizers, *batch)
            for scheduler in schedulers:
                scheduler.step()
        seconds = self._now() - start

        loss = test_loss = self._loss(model, problem.test, training=False)
        if not problem.by_test:
            loss = self._loss(model, tuple(tensor[: problem.probe] for tensor in problem.train), training=True)
        refreshed_loss = None
        if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
            update_bn(islice(problem.batches(seed, self.device), 10), model)
            refreshed_loss = self._loss(model, problem.test, training=False)
        return Run(steps, seconds, loss if math.isfinite(loss) else math.inf, test_loss, refreshed_loss)

    def _step(self, model: nn.Module, optimizers: list[Optimizer], x: torch.Tensor, y: torch.Tensor) -> None:
        if isinstance(optimizers[0], optim.LevenbergMarquardt):
            optimizers[0].step(lambda: model(x) - y)
        elif isinstance(optimizers[0], optim.HessianFree):
            optimizers[0].step(lambda: self.problem.loss(model(x), y))
        else:
            model.zero_grad()
            self.problem.loss(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()

    @torch.no_grad()
    def _loss(self, model: nn.Module, data: Data, training: bool) -> float:
        """BatchNorm's running statistics stay as they are."""
        x, y = (tensor.to(self.device) for tensor in data)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        out = torch.func.functional_call(model.train(training), buffers, (x,))
        model.train()
        return self.problem.loss(out, y).item()

    def _now(self) -> float:
        if torch.device(self.device).type != "cpu":
            torch.accelerator.synchronize(self.device)
        return self.clock()
