"""How contestants are set up, checked and timed. Knows no library and no task."""

import copy
import gc
import math
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOLERANCE = 1e-2  # leaves room for a ReLU that rounds to the other side of zero
EACH_ESTIMATE, ALL_ESTIMATES = 1.5, 1.15  # the factors by which a random estimate, and their geometric mean, may be off
MIN_ROUNDS, MAX_ROUNDS, SECONDS_PER_RACE = 5, 400, 2
FAR_BEHIND, OUT_OF_REACH = 1.5, 3  # in times the fastest rival, and in times the slowest of the others


class Problem(NamedTuple):
    """The objective ``lossfunc(model(x), y)``."""

    model: nn.Module
    x: Tensor
    y: Tensor
    lossfunc: nn.Module

    @classmethod
    def of(cls, workload, device, batch=None):
        torch.manual_seed(0)
        return cls(*(part.to(device) for part in (workload() if batch is None else workload(batch))))

    def double(self):
        model, x, y, lossfunc = copy.deepcopy(self)
        return Problem(model.double(), *(t.double() if t.is_floating_point() else t for t in (x, y)), lossfunc)


class Job(NamedTuple):
    """``run()`` is timed. ``read``, which is not, turns what it returned into ``{name: value}``.

    A value is a tensor, or a float where it is a random estimate.
    """

    run: Callable[[], Any]
    read: Callable[[Any], dict[str, Tensor | float]] = dict


class Entry:
    """A contestant, ``(model, x, y, lossfunc) -> Job``, set up on its own copy of a problem."""

    def __init__(self, contestant, problem):
        problem = copy.deepcopy(problem)
        self.device, self.job = problem.x.device, contestant(*problem)
        self._attributes = [(p, dict(vars(p))) for p in problem.model.parameters()]

    def result(self):
        try:
            return self.job.read(self.job.run())
        finally:
            self.clear()

    def seconds(self):
        self._synchronize()
        start = time.perf_counter()
        result = self.job.run()
        self._synchronize()
        elapsed = time.perf_counter() - start
        del result  # freed off the clock, like the results that stay on the parameters
        self.clear()
        return elapsed

    def clear(self):
        """Drop ``.grad``, and whatever else a run has left on the parameters."""
        for parameter, attributes in self._attributes:
            parameter.grad = None
            vars(parameter).clear()
            vars(parameter).update(attributes)

    def _synchronize(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


@dataclass
class Outcome:
    """A contestant's median time, or the reason why it has none."""

    seconds: float | None = None
    failure: str | None = None
    error: float | None = None  #: the largest relative error that the check found
    bias: float | None = None  #: the geometric mean of the random estimates over those expected


def silence_peers():
    """They warn of their own inner workings. backjac's warnings still show."""
    warnings.filterwarnings("ignore", module="torch|backpack|opacus|curvlinops|benchmarks.*(peers|func|workloads)")


def reason(exception):
    return f"cannot run: {type(exception).__name__}: {' '.join(str(exception).split())[:160]}"


def compare(found, expected):
    """The outcome of checking each value of ``found`` against that of ``expected``."""
    if not found or not found.keys() <= expected.keys():
        return Outcome(failure=f"wrong: it gives the values {sorted(found)}")
    errors, ratios = [], []
    for name, value in found.items():
        wanted = expected[name]
        if isinstance(wanted, float):
            ratios.append(value / wanted)
            if not 1 / EACH_ESTIMATE <= ratios[-1] <= EACH_ESTIMATE:
                return Outcome(failure=f"wrong: {name} is {ratios[-1]:.2g} times what it should be")
        elif getattr(value, "shape", None) != wanted.shape:
            return Outcome(failure=f"wrong: {name} lacks the shape {list(wanted.shape)}")
        else:
            errors.append(float(torch.dist(value, wanted.to(value.dtype)) / wanted.norm()))
            if not errors[-1] <= TOLERANCE:
                return Outcome(failure=f"wrong: {name} is off by {errors[-1]:.0%}")
    bias = statistics.geometric_mean(ratios) if ratios else None
    if bias and not 1 / ALL_ESTIMATES <= bias <= ALL_ESTIMATES:
        return Outcome(failure=f"wrong: its estimates are {bias:.2f} times what they should be")
    return Outcome(error=max(errors, default=None), bias=bias)


def race(entries, rounds=None, rivals=()):
    """The median seconds of each entry, all of which have run before. They take turns, in a shuffled order.

    By default there are as many rounds as fit into `SECONDS_PER_RACE`, and at least `MIN_ROUNDS`. Those of the
    ``rivals`` that are far behind the fastest of them, or behind all other entries, after two rounds sit out the rest.
    """
    times, order, shuffler = {name: [] for name in entries}, list(entries), random.Random(0)
    deadline = math.inf if rounds else time.perf_counter() + SECONDS_PER_RACE
    gc.collect()
    for done in range(rounds or MAX_ROUNDS):
        if done >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
        if done == 2 and not rounds:
            best = {name: min(times[name]) for name in entries if name in rivals}
            others = max((min(times[name]) for name in entries if name not in rivals), default=math.inf)
            limit = min(FAR_BEHIND * min(best.values(), default=math.inf), OUT_OF_REACH * others)
            order = [name for name in order if name not in best or best[name] <= limit]
        shuffler.shuffle(order)  # each run inherits the caches and the heap of the one before
        for name in order:
            times[name].append(entries[name].seconds())
    return {name: statistics.median(seconds) for name, seconds in times.items()}
