"""Run the same scripts under BackPACK and backjac, and compare each deterministic extension that both have.

Prints the largest relative difference for each pair of a script and an extension, and fails if one is more than
rounding. A dash means that BackPACK does not support the pair. What differs on purpose is in docs/migration.md.
"""

import argparse
import sys
import warnings

import backpack
import backpack.extensions
import torch
from torch import nn

import backjac

TOLERANCE = 1e-9
N = 6

EXTENSIONS = [
    *("BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance"),
    *("DiagGGNExact", "BatchDiagGGNExact", "SqrtGGNExact", "DiagHessian", "BatchDiagHessian"),
    *("KFLR", "KFRA", "GGNMP", "HMP"),
]


def perceptron(loss, target, outputs=4):
    layers = nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Sigmoid(), nn.Linear(6, outputs)
    return nn.Sequential(*layers), torch.randn(N, 5), target, loss


def classifier(x, *layers):
    features = nn.Sequential(*layers).eval()(x)[0].numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 4)), x, labels(), nn.CrossEntropyLoss()


def labels():
    return torch.randint(4, (N,))


def stored_statistics(channels):
    norm = nn.BatchNorm2d(channels)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(values, 0.5, 2)
    return norm


SCRIPTS = {
    "entropy": lambda: perceptron(nn.CrossEntropyLoss(), labels()),
    "entropy, sum": lambda: perceptron(nn.CrossEntropyLoss(reduction="sum"), labels()),
    "squares": lambda: perceptron(nn.MSELoss(), torch.randn(N, 4)),
    "squares, sum": lambda: perceptron(nn.MSELoss(reduction="sum"), torch.randn(N, 4)),
    "bits": lambda: perceptron(nn.BCEWithLogitsLoss(), torch.rand(N, 1).round(), outputs=1),
    "conv2d": lambda: classifier(
        torch.randn(N, 2, 8, 8),
        *(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2), nn.ZeroPad2d(1)),
        *(nn.Conv2d(3, 2, 2), nn.Tanh(), nn.AvgPool2d(2)),
    ),
    "conv1d": lambda: classifier(torch.randn(N, 2, 9), nn.Conv1d(2, 3, 3, 2, 1, dilation=2), nn.Sigmoid()),
    "conv3d": lambda: classifier(torch.randn(N, 2, 3, 3, 3), nn.Conv3d(2, 2, 2), nn.Tanh()),
    "grouped": lambda: classifier(torch.randn(N, 4, 4, 4), nn.Conv2d(4, 2, 2, groups=2), nn.ELU()),
    "transposed": lambda: classifier(torch.randn(N, 2, 3, 3), nn.ConvTranspose2d(2, 3, 3, 2, 1), nn.Tanh()),
    "batch norm": lambda: classifier(torch.randn(N, 2, 4, 4), nn.Conv2d(2, 3, 2), stored_statistics(3), nn.ReLU()),
    "embedding": lambda: classifier(torch.randint(5, (N, 3)), nn.Embedding(5, 4), nn.Tanh()),
}


def run(library, script, name, device):
    """The extension's results, as a list of comparable tensors."""
    torch.manual_seed(0)
    model, x, y, loss = (part.to(device) for part in SCRIPTS[script]())
    model, loss = library.extend(model.eval()), library.extend(loss)
    options = {"sharing": "backpack"} if library is backjac and name in ("KFLR", "KFRA") else {}
    extension = getattr(library.extensions, name)(**options)
    scalar = loss(model(x), y)
    with library.backpack(extension):
        scalar.backward()
    return [tensor for p in model.parameters() for tensor in comparable(name, p, getattr(p, extension.savefield))]


def comparable(name, parameter, value):
    if name == "SqrtGGNExact":  # roots may differ in the number and the basis of their columns
        root = value.reshape(-1, parameter.numel())
        return [root.T @ root]
    if name in ("KFLR", "KFRA"):
        return value
    if callable(value):
        return [value(torch.randn(3, *parameter.shape, generator=torch.Generator().manual_seed(0)).to(parameter))]
    return [value]


def difference(script, name, device):
    """The largest among the parameters; None if BackPACK has no result."""
    ours = run(backjac, script, name, device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs = run(backpack, script, name, device)
            if (script, name) == ("grouped", "BatchL2Grad"):
                theirs = [g.flatten(1).square().sum(1) for g in run(backpack, script, "BatchGrad", device)]
    except NotImplementedError:
        return None
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return float("inf")
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs)]).max().detach())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_default_dtype(torch.float64)
    print("| | " + " | ".join(SCRIPTS) + " |\n" + "|---" * (len(SCRIPTS) + 1) + "|")
    compared = {}
    for name in EXTENSIONS:
        row = {(script, name): difference(script, name, device) for script in SCRIPTS}
        print(f"| {name} | " + " | ".join("-" if gap is None else f"{gap:.0e}" for gap in row.values()) + " |")
        compared |= {pair: gap for pair, gap in row.items() if gap is not None}
    failed = [f"{name} on '{script}'" for (script, name), gap in compared.items() if not gap <= TOLERANCE]
    print(f"\n{len(compared) - len(failed)} of {len(compared)} pairs agree to {TOLERANCE:.0e}.")
    print("BackPACK's BatchL2Grad of a grouped convolution contradicts its own BatchGrad, whose norms stand in for it.")
    if failed:
        sys.exit("They differ for " + ", ".join(failed) + ".")


if __name__ == "__main__":
    main()
