"""What a training step would ask of an H100, counted on the ``meta`` device: an estimate, never a measurement.

The models and the prices are those of `benchmarks.large.roofline`. A call of a ``foreach`` operation counts as one
kernel, and time in Python is left out.
"""

import argparse
from unittest import mock

import torch
from transformers.pytorch_utils import Conv1D

from backjac import optim
from benchmarks.large import roofline
from benchmarks.large.models import MODELS

CUBES = {"linalg_cholesky_ex": 1 / 3, "linalg_solve_triangular": 1}  # operations for a matrix of size n, over n³
SOLVER_FLOPS = 7e12  # what an H100 reached in batched Cholesky and triangular solves of sizes 768 and 3072
PERIODS = {"KFAC": (10, 20, 50), "DiagonalNewton": (10,)}


class StepRoofline(roofline.Roofline):
    """Also prices decompositions, and answers what the optimizer reads back: 1.0, or the weights' axis of inputs."""

    def __init__(self, input_axis):
        super().__init__()
        self.input_axis = input_axis

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else self.input_axis
        if name in CUBES:
            self.seconds[name] += CUBES[name] * args[0].numel() * args[0].shape[-1] / SOLVER_FLOPS
        return super().__torch_dispatch__(func, types, args, kwargs)


def _values(tensor, tolist=torch.Tensor.tolist):
    return tolist(torch.ones(tensor.shape) if tensor.is_meta else tensor)


# Values on meta say nothing. These models are trained from scratch, on batches large enough for dense factors.
@mock.patch("backjac.optim._kronecker.is_trained_model", lambda _: False)
@mock.patch("backjac.optim._bounds.is_trained", lambda _: False)
@mock.patch("backjac.optim._factors.WIDE", 2**31)
def count_step(workload, optimizer):
    """The counts of the forward and backward pass, and of ``step``."""
    backward = roofline.count(lambda _: lambda: workload.loss().backward(), workload)
    is_transposed = any(isinstance(module, Conv1D) for module in workload.model.modules())
    with StepRoofline(0 if is_transposed else 1) as step, mock.patch("torch.Tensor.tolist", _values):
        optimizer.step()
    return backward, step


def rows(name):
    workload = MODELS[name]("meta")
    model = workload.model.bfloat16()
    workload = workload._replace(x=workload.x.bfloat16() if workload.x.is_floating_point() else workload.x)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradient = roofline.count(lambda _: lambda: workload.loss().backward(), workload).seconds.total()
    # Fused AdamW with float32 moments reads four numbers for each parameter and writes three.
    adamw = gradient + sum(p.numel() * (3 * p.element_size() + 16) for p in parameters) / roofline.BYTES
    for kind, periods in PERIODS.items():
        optimizer = getattr(optim, kind)(model)
        optimizer._choose = lambda _, own=optimizer: own._curvature.quantity(None, None)  # meta has no generator
        count_step(workload, optimizer)  # creates the state
        measuring = count_step(workload, optimizer)
        optimizer._shared["steps"] = 1001
        ordinary = count_step(workload, optimizer)
        optimizer.close()
        slow, fast = (sum(part.seconds.total() for part in parts) / adamw for parts in (measuring, ordinary))
        means = ", ".join(f"{fast + (slow - fast) / period:.2f} at {period}" for period in periods)
        yield f"| {name} | {1000 * adamw:.0f} | {kind} | {fast:.2f} | {slow:.2f} | {means} | {ordinary[1].kernels} |"


def main(args: argparse.Namespace) -> None:
    print("Estimated steps on an H100, in multiples of AdamW's\n")
    print("| Model | AdamW, ms | Optimizer | Ordinary | Measuring | Mean, by period | Kernels in an ordinary `step` |")
    print("|---|--:|---|--:|--:|---|--:|")
    for name in ("gpt2", "vit"):
        for row in rows(name):
            print(row, flush=True)
