"""The top of the Hessian's and the GGN's spectrum, for a small CNN trained on scikit-learn's digits.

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer digits and eigenvalues")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()
    samples, steps, k = (100, 30, 4) if args.quick else (600, 100, 20)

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

    hessian, ggn = (kind(model, lossfunc, (x, y), progress=not args.quick) for kind in (Hessian, GGN))
    (top, directions), (ggn_top, ggn_directions) = hessian.eigenpairs(k), ggn.eigenpairs(k)
    (lowest,), _ = hessian.eigenpairs(1, largest=False)
    print(f"{hessian.shape[0]} parameters, loss {loss.item():.3f}")
    print(f"Hessian: eigenvalues from {lowest:.3f} to {top[0]:.3f}")
    print(f"GGN: largest eigenvalue {ggn_top[0]:.3f}; the top {k} hold {ggn_top.sum() / ggn.trace():.0%} of the trace")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    left.semilogy(range(1, k + 1), top, "o-", label="Hessian")
    left.semilogy(range(1, k + 1), ggn_top, "x--", label="GGN")
    left.axhline(-lowest, color="gray", linestyle=":", label="size of the Hessian's most negative one")
    left.set(title="Largest eigenvalues", xlabel="rank", ylabel="eigenvalue")
    left.legend()
    image = right.imshow((directions.T @ ggn_directions).abs(), vmin=0, vmax=1, extent=(0.5, k + 0.5, k + 0.5, 0.5))
    right.set(title="Overlap of the eigenvectors", xlabel="rank in the GGN", ylabel="rank in the Hessian")
    figure.colorbar(image, label="|cosine|")
    for axis in (left.xaxis, right.xaxis, right.yaxis):
        axis.get_major_locator().set_params(integer=True)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "spectrum.png", dpi=120)
    print(f"Wrote {args.out / 'spectrum.png'}")


if __name__ == "__main__":
    main()
