"""How the cost on a small GPT grows with each size, and with the steps: ``python -m benchmarks.growth``.

Each figure comes from its own process, on one thread. Time is CPU time. Memory is the resident set, as in
`benchmarks.memory`. In the section "steps", every step has a batch of a shape that no earlier one had.
"""

import argparse
import ctypes
import gc
import itertools
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import backjac
from backjac import extensions
from benchmarks import report, workloads
from benchmarks.memory import M_MMAP_THRESHOLD, SLACK, resident

BASE = {"batch": 8, "length": 64, "depth": 2, "vocab": 1024}
WIDTH, STEPS = 64, (100, 1000, 1500, 2000)
GRADIENT = "plain gradient"
TASKS = {
    GRADIENT: None,
    "BatchL2Grad": extensions.BatchL2Grad,
    "ClippedGradSum": partial(extensions.ClippedGradSum, 1.0),
    "Variance": extensions.Variance,
    "DiagGGNMC": extensions.DiagGGNMC,
    "KFAC": extensions.KFAC,
}


def _gpt(task, **sizes):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = workloads.GPT(**sizes).eval()
    return model if task == GRADIENT else backjac.extend(model)


def _step(task, model, batch, length):
    """Its results are dropped, so that each step makes them anew."""
    x, y = torch.randint(model.head.out_features, (2, batch, length))
    if task == GRADIENT:
        F.cross_entropy(model(x), y, reduction="sum").backward()
    else:
        with backjac.extract(extension := TASKS[task]()):
            F.cross_entropy(model(x), y, reduction="sum").backward()
        for parameter in model.parameters():
            delattr(parameter, extension.attribute)
    model.zero_grad()


def _cost(task, batch, **sizes):
    """Seconds and bytes, for the second step."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    _step(task, model := _gpt(task, width=WIDTH, **sizes), batch, sizes["length"])
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before, start = resident("VmRSS"), time.process_time()
    _step(task, model, batch, sizes["length"])
    return time.process_time() - start, resident("VmHWM") - before


def _history(task):
    """For each of `STEPS`, the milliseconds of a step since the last, and the megabytes gained since the first."""
    model, shapes = _gpt(task, vocab=32, length=47, width=16, depth=2), list(itertools.product(range(2, 47), repeat=2))
    random.Random(0).shuffle(shapes)
    _step(task, model, 47, 47)
    before, found = resident("VmRSS"), []
    for first, last in itertools.pairwise((0, *STEPS)):
        start = time.process_time()
        for shape in shapes[first:last]:
            _step(task, model, *shape)
        milliseconds = 1e3 * (time.process_time() - start) / (last - first)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        found.append((milliseconds, (resident("VmRSS") - before) / 1e6))
    return found


def alone(work, *args, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(work, *args, **kwargs).result()


def sizes(tasks):
    """Ten times a size is ten times the job, or more if a plain gradient says so, as it does for attention."""
    report.print_header("Growth of time, memory", *(f"10 × {name}" for name in BASE), "No faster")
    limits = {}
    for task in dict.fromkeys([GRADIENT, *tasks]):
        base, row = alone(_cost, task, **BASE), {}
        for name, size in BASE.items():
            row[name] = [large / small for large, small in zip(alone(_cost, task, **BASE | {name: 10 * size}), base)]
        limits = limits or {name: [SLACK * max(10, factor) for factor in pair] for name, pair in row.items()}
        met = all(factor <= limit for name in BASE for factor, limit in zip(row[name], limits[name]))
        report.print_row(task, *(f"{a:.1f}, {b:.1f}" for a, b in row.values()), report.verdict(met))


def steps(tasks):
    report.print_header("ms for a step, MB gained", *(f"Up to step {count:,}" for count in STEPS))
    for task in dict.fromkeys([GRADIENT, *tasks]):
        report.print_row(task, *(f"{a:.1f}, {b:.0f}" for a, b in alone(_history, task)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--section", nargs="+", choices=["sizes", "steps"], default=["sizes", "steps"])
    parser.add_argument("--task", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.memory", "torch._dynamo"])
    print(report.hardware(torch.device("cpu")))
    for section in args.section:
        {"sizes": sizes, "steps": steps}[section](args.task)


if __name__ == "__main__":
    main()
