"""Classify scikit-learn's digits by kernel regression with the tangent kernel of a CNN that is never trained."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import backjac

RIDGE = 1e-4  # relative to the kernel's mean diagonal


def accuracy(train_kernel, test_kernel, y_train, y_test):
    """Of ridge regression onto one-hot labels, in percent."""
    ridge = RIDGE * train_kernel.diagonal().mean() * torch.eye(len(y_train))
    weights = torch.linalg.solve((train_kernel + ridge).double(), F.one_hot(y_train, 10).double() - 0.1)
    return 100 * ((test_kernel.double() @ weights).argmax(1) == y_test).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer digits")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 8 - 0.6, dtype=torch.float32), torch.tensor(digits.target)
    train, test = (slice(100), slice(-100, None)) if options.quick else (slice(1280), slice(1280, None))
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)),
    )

    tangent = [backjac.ntk(model, x[train], kind="trace"), backjac.ntk(model, x[test], x[train], kind="trace")]
    linear = [x[part].flatten(1) @ x[train].flatten(1).T for part in (train, test)]

    figure = Figure(figsize=(9.5, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    sizes = [size for size in (20, 40, 80, 160, 320, 640, 1280) if size <= train.stop]
    for name, (own, cross) in {"tangent kernel": tangent, "linear kernel": linear}.items():
        curve = [accuracy(own[:size, :size], cross[:, :size], y[:size], y[test]) for size in sizes]
        print(f"{name:<15} {curve[-1]:.1f}% of {len(cross)} test digits, from {sizes[-1]} training digits")
        right.semilogx(sizes, curve, marker="o", label=name)
    right.set(title="Kernel regression", xlabel="training digits", ylabel="test accuracy (%)")
    right.set_xticks(sizes, map(str, sizes))
    right.minorticks_off()
    right.legend()

    ordered, order = y[train][:300].sort()
    kernel = tangent[0][order][:, order]
    figure.colorbar(left.imshow(kernel / kernel.diagonal().outer(kernel.diagonal()).sqrt()), label="cosine")
    middles = [(ordered == label).nonzero().float().mean() for label in range(10)]
    left.set(xticks=middles, xticklabels=range(10), yticks=middles, yticklabels=range(10))
    left.set(title=f"Tangent kernel of {len(order)} digits", xlabel="label", ylabel="label")
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := options.out / "ntk_regression.png", dpi=110)
    print(f"The picture is in {path}.")


if __name__ == "__main__":
    main()
