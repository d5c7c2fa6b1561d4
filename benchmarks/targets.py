"""The cells of the speed table: their targets, and the peers' modes that are run.

Listed are the modes that could be the fastest, each library's best, and those that cannot run a workload, so that the
report says why. ``--all-modes`` runs the rest.
"""

from typing import NamedTuple


class Cell(NamedTuple):
    task: str
    workload: str
    speedup: float | None  #: to reach over the fastest peer
    budget: float | None  #: the most that backjac should cost, in plain gradients
    peers: list[str]
    note: str | None = None
    repeats: int | None = None


def _over(task, workload, speedup, peer_cost, peers, note=None):
    """``peer_cost`` is that of the fastest peer known when the target was set, on two CPU cores.

    The budget is what the speed-up meant then. Faster modes of the peers have been added since.
    """
    return Cell(task, workload, speedup, peer_cost / speedup, peers, note)


def _chunks(name, *sizes):
    return [f"{name}, chunks of {size}" for size in sizes]


BACKPACK, CONVERTER, CURVLINOPS = "BackPACK", "BackPACK converter", "curvlinops"
HOOKS, EW, GHOST, FAST_CLIPPING = "Opacus hooks", "Opacus ew", "Opacus ghost", "Opacus fast clipping"
GRAD, VJP, JACREV, SUM = "vmap(grad)", "vmap(vjp)", "vmap(jacrev)", "jacrev of the sum"
PRODUCTS = [CURVLINOPS, "jvp + vjp", "linearize + vjp"]

CELLS = [
    _over("BatchGrad", "3c3d", 1.5, 2.5, [BACKPACK, EW, GRAD]),
    _over("BatchGrad", "mlp", 3.5, 36, [BACKPACK, EW, GRAD]),
    _over("BatchGrad", "resnet", 1.05, 1.4, [BACKPACK, HOOKS, EW, GRAD]),
    _over("BatchGrad", "autoencoder", 1.0, 1.2, [BACKPACK, HOOKS, EW, GRAD]),
    _over("BatchGrad", "gpt", 1.1, 1.5, [BACKPACK, HOOKS, EW, GRAD]),
    _over("BatchL2Grad", "mlp", 1.1, 1.3, [BACKPACK, GHOST]),
    _over("BatchL2Grad", "3c3d", 1.1, 1.5, [BACKPACK, GHOST, *_chunks(GRAD, 16)]),
    _over("BatchL2Grad", "resnet", 1.0, 1.3, [BACKPACK, FAST_CLIPPING, GRAD]),
    _over("BatchL2Grad", "gpt", 1.15, 1.4, [BACKPACK, GHOST, FAST_CLIPPING, *_chunks(GRAD, 4)]),
    _over("Variance", "mlp", 1.4, 2.4, [BACKPACK]),
    _over("Variance", "3c3d", 4.5, 7.0, [BACKPACK, EW, *_chunks(GRAD, 8)]),
    _over("Variance", "resnet", 5, 8.5, [BACKPACK, HOOKS, GRAD, *_chunks(GRAD, 16)]),
    _over("DiagGGNExact", "mlp", 1.4, 3.7, [BACKPACK]),
    _over("DiagGGNExact", "3c3d", 2, 11.6, [BACKPACK]),
    _over("DiagGGNExact", "resnet", 2, 15.3, [CONVERTER, *_chunks(VJP, 2)]),
    _over("DiagGGNMC", "mlp", 1.2, 1.9, [BACKPACK]),
    _over("DiagGGNMC", "3c3d", 1.25, 2.0, [BACKPACK, *_chunks(VJP, 8)]),
    _over("DiagGGNMC", "resnet", 1.35, 2.7, [CONVERTER, *_chunks(VJP, 16)]),
    Cell("DiagGGNMC", "gpt", None, 2.2, [BACKPACK, *_chunks(VJP, 4)]),
    _over("KFAC", "mlp", 1.1, 2.3, [BACKPACK, CURVLINOPS]),
    _over("KFAC", "3c3d", 1.2, 2.6, [BACKPACK, CURVLINOPS], "BackPACK's B for a convolution is a cheaper matrix."),
    _over("KFAC", "resnet", 1.3, 4.4, [CONVERTER, CURVLINOPS], "curvlinops leaves out BatchNorm."),
    Cell("KFAC", "gpt", None, 2.5, [BACKPACK, CURVLINOPS], "curvlinops leaves out norms, embeddings and the head."),
    _over("GGN-product", "mlp", 1.3, 1.8, [*PRODUCTS, BACKPACK, "vjp + vjp"]),
    _over("GGN-product", "3c3d", 1.4, 2.0, [*PRODUCTS, BACKPACK, "vjp + vjp"]),
    _over("GGN-product", "resnet", 1.4, 2.1, PRODUCTS),
    _over("input_jacobian", "mlp", 1.0, 3.5, [JACREV, SUM]),
    _over("input_jacobian", "3c3d", 1.8, 8.4, _chunks(JACREV, 16) + _chunks(SUM, 1)),
    _over("input_jacobian", "resnet", 2, 10.6, _chunks(JACREV, 4) + _chunks(SUM, 1)),
    _over("input_jacobian", "field", 1.0, 2.1, ["vmap(jacfwd)"]),
    _over("param_jacobian", "mlp", 3, 86, [JACREV]),
    _over("param_jacobian", "3c3d", 1.8, 16, [JACREV]),
    _over("ntk", "mlp", 150, 331, ["contraction"]),
    _over("ntk", "3c3d", 4, 28, ["contraction"]),
    Cell("ClippedGradSum", "mlp", 1.0, 1.6, [GHOST]),
    Cell("ClippedGradSum", "gpt", 1.0, 1.5, [GHOST, FAST_CLIPPING, *_chunks(GRAD, 4)]),
    Cell("ClippedGradSum", "gpt-untied", 1.0, 1.5, [GHOST, *_chunks(GRAD, 4)]),
    Cell("extend-only", "mlp", None, 1.03, []),
    Cell("extend-only", "3c3d", None, 1.03, [], repeats=30),
    Cell("extend-only", "resnet", None, 1.03, [], repeats=15),
    Cell("extend-only", "gpt", None, 1.03, [], repeats=15),
]
