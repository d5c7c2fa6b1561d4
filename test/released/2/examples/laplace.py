"""Error bars for a neural network, from a Laplace approximation.

A small network is fitted to noisy samples of a curve, with a gap among them. The posterior over its weights is taken
to be Gaussian, with precision GGN + prior. Each parameter's prior is chosen by the marginal likelihood, which needs no
validation data. The picture shows the error bars from Kronecker factors and from the exact GGN, with a few functions
drawn from each posterior.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from backjac.operators import GGN, Kronecker

NOISE = 0.1  # the deviation of the targets


def curve(x):
    return torch.sin(1.5 * x) + 0.2 * x


def negative_log_likelihood(output, y):
    return (output - y).square().sum() / (2 * NOISE**2)


def squared_norms(model):
    return torch.stack([p.square().sum() for p in model.parameters()])


def fit_weights(model, x, y, prior, steps):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = negative_log_likelihood(model(x), y) + prior @ squared_norms(model) / 2
        loss.backward()
        return loss

    optimizer.step(closure)


def fit_prior(model, curvature, prior):
    """The precision of each parameter tensor that maximises the marginal likelihood, at these weights."""
    sizes, norms = torch.tensor([float(p.numel()) for p in model.parameters()]), squared_norms(model).detach()
    log_prior = prior.log().requires_grad_()
    optimizer = torch.optim.Adam([log_prior], 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        (curvature.logdet(log_prior.exp()) - sizes @ log_prior + norms @ log_prior.exp()).backward()
        optimizer.step()
    return log_prior.detach().exp()


def linearized(model, x, steps):
    """The model's outputs after these steps of its weights, to first order. The variances are those of this model."""
    weights = {name: p.detach() for name, p in model.named_parameters()}
    moved = torch.func.jvp(lambda w: torch.func.functional_call(model, w, x), (weights,), (dict(zip(weights, steps)),))
    return sum(moved)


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
    prior, steps = torch.full((6,), 0.5), 40 if args.quick else 300
    fit_weights(model, x, y, prior, steps)
    prior = fit_prior(model, Kronecker(model, negative_log_likelihood, (x, y), kind="ggn", ekfac=True), prior)
    fit_weights(model, x, y, prior, steps)
    print("Prior precisions:", ", ".join(f"{name} {p:.2g}" for (name, _), p in zip(model.named_parameters(), prior)))

    grid = torch.linspace(-5, 5, 40 if args.quick else 200)[:, None]
    mean, truth = model(grid).detach()[:, 0], curve(grid)[:, 0]
    curvatures = {
        "Kronecker factors (EKFAC)": Kronecker(model, negative_log_likelihood, (x, y), kind="ggn", ekfac=True),
        "Exact GGN": GGN(model, negative_log_likelihood, (x, y)),
    }

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for axis, (title, curvature) in zip(axes, curvatures.items()):
        deviation = curvature.predictive_variance(model, grid, prior, diagonal=True)[:, 0].sqrt()
        draws = torch.cat([linearized(model, grid, curvature.unflatten(d)) for d in curvature.sample(8, prior)], 1)
        covered = ((mean - truth).abs() < 2 * deviation).double().mean()
        print(f"{title}: deviation {deviation.min():.2f} to {deviation.max():.2f}, covers {covered:.0%} of the curve")
        axis.fill_between(grid[:, 0], mean - 2 * deviation, mean + 2 * deviation, alpha=0.2, label="2 deviations")
        axis.plot(grid, draws, color="tab:blue", linewidth=0.5, alpha=0.5)[0].set_label("draws")
        axis.plot(grid, mean, color="tab:blue", label="prediction")
        axis.plot(grid, truth, "k--", linewidth=1, label="true curve")
        axis.plot(x, y, ".", color="tab:orange", label="data")
        axis.set(title=title, xlabel="x")
    axes[0].set_ylabel("y")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "laplace.png", dpi=120)
    print(f"Wrote {args.out / 'laplace.png'}")


if __name__ == "__main__":
    main()
