"""Solve Poisson's equation on the unit square with a small network and LevenbergMarquardt.

The equation is -Δu = 2π² sin(πx) sin(πy), with u = 0 on the edge. The residual holds the network's Laplacian at the
inner points of a grid and its values at the outer ones. The picture shows the solution and its error.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import trange

from backjac.optim import LevenbergMarquardt


def grid(count):
    return torch.cartesian_prod(*[torch.linspace(0, 1, count, dtype=torch.float64)] * 2)


def exact(points):
    return (math.pi * points).sin().prod(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="make only a few steps")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    args = parser.parse_args()

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    points = grid(20)
    on_edge = ((points == 0) | (points == 1)).any(1)
    edge, inside = points[on_edge], points[~on_edge].requires_grad_()
    source = 2 * math.pi**2 * exact(inside.detach())

    def residual():
        (slopes,) = torch.autograd.grad(net(inside).sum(), inside, create_graph=True)
        laplacian = sum(torch.autograd.grad(slopes[:, i].sum(), inside, create_graph=True)[0][:, i] for i in range(2))
        return torch.cat([laplacian + source, 30 * net(edge)[:, 0]])

    optimizer = LevenbergMarquardt(net.parameters())
    for _ in (bar := trange(15 if args.quick else 200)):
        optimizer.step(residual)
        bar.set_postfix(loss=optimizer.loss, damping=optimizer.damping, refresh=False)

    probes = grid(101)
    solution = net(probes).detach()[:, 0]
    error = solution - exact(probes)
    print(f"Relative L2 error after {optimizer.steps} steps: {error.norm() / exact(probes).norm():.1e}")

    figure, worst = Figure(figsize=(8, 3.3), layout="constrained"), error.abs().max()
    panels = [("network", solution, {}), ("error", error, {"cmap": "RdBu_r", "vmin": -worst, "vmax": worst})]
    for axes, (title, values, style) in zip(figure.subplots(1, 2), panels):
        figure.colorbar(axes.imshow(values.view(101, 101).T, origin="lower", extent=(0, 1, 0, 1), **style))
        axes.set(title=title, xlabel="x", ylabel="y")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "poisson_solution.png", dpi=110)
    print(f"Saved {args.out / 'poisson_solution.png'}")


if __name__ == "__main__":
    main()
