"""EKFAC factors and pairwise scores, by backjac and by kronfluence.

Both compute the same numbers: the empirical Fisher draws nothing, and the layers have no biases, which kronfluence
would fold into their weights. Both get the same batches, and all queries in one. kronfluence runs with its defaults
otherwise, and saves its factors to a temporary folder, as it must.
"""

import copy
import logging
import statistics
import tempfile
import time
import warnings
from importlib import metadata
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import backjac
from backjac.operators import Kronecker
from benchmarks import report

DAMPING = 1e-3  # for the mean over the samples
TOLERANCE = 0.01
TARGET = 2.0


class Workload(NamedTuple):
    model: nn.Module
    train: TensorDataset
    queries: TensorDataset
    batch_size: int

    @property
    def layers(self):
        return [name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]


def _workload(model, x, y, queries, batch_size):
    return Workload(
        model.eval(), TensorDataset(x[queries:], y[queries:]), TensorDataset(x[:queries], y[:queries]), batch_size
    )


def _linear(*sizes):
    return nn.Linear(*sizes, bias=False)


def mlp():
    """784-256-256-10; 1,024 training samples, 64 queries."""
    model = nn.Sequential(_linear(784, 256), nn.ReLU(), _linear(256, 256), nn.ReLU(), _linear(256, 10))
    return _workload(model, torch.randn(1088, 784), torch.randint(10, (1088,)), 64, 128)


def cnn():
    """Three 3 x 3 convolutions of 32, 64 and 64 channels on 32 x 32 images; 512 training samples, 32 queries."""
    layers = []
    for channels in ((3, 32), (32, 64), (64, 64)):
        layers += nn.Conv2d(*channels, 3, padding=1, bias=False), nn.ReLU(), nn.AvgPool2d(2)
    model = nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), _linear(256, 10))
    return _workload(model, torch.randn(544, 3, 32, 32), torch.randint(10, (544,)), 32, 64)


class _Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention, self.out = _linear(width, 3 * width), _linear(width, width)
        self.up, self.down = _linear(width, 4 * width), _linear(4 * width, width)

    def forward(self, x):
        heads = self.attention(F.rms_norm(x, x.shape[-1:])).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.rms_norm(x, x.shape[-1:]))))


def transformer():
    """Two layers of width 192 on 64 tokens; 256 training samples, 16 queries."""
    model = nn.Sequential(nn.Embedding(512, 192).requires_grad_(False), _Layer(192), _Layer(192), _linear(192, 512))
    tokens = torch.randint(512, (272, 65))
    return _workload(model, tokens[:, :-1], tokens[:, 1:], 16, 16)


WORKLOADS = {make.__name__: make for make in (mlp, cnn, transformer)}


def loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")


def by_backjac(workload):
    """Returns a generator function: it yields once the factors are there, and then the scores."""
    model, samples = workload.model, len(workload.train)

    def run():
        train, queries = DataLoader(workload.train, workload.batch_size), workload.queries.tensors
        curvature = Kronecker(model, loss, train, kind="empirical", ekfac=True)
        yield
        yield samples * backjac.influence(model, loss, train, queries, curvature=curvature, damping=samples * DAMPING)

    return run


def by_kronfluence(workload):
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            return loss(model(batch[0]), batch[1])

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return workload.layers

    model = prepare_model(copy.deepcopy(workload.model), Classification())
    factors, scores = FactorArguments(use_empirical_fisher=True), ScoreArguments(damping_factor=DAMPING)

    def run():
        with tempfile.TemporaryDirectory() as folder:
            options = {"cpu": True, "disable_tqdm": True, "log_level": logging.ERROR, "output_dir": folder}
            analyzer = Analyzer("benchmark", model, Classification(), **options)
            analyzer.fit_all_factors("ekfac", workload.train, workload.batch_size, factor_args=factors)
            yield
            data = workload.queries, workload.train, len(workload.queries), workload.batch_size
            analyzer.compute_pairwise_scores("scores", "ekfac", *data, score_args=scores)
            yield analyzer.load_pairwise_scores("scores")["all_modules"]

    return run


def _timed(run, clock):
    start, steps = clock(), run()
    next(steps)
    middle, scores = clock(), next(steps)
    return (middle - start, clock() - middle), scores


def measure(args):
    warnings.filterwarnings("ignore", module="kronfluence|torch")
    clock, results = time.process_time if args.cpu_time else time.perf_counter, {}
    peer = f"kronfluence {metadata.version('kronfluence')}"
    titles = "backjac: factors + scores, s", f"{peer}, s", "Speed-up", f"At least {TARGET:g}", "Relative difference"
    report.print_header("Workload", *titles)
    for name in args.workload:
        torch.manual_seed(0)
        workload = WORKLOADS[name]()
        runs = by_backjac(workload), by_kronfluence(workload)
        rounds = [[_timed(run, clock) for run in runs] for _ in range(args.repeats)]
        ours, theirs = ([statistics.median(each[i][0][stage] for each in rounds) for stage in (0, 1)] for i in (0, 1))
        (_, found), (_, expected) = rounds[0]
        difference, speedup = float((found - expected).norm() / expected.norm()), sum(theirs) / sum(ours)
        times = (" + ".join(map(report.figure, each)) for each in (ours, theirs))
        verdict = report.verdict(speedup >= TARGET and difference <= TOLERANCE)
        report.print_row(name, *times, report.figure(speedup), verdict, f"{difference:.0e}")
        results[name] = {"backjac": ours, "kronfluence": theirs, "speedup": speedup, "difference": difference}
    return results
