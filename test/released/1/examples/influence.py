"""Find wrong labels, planted in scikit-learn's digits, by each sample's influence on itself.

A sample with gradient g has the self-influence gᵀ (G + damping)⁻¹ g: to first order, that is proportional to how
much its own loss would rise if it were left out of training (Koh and Liang, 2017). A wrong label has no support from
other samples, so it scores high.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import backjac
from backjac.extensions import BatchGrad
from backjac.operators import Kronecker

DECAY = 1e-3  # the weight decay adds this to every eigenvalue, so it is also the damping


def self_influence(model, loader):
    curvature = Kronecker(model, nn.CrossEntropyLoss(), loader, kind="ggn", ekfac=True)
    scores = []
    for x, y in loader:
        with backjac.extract(BatchGrad()):
            F.cross_entropy(model(x), y, reduction="sum").backward()
        gradients = torch.cat([p.grad_batch.flatten(1) for p in model.parameters()], 1).T  # [P, samples]
        scores.append((gradients * curvature.solve(gradients, DECAY)).sum(0))
    return torch.cat(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer digits")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()
    samples = 400 if args.quick else 1797

    torch.manual_seed(0)
    digits = load_digits()
    x, truth = torch.tensor(digits.data[:samples] / 16, dtype=torch.float32), torch.tensor(digits.target[:samples])
    y, planted = truth.clone(), torch.randperm(samples)[: samples // 20]
    y[planted] = (y[planted] + torch.randint(1, 10, planted.shape)) % 10

    model = backjac.extend(nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 10)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=DECAY)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    rankings = {
        "self-influence": self_influence(model, DataLoader(TensorDataset(x, y), 256)).argsort(descending=True),
        "training loss": F.cross_entropy(model(x), y, reduction="none").argsort(descending=True),
    }
    figure = plt.figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axis, checked = left.subplots(), torch.arange(1, 3 * len(planted) + 1)
    for name, order in rankings.items():
        found = (y != truth)[order].cumsum(0)
        print(f"By {name}, {found[len(planted) - 1]} of the top {len(planted)} are planted")
        axis.plot(checked, found[: len(checked)], label=f"by {name}")
    axis.plot(checked, checked * len(planted) / samples, ":", color="gray", label="at random")
    axis.set(
        title=f"{len(planted)} wrong labels among {samples}", xlabel="samples checked", ylabel="wrong labels found"
    )
    axis.legend()
    right.suptitle("The highest scores: given label (true label)")
    for cell, index in zip(right.subplots(3, 6).flat, rankings["self-influence"]):
        cell.imshow(x[index].view(8, 8), cmap="gray_r")
        cell.set(title=f"{y[index]} ({truth[index]})", xticks=[], yticks=[])
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "influence.png", dpi=120)
    print(f"Wrote {args.out / 'influence.png'}")


if __name__ == "__main__":
    main()
