"""The linear datamodeling score (Park et al., 2023) of an MLP on scikit-learn's digits.

The model is trained afresh on random halves of the training set. A method predicts a query's margin after such a
training by the sum of its scores over that half. The LDS is the rank correlation between prediction and outcome over
the halves, averaged over the queries: 0 by chance, and 1 at best. No method's damping is tuned: it is the weight decay.
"""

import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from sklearn.datasets import load_digits
from torch import nn

import backjac
from backjac.extensions import ProjectedGrad
from backjac.operators import Kronecker
from benchmarks import report

TRAIN, QUERIES, WIDTH = 800, 200, 32
HALVES, SEEDS = 64, 3  # each half's outcome is a mean over that many initialisations
DECAY, STEPS, SIZE = 1e-3, 200, 256


def new_model():
    return nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))


def trained(x, y):
    """One model for each of the data sets ``[K, N, ...]``, as stacked parameters and their forward pass."""
    template = new_model()
    parameters, _ = torch.func.stack_module_state([new_model() for _ in x])
    forward = torch.vmap(lambda own, x: torch.func.functional_call(template, own, x))
    optimizer = torch.optim.Adam(parameters.values(), 0.03, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (len(x) * F.cross_entropy(forward(parameters, x).mT, y)).backward()
        optimizer.step()
        schedule.step()
    return parameters, forward


@torch.no_grad()
def margins(parameters, forward, x, y):
    """``[K, Q]``: the log-odds of the right class."""
    logits = forward(parameters, x.expand(len(parameters["0.bias"]), -1, -1))
    is_right = F.one_hot(y, 10).bool()
    return logits[:, is_right] - logits.masked_fill(is_right, -torch.inf).logsumexp(2)


def projections(model, x, y):
    with backjac.extract(ProjectedGrad(SIZE)):
        F.cross_entropy(backjac.extend(model)(x), y, reduction="sum").backward()
    return torch.cat([p.projected_grad for p in model.parameters()], 1)


def methods(model, train, queries):
    """The scores ``[Q, M]`` of each."""
    loss = nn.CrossEntropyLoss()
    ours, theirs = projections(model, *queries), projections(model, *train)
    fisher = theirs.T @ theirs / len(theirs) + DECAY * torch.eye(theirs.shape[1])
    ekfac = Kronecker(model, loss, train, kind="ggn", ekfac=True)
    return {
        "Dot products": backjac.influence(model, loss, train, queries),
        f"Dot products of `ProjectedGrad({SIZE})`": ours @ theirs.T,
        "The same, whitened by their second moment": ours @ torch.linalg.solve(fisher, theirs.T),
        "EKFAC": backjac.influence(model, loss, train, queries, curvature=ekfac, damping=DECAY),
    }


def rank_correlations(first, second):
    """Spearman's, between the columns of two matrices."""
    first, second = (torch.tensor(rankdata(each, axis=0)) for each in (first, second))
    return F.cosine_similarity(first - first.mean(0), second - second.mean(0), dim=0)


def measure(args):
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.data))
    x, y = torch.tensor(digits.data / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]
    train, queries = (x[:TRAIN], y[:TRAIN]), (x[-QUERIES:], y[-QUERIES:])

    model = new_model()
    model.load_state_dict({name: p[0] for name, p in trained(x[None, :TRAIN], y[None, :TRAIN])[0].items()})
    accuracy = float((model(queries[0]).argmax(1) == queries[1]).float().mean())
    halves = torch.stack([torch.randperm(TRAIN)[: TRAIN // 2] for _ in range(HALVES)])
    outcomes = torch.stack([margins(*trained(x[halves], y[halves]), *queries) for _ in range(SEEDS)]).mean(0)

    print(f"\nAccuracy on the {QUERIES} queries: {accuracy:.1%}")
    report.print_header("Scores", "LDS", "Standard error over the queries")
    results = {}
    for name, scores in methods(model, train, queries).items():
        correlations = rank_correlations(scores.T[halves].sum(1), outcomes)
        results[name] = {"lds": float(correlations.mean()), "error": float(correlations.std() / QUERIES**0.5)}
        report.print_row(name, f"{results[name]['lds']:.2f}", f"{results[name]['error']:.3f}")
    return results
