"""Elastic weight consolidation: learn a second task without forgetting the first.

A penalty holds the weights near those for the first task, in the directions in which its loss is curved. Kirkpatrick et
al. (2017) take a diagonal for that curvature, and Ritter et al. (2018) Kronecker factors. The first task is
scikit-learn's digits, and the second the same with shuffled pixels.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from backjac.operators import Diagonal, Kronecker

TRAIN, STRENGTH = 1200, 30.0


def train(model, x, y, steps, curvature=None):
    anchor = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[:TRAIN]), y[:TRAIN])
        if curvature is not None:
            moved = curvature.flatten(list(model.parameters())) - anchor
            loss = loss + STRENGTH / 2 * moved @ curvature @ moved
        loss.backward()
        optimizer.step()
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take few steps")
    steps = 30 if parser.parse_args().quick else 300
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    first, y = images[order].float() / 16, labels[order]
    second = first[:, torch.randperm(64)]
    model = train(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), first, y, steps)

    problem = model, F.cross_entropy, (first[:TRAIN], y[:TRAIN])
    penalties = {"No penalty": None, "Diagonal": Diagonal(*problem), "Kronecker": Kronecker(*problem, kind="ggn")}
    print(f"{'Test accuracy':<14}{'first task':>12}{'second task':>13}")
    for name, curvature in penalties.items():
        later = train(copy.deepcopy(model), second, y, steps, curvature)
        old, new = ((later(x[TRAIN:]).argmax(1) == y[TRAIN:]).float().mean() for x in (first, second))
        print(f"{name:<14}{old:12.1%}{new:13.1%}")


if __name__ == "__main__":
    main()
