"""Differentially private SGD (Abadi et al., 2016) on scikit-learn's digits, with ClippedGradSum.

Each step takes a Poisson sample of the data, clips every sample's gradient, and adds noise to their sum. Turning the
noise, the rate and the number of steps into an (ε, δ) is the job of a privacy accountant, which backjac does not have.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm.auto import trange

import backjac
from backjac.extensions import ClippedGradSum

MAX_NORM, RATE = 1.0, 0.1


def train(x, y, noise, steps):
    torch.manual_seed(0)
    model = backjac.extend(
        nn.Sequential(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.Tanh(), nn.Flatten(), nn.Linear(288, 10))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in trange(steps, desc=f"noise {noise}", leave=False):
        chosen = torch.rand(len(x)) < RATE
        # A sum, so that MAX_NORM bounds the gradient of each sample's own loss.
        with backjac.extract(ClippedGradSum(MAX_NORM)):
            F.cross_entropy(model(x[chosen]), y[chosen], reduction="sum").backward()
        for p in model.parameters():
            p.grad = (p.clipped_grad_sum + noise * MAX_NORM * torch.randn_like(p)) / (RATE * len(x))
        optimizer.step()
        optimizer.zero_grad()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take fewer steps")
    steps = 10 if parser.parse_args().quick else 300

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    for noise in (0, 2, 8):
        accuracy = (train(x, y, noise, steps)(x_test).argmax(1) == y_test).float().mean()
        print(f"noise multiplier {noise}: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
