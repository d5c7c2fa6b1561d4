"""The cells of the speed table: a task, a workload, and the peers' modes that are run.

Listed are the modes that could be the fastest, each library's best, and those that cannot run a workload, so that the
report says why. ``--all-modes`` runs the rest.
"""

from typing import NamedTuple


class Cell(NamedTuple):
    task: str
    workload: str
    peers: list[str]
    note: str | None = None
    repeats: int | None = None


def _chunks(name, *sizes):
    return [f"{name}, chunks of {size}" for size in sizes]


BACKPACK, CONVERTER, CURVLINOPS = "BackPACK", "BackPACK converter", "curvlinops"
HOOKS, EW, GHOST, FAST_CLIPPING = "Opacus hooks", "Opacus ew", "Opacus ghost", "Opacus fast clipping"
GRAD, VJP, JACREV, SUM = "vmap(grad)", "vmap(vjp)", "vmap(jacrev)", "jacrev of the sum"
PRODUCTS = [CURVLINOPS, "jvp + vjp", "linearize + vjp"]

CELLS = [
    Cell("BatchGrad", "3c3d", [BACKPACK, EW, GRAD]),
    Cell("BatchGrad", "mlp", [BACKPACK, EW, GRAD], repeats=11),  # page faults dominate, and their cost varies
    Cell("BatchGrad", "resnet", [BACKPACK, HOOKS, EW, GRAD]),
    Cell("BatchGrad", "autoencoder", [BACKPACK, HOOKS, EW, GRAD]),
    Cell("BatchGrad", "gpt", [BACKPACK, HOOKS, EW, GRAD]),
    Cell("BatchL2Grad", "mlp", [BACKPACK, GHOST]),
    Cell("BatchL2Grad", "3c3d", [BACKPACK, GHOST, *_chunks(GRAD, 16)]),
    Cell("BatchL2Grad", "resnet", [BACKPACK, FAST_CLIPPING, GRAD]),
    Cell("BatchL2Grad", "gpt", [BACKPACK, GHOST, FAST_CLIPPING, *_chunks(GRAD, 4)]),
    Cell("Variance", "mlp", [BACKPACK]),
    Cell("Variance", "3c3d", [BACKPACK, EW, *_chunks(GRAD, 8)]),
    Cell("Variance", "resnet", [BACKPACK, HOOKS, GRAD, *_chunks(GRAD, 16)]),
    Cell("DiagGGNExact", "mlp", [BACKPACK]),
    Cell("DiagGGNExact", "3c3d", [BACKPACK]),
    Cell("DiagGGNExact", "resnet", [CONVERTER, *_chunks(VJP, 2)]),
    Cell("DiagGGNMC", "mlp", [BACKPACK]),
    Cell("DiagGGNMC", "3c3d", [BACKPACK, *_chunks(VJP, 8)]),
    Cell("DiagGGNMC", "resnet", [CONVERTER, *_chunks(VJP, 16)]),
    Cell("DiagGGNMC", "gpt", [BACKPACK, *_chunks(VJP, 4)]),
    Cell("KFAC", "mlp", [BACKPACK, CURVLINOPS]),
    Cell("KFAC", "3c3d", [BACKPACK, CURVLINOPS], "BackPACK's B for a convolution is a cheaper matrix."),
    Cell("KFAC", "resnet", [CONVERTER, CURVLINOPS], "curvlinops and `Kronecker` leave out BatchNorm."),
    Cell("KFAC", "gpt", [BACKPACK, CURVLINOPS], "curvlinops and `Kronecker` leave out norms, embeddings and the head."),
    Cell("GGN-product", "mlp", [*PRODUCTS, BACKPACK, "vjp + vjp"]),
    Cell("GGN-product", "3c3d", [*PRODUCTS, BACKPACK, "vjp + vjp"]),
    Cell("GGN-product", "resnet", PRODUCTS),
    Cell("input_jacobian", "mlp", [JACREV, SUM]),
    Cell("input_jacobian", "3c3d", _chunks(JACREV, 16) + _chunks(SUM, 1)),
    Cell("input_jacobian", "resnet", _chunks(JACREV, 4) + _chunks(SUM, 1)),
    Cell("input_jacobian", "field", ["vmap(jacfwd)"]),
    Cell("param_jacobian", "mlp", [JACREV]),
    Cell("param_jacobian", "3c3d", [JACREV]),
    Cell("ntk", "mlp", ["contraction"]),
    Cell("ntk", "3c3d", ["contraction"]),
    Cell("ClippedGradSum", "mlp", [GHOST]),
    Cell("ClippedGradSum", "gpt", [GHOST, FAST_CLIPPING, *_chunks(GRAD, 4)]),
    Cell("ClippedGradSum", "gpt-untied", [GHOST, *_chunks(GRAD, 4)]),
    Cell("extend-only", "mlp", []),
    Cell("extend-only", "3c3d", [], repeats=30),
    Cell("extend-only", "resnet", [], repeats=15),
    Cell("extend-only", "gpt", [], repeats=15),
]
