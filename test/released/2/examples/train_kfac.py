"""Train a deep tanh autoencoder on scikit-learn's digits, with K-FAC's defaults and with Adam.

The loop is the same for both. Saves the loss curves and some reconstructions.
"""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from tqdm.auto import trange

from backjac.optim import KFAC

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds")
parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
args = parser.parse_args()

torch.manual_seed(0)
digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
train, test = digits[torch.randperm(len(digits))].split(1536)
optimizers = {"K-FAC": KFAC, "Adam": lambda model: torch.optim.Adam(model.parameters(), lr=1e-2)}

figure, (curves, pictures) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
rows = [test[:8]]
for name, make_optimizer in optimizers.items():
    torch.manual_seed(0)
    widths = [64, 96, 48, 24, 8, 24, 48, 96, 64]
    model = nn.Sequential(*[layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.Tanh())][:-1])
    optimizer = make_optimizer(model)
    losses, start = [], time.perf_counter()
    for _ in trange(60 if args.quick else 600, desc=name, leave=False):
        x = train[torch.randint(len(train), (256,))]
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    with torch.no_grad():
        errors = [F.mse_loss(model(x), x) for x in (train, test)]
        rows.append(model(test[:8]))
    print(f"{name:6} training error {errors[0]:.4f}, test error {errors[1]:.4f}, {seconds:.1f} s")
    curves.semilogy(losses, label=name, linewidth=1)

curves.set(xlabel="step", ylabel="mean squared error")
curves.legend()
pictures.imshow(torch.stack(rows).view(3, 8, 8, 8).transpose(1, 2).reshape(24, 64), cmap="gray_r", vmin=0, vmax=1)
pictures.set(xticks=[], yticks=[3.5, 11.5, 19.5], yticklabels=["test digit", *optimizers], title="Through 8 numbers")
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "train_kfac.png", dpi=120)
print("Saved", args.out / "train_kfac.png")
