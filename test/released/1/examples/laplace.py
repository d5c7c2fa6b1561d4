"""Error bars for a neural network, from a Laplace approximation.

A small network is fitted to noisy samples of a curve, with a gap among them. The posterior over its weights is taken
to be Gaussian, with precision GGN + prior. A prediction with Jacobian J then has the variance J (GGN + prior)⁻¹ Jᵀ.
The Kronecker approximation gives it in closed form; the matrix-free GGN gives it exactly, by conjugate gradients.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import backjac
from backjac.operators import GGN, Kronecker

NOISE, PRIOR = 0.1, 0.5  # the deviation of the targets, and the precision of each weight


def curve(x):
    return torch.sin(1.5 * x) + 0.2 * x


def negative_log_likelihood(output, y):
    return (output - y).square().sum() / (2 * NOISE**2)


def fit(model, x, y, steps):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = negative_log_likelihood(model(x), y) + PRIOR / 2 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        return loss

    optimizer.step(closure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train less, and predict at fewer points")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    x = torch.cat([torch.rand(30, 1) * 2 - 3.5, torch.rand(30, 1) * 2 + 1.5])
    y = curve(x) + NOISE * torch.randn_like(x)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    fit(model, x, y, 60 if args.quick else 400)

    grid = torch.linspace(-5, 5, 12 if args.quick else 80)[:, None]
    mean, truth = model(grid).detach()[:, 0], curve(grid)[:, 0]
    jacobians = backjac.param_jacobian(model, grid)
    columns = torch.cat([part.flatten(1) for part in jacobians.values()], 1).T  # [P, points]

    exact = GGN(model, negative_log_likelihood, (x, y), progress=not args.quick)
    factored = Kronecker(model, negative_log_likelihood, (x, y), kind="ggn", ekfac=True)
    solutions = {
        "Kronecker (EKFAC), closed form": factored.solve(columns, PRIOR),
        "Exact GGN, conjugate gradients": exact.solve(columns, PRIOR, rtol=1e-4),
    }

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for axis, (title, solution) in zip(axes, solutions.items()):
        deviation = (columns * solution).sum(0).sqrt()
        covered = ((mean - truth).abs() < 2 * deviation).double().mean()
        print(f"{title}: deviation {deviation.min():.2f} to {deviation.max():.2f}, covers {covered:.0%} of the curve")
        axis.fill_between(grid[:, 0], mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="2 deviations")
        axis.plot(grid, mean, label="prediction")
        axis.plot(grid, truth, "k--", linewidth=1, label="true curve")
        axis.plot(x, y, ".", color="tab:orange", label="data")
        axis.set(title=title, xlabel="x")
    axes[0].set_ylabel("y")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "laplace.png", dpi=120)
    print(f"Wrote {args.out / 'laplace.png'}")


if __name__ == "__main__":
    main()
