"""Train a small CNN on scikit-learn's digits, and find the digits that it learns most from.

One backward pass gives every digit's gradient. Those with the largest norms are drawn with their input Jacobians,
and both results are checked, and timed, against a plain autograd loop.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import backjac
from backjac.extensions import BatchGrad, BatchL2Grad

SHOWN = 6


def train(model, lossfunc, x, y, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            lossfunc(model(x[batch]), y[batch]).backward()
            optimizer.step()


def gradients(model, lossfunc, x, y):
    with backjac.extract(BatchGrad()):
        lossfunc(model(x), y).backward()
    return [p.grad_batch for p in model.parameters()]


def gradients_by_loop(model, lossfunc, x, y):
    losses = (lossfunc(model(image[None]), label[None]) for image, label in zip(x, y))
    rows = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    return [torch.stack(column) for column in zip(*rows)]


def jacobians_by_loop(model, x):
    return [torch.stack([torch.autograd.functional.jacobian(model, image[None])[0, :, 0] for image in x])]


def compare(what, ours, loop):
    """Print the error and the speed-up, from the quickest of three runs each."""
    results, seconds = {}, {ours: [], loop: []}
    for function in (ours, loop) * 3:
        start = time.perf_counter()
        results[function] = function()
        seconds[function].append(time.perf_counter() - start)
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(results[ours], results[loop]))
    fast, slow = min(seconds[ours]), min(seconds[loop])
    print(
        f"  {what:<21}{1e3 * fast:6.1f} ms against {1e3 * slow:6.1f} ms: {slow / fast:4.1f}x faster, error {error:.0e}"
    )


def draw(x, y, predicted, norms, jacobians, path):
    figure = Figure(figsize=(11, 1.05 * len(x) + 0.9), layout="constrained")
    figure.suptitle("The digits with the largest gradient norms, and the derivative of each logit by the pixels")
    limit = jacobians.abs().max().item()
    grid = figure.subplots(len(x), 11, subplot_kw={"xticks": [], "yticks": []})
    for row, image, label, guess, norm, jacobian in zip(grid, x, y, predicted, norms, jacobians):
        row[0].imshow(image[0], cmap="gray_r")
        row[0].set_ylabel(f"a {label}, read as {guess}\nnorm {norm:.0f}", rotation=0, ha="right", va="center")
        for axes, rates in zip(row[1:], jacobian):
            colours = axes.imshow(rates[0], cmap="RdBu_r", vmin=-limit, vmax=limit)
    for axes, title in zip(grid[0], ["digit", *(f"logit {c}" for c in range(10))]):
        axes.set_title(title, fontsize="medium")
    figure.colorbar(colours, ax=grid, shrink=0.6, label="d logit / d pixel")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nThe picture is in {path}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train briefly, and compare on fewer digits")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GELU()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )
    lossfunc = nn.CrossEntropyLoss(reduction="sum")
    train(model, lossfunc, x[:1500], y[:1500], epochs=1 if options.quick else 12)
    predicted = model(x).argmax(1)
    print(
        f"Trained on 1500 digits. Accuracy on the other {len(x) - 1500}: {(predicted == y)[1500:].float().mean():.1%}"
    )

    plain = copy.deepcopy(model)
    backjac.extend(model)
    with backjac.extract(BatchL2Grad()):
        lossfunc(model(x), y).backward()
    norms, largest = sum(p.batch_l2 for p in model.parameters()).sqrt().topk(SHOWN)
    print(f"\nThe largest gradient norms of all {len(x)}, from one backward pass:\n  digit  label  predicted    norm")
    for index, norm in zip(largest, norms):
        print(f"  {index:5}  {y[index]:5}  {predicted[index]:9}  {norm:6.1f}")

    count = 32 if options.quick else 256
    batch, labels = x[:count], y[:count]
    print(f"\nbackjac against a plain autograd loop, on {count} digits (relative error, in float32):")
    compare(
        "per-sample gradients",
        lambda: gradients(model, lossfunc, batch, labels),
        lambda: gradients_by_loop(plain, lossfunc, batch, labels),
    )
    compare("input Jacobians", lambda: [backjac.input_jacobian(model, batch)], lambda: jacobians_by_loop(plain, batch))

    jacobians = backjac.input_jacobian(model, x[largest])  # [digit, logit, channel, row, column]
    draw(x[largest], y[largest], predicted[largest], norms, jacobians, options.out / "demo.png")


if __name__ == "__main__":
    main()
