"""The spectra of the Hessian and the GGN, for a small CNN trained on scikit-learn's digits.

The GGN is the Hessian without the model's own second derivatives. The two nearly share their large eigenvalues, but
only the Hessian has negative ones. Neither matrix is ever built.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from backjac.operators import GGN, Hessian


def smoothed(nodes, weights, grid, width):
    """The density on a grid, with each node spread into a Gaussian."""
    return torch.distributions.Normal(nodes, width).log_prob(grid[:, None]).exp() @ weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer digits and eigenvalues")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()
    samples, steps, k, probes = (100, 30, 4, 2) if args.quick else (600, 100, 20, 8)

    torch.manual_seed(0)
    digits = load_digits()
    x = torch.tensor(digits.images[:samples, None] / 16, dtype=torch.float32)
    y = torch.tensor(digits.target[:samples])
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Conv2d(8, 16, 3, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(64, 10)
    )
    lossfunc, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = lossfunc(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"{sum(p.numel() for p in model.parameters())} parameters, loss {loss.item():.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for kind, line, marker in (Hessian, "-", "o"), (GGN, "--", "x"):
        name, operator = kind.__name__, kind(model, lossfunc, (x, y), progress=not args.quick)
        top, _ = operator.eigenpairs(k)
        nodes, weights = operator.spectral_density(steps=8 * probes, samples=probes)
        trace = operator.trace(samples=8 * probes)
        print(f"{name}: eigenvalues from about {nodes[0]:.3f} to {top[0]:.3f}, trace about {trace:.2f}")
        grid = torch.linspace(-0.1, 1.05, 1000) * top[0]
        left.semilogy(grid, smoothed(nodes, weights, grid, top[0] / 400), line, label=name)
        right.semilogy(range(1, k + 1), top, line, marker=marker, label=name)
    left.set(title="Spectral density", xlabel="eigenvalue", ylabel="density", ylim=(1e-4, None))
    right.set(title="Largest eigenvalues", xlabel="rank", ylabel="eigenvalue")
    right.xaxis.get_major_locator().set_params(integer=True)
    left.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "spectrum.png", dpi=120)
    print(f"Wrote {args.out / 'spectrum.png'}")


if __name__ == "__main__":
    main()
