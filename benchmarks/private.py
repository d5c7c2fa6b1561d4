"""Private training beside Opacus: ``python -m benchmarks.private [cost] [quality]``.

``cost`` times whole steps, from drawing the items to the optimizer's update, in each of Opacus's modes. Every step
draws all items, so that all contestants do the same work. The steps are interleaved, and the figure is their median.
The first step, in which backjac also tests the model, is given apart. Memory is the peak of a later step in a process
of its own, above what was held before the first, as in `benchmarks.memory` (Linux only).

``quality`` trains with Poisson batches to the same ε, and gives the loss on held-out data over some seeds. The CNN
reads scikit-learn's digits, and distilgpt2 the text of Python's ``help()`` topics.
"""

import argparse
import ctypes
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from backjac.privacy import PrivateTraining
from benchmarks import report
from benchmarks.contest import reason
from benchmarks.memory import M_MMAP_THRESHOLD, resident

OURS, MODES, MAX_NORM, DELTA = "backjac", ("hooks", "ghost", "functorch", "ew"), 1.0, 1e-5


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    timed_batch: int
    rounds: int
    train_items: int
    batch: int
    steps: int
    lr: float
    epsilon: float
    seeds: int


def cnn():
    """That of Opacus's MNIST example."""
    pooled = lambda *sizes: [nn.Conv2d(*sizes), nn.ReLU(), nn.MaxPool2d(2, 1)]  # noqa: E731
    head = nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(*pooled(1, 16, 8, 2, 3), *pooled(16, 32, 4, 2), *head)


def digits():
    from sklearn.datasets import load_digits

    found = load_digits()
    images = torch.tensor(found.images[:, None] / 8 - 1, dtype=torch.float32)
    return F.interpolate(images, 28, mode="bilinear"), torch.tensor(found.target)


class Lora(nn.Module):
    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.net = get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config)

    def forward(self, ids):
        return self.net(input_ids=ids, use_cache=False).logits


def topics(length=32):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())[:100_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, verbose=False).input_ids)
    rows = ids[: len(ids) - len(ids) % (length + 1)].view(-1, length + 1)
    return rows[:, :-1], rows[:, 1:]


TASKS = {
    "small CNN": Task(cnn, digits, 256, rounds=30, train_items=1400, batch=200, steps=100, lr=0.01, epsilon=4, seeds=8),
    "distilgpt2, LoRA": Task(
        Lora, topics, 8, rounds=8, train_items=320, batch=8, steps=20, lr=0.003, epsilon=8, seeds=4
    ),
}


def mean_loss(logits, y, criterion=F.cross_entropy, **options):
    return criterion(logits.flatten(0, -2), y.flatten(), **options)


def start(name, task, data, batch, steps, epsilon=None, seed=0):
    """The model, an iterator of its steps, and a function that gives the ε spent."""
    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    model = task.model().train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], task.lr)
    if name != OURS:
        return model, *with_opacus(name, model, optimizer, data, batch, steps, epsilon)
    budget = {"epsilon": epsilon} if epsilon else {"noise_multiplier": 1.0}
    settings = {"batch_size": batch, "steps": steps, "max_norm": MAX_NORM, "delta": DELTA, "progress": False, **budget}
    loss = lambda batch: mean_loss(model(batch[0]), batch[1])  # noqa: E731
    private = PrivateTraining(model, optimizer, data, loss, generator=torch.Generator().manual_seed(seed), **settings)
    return model, iter(private), private.epsilon


def with_opacus(mode, model, optimizer, data, batch, steps, epsilon):
    from opacus import PrivacyEngine
    from opacus.accountants.utils import get_noise_multiplier

    target = {"target_epsilon": epsilon, "target_delta": DELTA, "sample_rate": batch / len(data), "steps": steps}
    noise = get_noise_multiplier(**target, accountant="prv") if epsilon else 1.0
    engine, criterion = PrivacyEngine(accountant="prv"), nn.CrossEntropyLoss()
    parts = {"module": model, "optimizer": optimizer, "criterion": criterion, "data_loader": DataLoader(data, batch)}
    model, optimizer, *ghost, loader = engine.make_private(
        **parts, noise_multiplier=noise, max_grad_norm=MAX_NORM, grad_sample_mode=mode
    )

    def train():
        batches = (each for _ in range(steps) for each in loader)
        for _, (x, y) in zip(range(steps), batches):
            optimizer.zero_grad()
            logits = model(x)
            shape = {"shape": logits.shape} if ghost and logits.dim() == 3 else {}
            mean_loss(logits, y, *ghost, **shape).backward()
            del logits
            optimizer.step()
            yield

    return train(), lambda: engine.get_epsilon(DELTA)


def timed_steps(name, task):
    data = TensorDataset(*(each[: task.timed_batch] for each in task.data()))
    return start(name, task, data, task.timed_batch, steps=99)[1]


def seconds(steps):
    begin = time.perf_counter()
    next(steps)
    return time.perf_counter() - begin


def peak(name, title):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    task = TASKS[title]
    next(start(name, task._replace(model=cnn), TensorDataset(*(t[:8] for t in digits())), 8, 1)[1])  # loads the code
    steps = timed_steps(name, task)
    before = resident("RssAnon")  # weights that are mapped from a file are read in only by the first step
    next(steps)
    Path("/proc/self/clear_refs").write_text("5")
    next(steps)
    return (resident("VmHWM") - resident("RssFile") - before) / 1e6


def cost(tasks):
    report.print_header("Model, batch", "Contestant", "Step, ms", "Over backjac's", "Peak, MB", "First step, ms")
    for title, task in tasks.items():
        running, first, failures = {}, {}, {}
        for name in (OURS, *MODES):
            try:
                first[name] = seconds(steps := timed_steps(name, task))
                running[name] = steps
            except Exception as exception:  # noqa: BLE001 - the report gives the reason
                failures[name] = reason(exception)
        rounds = [{name: seconds(steps) for name, steps in running.items()} for _ in range(task.rounds)]
        medians = {name: statistics.median(each[name] for each in rounds) for name in running}
        fastest = min(medians.keys() - {OURS}, key=medians.get)
        running.clear()
        for name, median in medians.items():
            megabytes = None
            if name in (OURS, fastest):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    megabytes = process.submit(peak, name, title).result()
            figures = map(report.figure, (1e3 * median, median / medians[OURS], megabytes, 1e3 * first[name]))
            report.print_row(f"{title}, {task.timed_batch}", label(name), *figures)
        for name, why in failures.items():
            report.print_row(f"{title}, {task.timed_batch}", label(name), why, "-", "-", "-")


def quality(tasks):
    report.print_header("Model", "Contestant", "ε", "Seeds", "Held-out loss before", "After", "Its deviation")
    for title, task in tasks.items():
        x, y = task.data()
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        chosen, others = order[: task.train_items], order[task.train_items :][: 8 * task.batch]

        @torch.no_grad()
        def held_out(model, x=x[others], y=y[others]):
            return mean_loss(model.eval()(x), y).item()

        for name in (OURS, "hooks"):
            untrained, losses = [], []
            for seed in range(task.seeds):
                data = TensorDataset(x[chosen], y[chosen])
                model, steps, epsilon = start(name, task, data, task.batch, task.steps, task.epsilon, seed)
                untrained += [] if seed else [held_out(model)]
                model.train()
                list(steps)
                losses.append(held_out(model))
            figures = (f"{each:.3f}" for each in (*untrained, statistics.mean(losses), statistics.stdev(losses)))
            report.print_row(title, label(name), f"{epsilon():.2f}", task.seeds, *figures)


def label(name):
    return name if name == OURS else f"Opacus, {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="cost, quality; by default both")
    parser.add_argument("--model", default="", help="only the models whose name holds this")
    args = parser.parse_args()
    print(report.hardware(torch.device("cpu")))
    for part in args.parts or ("cost", "quality"):
        {"cost": cost, "quality": quality}[part]({title: task for title, task in TASKS.items() if args.model in title})


if __name__ == "__main__":
    main()
