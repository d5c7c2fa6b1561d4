"""What is measured: for each quantity, backjac's contestant and every mode of every peer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from benchmarks import workloads
from benchmarks.contest import Problem
from benchmarks.contestants import func, ours, peers, plain
from benchmarks.contestants.common import MAX_NORM, kronecker_summary, traces

OURS, WITHOUT_GRAD, GRADIENT = "backjac", "backjac without .grad", "plain gradient"
FILL_NO_GRAD = "vmap", "Opacus ew", "curvlinops"  #: how the names of such peers begin


def untied_gpt(batch=16):
    """Opacus's ghost clipping refuses tied weights."""
    model, *rest = workloads.gpt(batch)
    model.tokens.weight = nn.Parameter(model.tokens.weight.detach().clone())
    return model, *rest


WORKLOADS = workloads.WORKLOADS | {"gpt-untied": untied_gpt}


@dataclass(frozen=True)
class Task:
    ours: Callable
    peers: dict[str, Callable]
    judge: Callable | None = None  #: plain autograd, where it is quick; without it, backjac and the peers must agree
    baselines: dict[str, Callable] = field(default_factory=dict)
    without_grad: Callable | None = None  #: backjac's public way to the same result that fills no .grad
    batch: int | None = None
    reduction: str = "mean"

    def problem(self, workload, device, batch=None):
        problem = Problem.of(workload, device, batch or self.batch)
        problem.lossfunc.reduction = self.reduction
        return problem

    def opponents(self, peer):
        """backjac's contestants that do at least this peer's job."""
        return [OURS, WITHOUT_GRAD] if self.without_grad and peer.startswith(FILL_NO_GRAD) else [OURS]


def _chunked(name, contestant, *sizes):
    return {name: contestant} | {f"{name}, chunks of {size}": partial(contestant, chunk=size) for size in sizes}


def _backpack(name, **settings):
    return {
        "BackPACK": peers.backpack_extension(name, **settings),
        "BackPACK converter": peers.backpack_extension(name, converter=True, **settings),
    }


def _opacus(contestant):
    return {f"Opacus {mode}": partial(contestant, mode=mode) for mode in ("hooks", "functorch", "ew")}


def _opacus_clipping(contestant):
    return {"Opacus ghost": contestant, "Opacus fast clipping": partial(contestant, ghost=False)}


TASKS = {
    "BatchGrad": Task(
        ours.extension("BatchGrad"),
        _backpack("BatchGrad") | _opacus(peers.opacus_batch_grad) | _chunked("vmap(grad)", func.batch_grad, 8),
        judge=plain.batch_grad,
        baselines={"loop over samples": plain.batch_grad},
        without_grad=ours.jacobian_of_losses,
    ),
    "BatchL2Grad": Task(
        ours.extension("BatchL2Grad"),
        _backpack("BatchL2Grad")
        | _opacus_clipping(peers.opacus_batch_l2)
        | _chunked("vmap(grad)", func.batch_l2, 4, 8, 16),
        judge=plain.batch_l2,
    ),
    "Variance": Task(
        ours.extension("Variance"),
        _backpack("Variance") | _opacus(peers.opacus_variance) | _chunked("vmap(grad)", func.variance, 8, 16),
    ),
    "DiagGGNExact": Task(
        ours.extension("DiagGGNExact"),
        _backpack("DiagGGNExact") | {"vmap(vjp), chunks of 2": partial(func.diag_ggn_exact, chunk=2)},
    ),
    "DiagGGNMC": Task(
        ours.extension("DiagGGNMC", summary=traces),
        _backpack("DiagGGNMC", summary=traces) | _chunked("vmap(vjp)", func.diag_ggn_mc, 4, 8, 16),
        judge=plain.diag_ggn_mc,
        without_grad=ours.sampled_diagonal,
    ),
    "KFAC": Task(
        ours.extension("KFAC", summary=kronecker_summary),
        {
            "BackPACK": peers.backpack_kfac,
            "BackPACK converter": partial(peers.backpack_kfac, converter=True),
            "curvlinops": peers.curvlinops_kfac,
        },
        without_grad=ours.kronecker_factors,
    ),
    "GGN-product": Task(
        ours.ggn_product,
        {
            "BackPACK": peers.backpack_ggn_product,
            "curvlinops": peers.curvlinops_ggn_product,
            **{f"{push} + vjp": partial(func.ggn_product, push=push) for push in ("jvp", "linearize", "vjp")},
        },
    ),
    "input_jacobian": Task(
        ours.input_jacobian,
        _chunked("vmap(jacrev)", func.input_jacobian, 4, 8, 16)
        | _chunked("jacrev of the sum", func.input_jacobian_of_sum, 1)
        | {"vmap(jacfwd)": partial(func.input_jacobian, forward_mode=True)},
        baselines={
            "input repeated per output": plain.input_jacobian_by_repeating,
            "loop over outputs": plain.input_jacobian_by_loop,
        },
    ),
    "param_jacobian": Task(ours.param_jacobian, _chunked("vmap(jacrev)", func.param_jacobian, 4), batch=32),
    "ntk": Task(ours.ntk, {"contraction": func.ntk_by_contraction, "vector products": func.ntk_by_products}, batch=32),
    "ClippedGradSum": Task(
        ours.extension("ClippedGradSum", MAX_NORM),
        _opacus_clipping(peers.opacus_clipped_grad_sum) | _chunked("vmap(grad)", func.clipped_grad_sum, 4),
        judge=plain.clipped_grad_sum,
        reduction="sum",
    ),
    "extend-only": Task(ours.extended_gradient, {}, judge=plain.gradient),
}
