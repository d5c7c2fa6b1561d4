"""Peak memory, and growth with batch and depth: ``python -m benchmarks.memory``.

Each figure comes from its own process. It is the peak during one run, results included, minus what was held before:
the interpreter, the libraries, the model and the data. A run on two samples has loaded the code by then. On CUDA, that
is memory allocated to tensors. On the CPU it is the resident set (Linux only), with glibc told to return freed tensors
to the system at once, so that the figure is repeatable. The absolute peak subtracts nothing, and leaves glibc alone.
"""

import argparse
import ctypes
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import report, workloads
from benchmarks.contest import Entry, race, reason, silence_peers
from benchmarks.contestants import plain
from benchmarks.report import figure, verdict
from benchmarks.tasks import GRADIENT, OURS, TASKS, WORKLOADS

SLACK = 1.25  # for "does not grow" and "no faster than"
M_MMAP_THRESHOLD = -3  # glibc's number for this setting

PEAKS = [  # task, workload, batch, the most that backjac may need in plain gradients, peers
    ("BatchL2Grad", "gpt", 64, 1.5, ["Opacus fast clipping", "vmap(grad)", "vmap(grad), chunks of 4"]),
    ("Variance", "3c3d", 1024, 1.5, ["BackPACK", "vmap(grad), chunks of 16"]),
    ("DiagGGNExact", "resnet", 128, 2, ["BackPACK converter"]),
]


def classifier(batch=128, *, classes):
    model = nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 256), nn.Tanh(), nn.Linear(256, classes))
    return model.eval(), torch.randn(batch, 784), torch.randint(classes, (batch,)), nn.CrossEntropyLoss()


def embedding(batch=64):
    model = nn.Sequential(nn.Embedding(50_000, 128), nn.Flatten(), nn.Linear(32 * 128, 10))
    return model.eval(), torch.randint(50_000, (batch, 32)), torch.randint(10, (batch,)), nn.CrossEntropyLoss()


def tower(batch=32, *, depth):
    blocks = [workloads.Residual(32, 32, 1) for _ in range(depth)]
    model = nn.Sequential(nn.Conv2d(3, 32, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return model.eval(), torch.randn(batch, 3, 18, 18), torch.randint(10, (batch,)), nn.CrossEntropyLoss()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def checkpointed(batch=32):
    model = workloads.GPT(vocab=64, length=128, width=64, depth=12)
    model.blocks = Checkpointed(*model.blocks)
    return model.eval(), torch.randint(64, (batch, 128)), torch.randint(64, (batch, 128)), nn.CrossEntropyLoss()


def entry_for(task, name, workload, batch, device):
    task = TASKS[task]
    contestant = ({OURS: task.ours, GRADIENT: plain.gradient} | task.peers)[name]
    return Entry(contestant, task.problem(workload, device, batch))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peak(task, name, workload, batch, device, absolute):
    silence_peers()
    if not absolute:
        if device.type == "cpu":
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
        entry_for(task, name, workload, 2, device).seconds()
    entry = entry_for(task, name, workload, batch, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        before = resident("VmRSS")
    entry.seconds()
    highest = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")
    return highest if absolute else highest - before


def peak(task, name, workload, batch, device, absolute=False):
    """Megabytes, from a new process. A forked one starts faster, but lacks pages that an absolute figure counts."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if absolute else "forkserver")) as process:
        return process.submit(_peak, task, name, workload, batch, device, absolute).result() / 1e6


def peaks(args):
    for task, workload, batch, limit, peers in PEAKS:
        measure = partial(peak, task, workload=WORKLOADS[workload], batch=batch, device=args.device)
        gradient, ours, others = measure(GRADIENT), measure(OURS), []
        for name in [] if args.no_peers else peers:
            try:
                others.append(f"{name} ({figure(measure(name) / gradient)})")
            except Exception as exception:  # noqa: BLE001 - the report gives the reason
                others.append(f"{name} ({reason(exception)})")
        yield {
            "Task": task,
            "Workload": f"{workload}, batch {batch}",
            "Gradient, MB": gradient,
            "backjac, gradients": ours / gradient,
            "Peers (gradients)": "; ".join(others) or "-",
            "Target": f"≤ {limit}",
            "Met": ours <= limit * gradient,
        }


def checkpointing(args):
    """A narrow transformer of 12 blocks, each checkpointed."""
    measure = partial(peak, workload=checkpointed, batch=32, device=args.device)
    gradient = measure("BatchL2Grad", GRADIENT)
    for task in ("BatchL2Grad", "ClippedGradSum"):
        ours = measure(task, OURS)
        yield {
            "Under checkpointing": task,
            "Gradient, MB": gradient,
            "backjac, gradients": ours / gradient,
            "Target": "≤ 1.5",
            "Met": ours <= 1.5 * gradient,
        }


def classes(args):
    """Few classes do not fill a chunk, so growth is judged from 100 on."""
    previous = None
    for count in (10, 100, 1000):
        measure = partial(peak, "DiagGGNExact", workload=partial(classifier, classes=count), batch=128)
        gradient, ours = measure(GRADIENT, device=args.device), measure(OURS, device=args.device)
        yield {
            "DiagGGNExact, classes": count,
            "Gradient, MB": gradient,
            "backjac, MB": ours,
            "Target": f"≤ {SLACK} × the row above" if count > 100 else "-",
            "Met": ours <= SLACK * previous if count > 100 else None,
        }
        previous = ours


def large(args):
    dense = 64 * 50_000 * 128 * 4 / 1e6
    for task in ("BatchL2Grad", "ClippedGradSum"):
        ours = peak(task, OURS, embedding, 64, args.device)
        yield _large_row(f"{task}, embedding of 50,000 rows, batch 64", dense, ours, dense / 10)
    ours = peak("ntk", OURS, workloads.c3d3, 256, args.device, absolute=True)
    yield _large_row("ntk, 3c3d, 256 samples (absolute peak)", 256 * 10 * 895_210 * 4 / 1e6, ours, 1500)


def _large_row(case, dense, ours, limit):
    return {"Case": case, "Dense, MB": dense, "backjac, MB": ours, "Target": f"≤ {limit:,.0f}", "Met": ours <= limit}


def growth(args):
    """Ten times the batch or the depth is ten times the job, or more if a plain gradient says so."""
    sizes = {"base": (32, 2), "batch": (320, 2), "depth": (32, 20)}  # samples, residual blocks
    tasks = "BatchGrad", "BatchL2Grad", "Variance", "DiagGGNExact", "KFAC", "input_jacobian"
    contestants = {GRADIENT: ("BatchGrad", GRADIENT)} | {task: (task, OURS) for task in tasks}
    costs = {}
    for size, (batch, depth) in sizes.items():
        setting = partial(tower, depth=depth), batch, args.device
        entries = {label: entry_for(*contestant, *setting) for label, contestant in contestants.items()}
        race(entries, 1)
        costs["time", size] = race(entries, args.repeats)
        costs["memory", size] = {label: peak(*contestant, *setting) for label, contestant in contestants.items()}
    factors = {
        label: {
            f"10 × {size}: {kind}": costs[kind, size][label] / costs[kind, "base"][label]
            for size in ("batch", "depth")
            for kind in ("time", "memory")
        }
        for label in contestants
    }
    for label, row in factors.items():
        met = all(factor <= SLACK * max(10, factors[GRADIENT][column]) for column, factor in row.items())
        target = {"Target": f"≤ {SLACK} × max(10, the gradient's)", "Met": met}
        yield {"Growth of": label, **row, **({"Target": "-", "Met": None} if label == GRADIENT else target)}


SECTIONS = {section.__name__: section for section in (peaks, checkpointing, classes, large, growth)}
USUAL = [name for name in SECTIONS if name != "growth"]  # `make bench-scale` runs that


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--section", nargs="+", choices=SECTIONS, default=USUAL)
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds, for growth")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--out", type=Path, default="out")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("Memory is measured on Linux only.")
    multiprocessing.set_forkserver_preload(["benchmarks.tasks", "torch._dynamo"])  # torch imports the latter lazily

    results = {"hardware": report.hardware(args.device)}
    print(results["hardware"])
    for name in args.section:
        results[name] = []
        for row in SECTIONS[name](args):
            if not results[name]:
                report.print_header(*row)
            results[name].append(row)
            shown = {title: figure(value) for title, value in row.items() if isinstance(value, float)}
            report.print_row(*(row | shown | {"Met": verdict(row["Met"])}).values())
    is_whole = args.section == USUAL and not args.no_peers
    report.save(args.out / ("memory.json" if is_whole else "memory-partial.json"), results)


if __name__ == "__main__":
    main()
