"""Penalise the input Jacobian while training on scikit-learn's digits, and compare robustness with a plain model.

The penalty is the squared Frobenius norm of d logits / d pixels. A smaller Jacobian takes a larger change of the
pixels to alter a decision, whether the change is noise or one step along the sign of the loss's gradient.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import trange

import backjac


def train(x, y, strength, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in trange(epochs, desc=f"penalty {strength}", disable=None):
        for batch in torch.randperm(len(x)).split(64):
            loss = F.cross_entropy(model(x[batch]), y[batch])
            if strength:
                jacobian = backjac.input_jacobian(model, x[batch], create_graph=True)  # [N, 10, 64]
                loss = loss + strength * jacobian.square().sum((1, 2)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


@torch.no_grad()
def accuracies(model, x, y, direction, sizes):
    return [100 * (model(x + size * direction).argmax(1) == y).float().mean().item() for size in sizes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for one epoch")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    x, y = images[1300:], labels[1300:]
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    deviations, steps = torch.linspace(0, 0.6, 13), torch.linspace(0, 0.2, 11)

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for strength in (0, 0.001, 0.01):
        model = train(images[:1300], labels[:1300], strength, epochs=1 if options.quick else 30)
        uphill = backjac.vjp(
            lambda x, model=model: F.cross_entropy(model(x), y, reduction="none"), x, torch.ones(len(x))
        )
        noisy, shifted = accuracies(model, x, y, noise, deviations), accuracies(model, x, y, uphill.sign(), steps)
        norm = backjac.input_jacobian(model, x).norm(dim=(1, 2)).mean()
        print(
            f"penalty {strength:<5}  Jacobian norm {norm:5.1f}  test accuracy {noisy[0]:.1f}%, "
            f"{noisy[6]:.1f}% under noise of {deviations[6]:.1f}, {shifted[5]:.1f}% after a step of {steps[5]:.1f}"
        )
        left.plot(deviations, noisy, label=f"penalty {strength}" if strength else "no penalty")
        right.plot(steps, shifted)

    left.set(title="Gaussian noise", xlabel="standard deviation (pixels are 0 to 1)", ylabel="test accuracy (%)")
    right.set(title="One step along the gradient's sign", xlabel="change of each pixel", xticks=steps[::2])
    left.legend()
    options.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := options.out / "jacobian_regularization.png", dpi=110)
    print(f"The picture is in {path}.")


if __name__ == "__main__":
    main()
