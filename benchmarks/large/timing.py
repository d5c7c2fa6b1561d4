"""Measured passes. On a CPU the models are deep and tiny, so that the time is that spent in Python."""

import copy
import random
import time
import warnings
from functools import partial

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.contest import Entry, Problem, compare, race
from benchmarks.contestants import func, ours
from benchmarks.large import passes
from benchmarks.large.models import MODELS

GRADIENT, NEW_SIZES, GGN_PRODUCT = "gradient", "new-sizes", "GGN-product"
ROWS = [*passes.PASSES, NEW_SIZES, GGN_PRODUCT, passes.PRIVATE]
GGN_MODELS = "bert", "vit", "resnet50"


class Pass:
    """One of `passes` on its own copy of a workload. Given ``sizes``, each run takes a batch of the next one."""

    def __init__(self, setup, workload, clock, sizes=()):
        self.workload, self._clock = copy.deepcopy(workload), clock
        self._run, self._sizes = setup(self.workload), iter(sizes)
        self._attributes = [(p, dict(vars(p))) for p in self.workload.model.parameters()]

    def seconds(self):
        size = next(self._sizes, None)
        run = self._run if size is None else partial(self._run, self.workload.resized(size))
        start = self._clock()
        run()
        elapsed = self._clock() - start
        for parameter, attributes in self._attributes:
            parameter.grad = None
            vars(parameter).clear()
            vars(parameter).update(attributes)
        return elapsed

    def peak_bytes(self):
        """On CUDA: the most memory during one run, over what was held before."""
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        self.seconds()
        return torch.cuda.max_memory_allocated() - held

    def synchronisations(self):
        """On CUDA: how often one run waits for the device."""
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.seconds()  # which drops the results
        return sum("called a synchronizing" in str(warning.message) for warning in seen)


def _clock(args):
    def after_the_device():
        torch.cuda.synchronize()
        return time.perf_counter()

    return after_the_device if args.device.type == "cuda" else time.process_time if args.cpu_time else time.perf_counter


def _medians(entries, rounds):
    for entry in entries.values():
        entry.seconds()
    return race(entries, rounds)


def _workload(name, args, **options):
    torch.manual_seed(0)
    return MODELS[name](args.device, tiny=args.device.type == "cpu", **options)


def same_size(name, rows, args):
    """``{table: {row: figure}}`` for passes that see the same shapes at every step."""
    workload = _workload(name, args)
    setups = {GRADIENT: passes.gradient} | {row: passes.PASSES[row] for row in rows}
    entries = {row: Pass(setup, workload, _clock(args)) for row, setup in setups.items()}
    seconds = _medians(entries, args.repeats)
    tables = {"time": {"One plain gradient, ms": 1000 * seconds[GRADIENT]}}
    tables["time"] |= {row: seconds[row] / seconds[GRADIENT] for row in rows}
    if args.device.type == "cuda":
        peaks = {row: entry.peak_bytes() for row, entry in entries.items()}
        tables["memory"] = {"One plain gradient, GB": peaks[GRADIENT] / 1e9}
        tables["memory"] |= {row: peaks[row] / peaks[GRADIENT] for row in rows}
        tables["synchronisations"] = {row: entry.synchronisations() for row, entry in entries.items()}
    if "BatchL2Grad" in rows:
        tables["error"] = {"BatchL2Grad": f"{passes.norm_error(workload):.0e}"}
    return tables


def new_sizes(name, args):
    """BatchL2Grad in plain gradients, where no sequence length, or number of images, comes twice."""
    sizes = list(range(2, args.repeats + 3))
    workload = _workload(name, args, **({"tiny_positions": sizes[-1]} if name == "gpt2" else {}))
    if args.device.type != "cpu":
        full = workload.x.shape[0 if workload.x.is_floating_point() else 1]
        sizes = [full - step for step in range(len(sizes))]
    random.Random(0).shuffle(sizes)
    setups = {GRADIENT: passes.gradient, NEW_SIZES: passes.PASSES["BatchL2Grad"]}
    seconds = _medians({row: Pass(setup, workload, _clock(args), sizes) for row, setup in setups.items()}, args.repeats)
    return {"time": {"BatchL2Grad, a new size at every step": seconds[NEW_SIZES] / seconds[GRADIENT]}}


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


class _Product(Entry):
    def __init__(self, contestant, problem, clock):
        super().__init__(contestant, problem)
        self._clock = clock

    def seconds(self):
        start = self._clock()
        self.job.run()
        return self._clock() - start


def ggn_product(name, args):
    """A repeated ``GGN @ v``, beside torch.func's fastest way: the ``vjp`` of a kept ``vjp``."""
    model, x, y, _ = _workload(name, args)
    problem = Problem(_Logits(model), x, y, nn.CrossEntropyLoss())
    entries = {"backjac": _Product(ours.ggn_product, problem, _clock(args))}
    with sdpa_kernel(SDPBackend.MATH):  # fused attention has no second derivative
        entries["torch.func"] = _Product(partial(func.ggn_product, push="vjp"), problem, _clock(args))
    products = [torch.cat([part.flatten() for part in entry.result().values()]) for entry in entries.values()]
    if failure := compare(*({"GGN @ v": product} for product in products)).failure:
        raise SystemExit(f"On {name}, backjac and torch.func disagree. {failure}")
    seconds = _medians(entries, args.repeats)
    rows = {f"{row}, ms": 1000 * each for row, each in seconds.items()}
    return {"GGN": rows | {"backjac over torch.func": seconds["backjac"] / seconds["torch.func"]}}


def measure(name, args):
    """Yields ``{table: {row: figure}}`` for one model."""
    if rows := [row for row in args.row if row in passes.PASSES]:
        yield same_size(name, rows, args)
    if NEW_SIZES in args.row:
        yield new_sizes(name, args)
    if GGN_PRODUCT in args.row and name in GGN_MODELS and args.device.type == "cpu":
        yield ggn_product(name, args)
