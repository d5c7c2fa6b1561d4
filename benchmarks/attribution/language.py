"""The linear datamodeling score of a small language model, beside bergson and kronfluence.

It is defined as in `quality`, with the query's loss as the outcome. Nothing is tuned: all dampings are defaults.
"""

import tempfile
import warnings
from pathlib import Path

import torch

import backjac
from backjac.operators import GGN, Kronecker
from benchmarks import report
from benchmarks.attribution import peers, retraining
from benchmarks.attribution.quality import rank_correlations
from benchmarks.attribution.retraining import loss

STEPS = 3
INDEX, REFINED = "backjac: the index", "backjac: `influence`, GGN solved with EKFAC"
STEPPED = f"{REFINED}, `max_iter={STEPS}`"


def methods(study, folder, solved):
    """Each one's name and scores. Whole solves are slow, so they take only the first ``solved`` queries."""
    model, size = study.model, peers.bergson_bytes(study.model) // 2
    train, queries = ([(batch, batch) for batch in tokens.split(128)] for tokens in (study.train, study.queries))
    for name, scores in peers.bergson_scores(folder, model, study.train, study.queries).items():
        yield f"bergson: {name}", scores
    for name, curvature in ((f"{INDEX}, `curvature=None`", None), (INDEX, "auto")):
        index = backjac.GradientIndex.build(
            tempfile.mkdtemp(dir=folder), model, loss, train, curvature=curvature, size=size
        )
        yield name, index.scores(model, loss, queries)
    for name, scores in peers.kronfluence_scores(model, loss, study.train, study.queries).items():
        yield f"kronfluence: {name}", scores
    ekfac = Kronecker(model, loss, train, ekfac=True)
    yield "backjac: `influence`, EKFAC", backjac.influence(model, loss, train, queries, curvature=ekfac)
    ggn, few = GGN(model, loss, (study.train, study.train)), study.queries[:solved]
    yield STEPPED, backjac.influence(model, loss, train, queries, curvature=ggn, solver={"max_iter": STEPS})
    if solved:
        yield REFINED, backjac.influence(model, loss, train, (few, few), curvature=ggn)


def _summary(values):
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def measure(args):
    warnings.filterwarnings("ignore", module="bergson|kronfluence|torch")
    warnings.filterwarnings("ignore", category=backjac.errors.ConvergenceWarning)
    study, found = retraining.study(args.out), {}
    torch.manual_seed(0)
    print(f"\nBoth indexes keep {peers.bergson_bytes(study.model):,} bytes for each sample.")
    report.print_header("Scores", "Queries", "LDS ± its standard error over the queries")
    with tempfile.TemporaryDirectory() as folder:
        for name, scores in methods(study, Path(folder), args.solved):
            found[name] = rank_correlations(-scores.T[study.halves].sum(1), study.outcomes[:, : len(scores)])
            report.print_row(name, len(scores), _summary(found[name]))
    report.print_header("Ours", "The peer's best", "Difference on the same queries", "Above")
    for ours, peer in (INDEX, "bergson"), (STEPPED, "kronfluence"), (REFINED, "kronfluence"):
        if ours not in found:
            continue
        best = max((name for name in found if name.startswith(peer)), key=lambda name: found[name].mean())
        gains = found[ours] - found[best][: len(found[ours])]
        report.print_row(ours, best, _summary(gains), report.verdict(bool(gains.mean() > 0)))
    return {name: values.tolist() for name, values in found.items()}
