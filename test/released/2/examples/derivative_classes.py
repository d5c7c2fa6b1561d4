"""Chain the derivative classes of a small CNN by hand, on scikit-learn's digits.

Backward, the ten columns of an identity give every digit's Jacobians with respect to its pixels and to the first
convolution. Forward, one tangent tells how the logits move as the digit slides sideways. Autograd checks all three.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from backjac.derivatives import derivatives_of


def report(what, actual, expected):
    error = (actual - expected).abs().max().item()
    print(f"{what:<36} {str(list(actual.shape)):<24} differs from autograd by {error:.1e}")
    torch.testing.assert_close(actual, expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use fewer digits")
    parser.add_argument("--out", help="unused: this example draws nothing")
    count = 4 if parser.parse_args().quick else 32

    torch.manual_seed(0)
    x = torch.tensor(load_digits().images[:count, None] / 16)
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)
    ).double()

    with torch.no_grad():
        chain = []
        for layer in model:
            chain.append(derivatives_of(layer, chain[-1].output if chain else x))

        stack = torch.eye(10, dtype=x.dtype)[:, None].expand(10, count, 10)  # [V = class, N, logit]
        for d in reversed(chain[1:]):
            stack = d.jac_t_mat_prod(stack)
        by_pixel = chain[0].jac_t_mat_prod(stack)
        by_kernel = chain[0].weight_jac_t_mat_prod(stack, sum_batch=False)

        slide = F.pad(x, (1, -1)) - x  # one pixel to the right
        tangent = slide[None]
        for d in chain:
            tangent = d.jac_mat_prod(tangent)

    def logits(images, kernel):
        return torch.func.functional_call(model, {"0.weight": kernel}, images)

    jacobians = [torch.autograd.functional.jacobian(logits, (image[None], model[0].weight)) for image in x]
    pixels, kernels = (torch.stack([jacobian[0] for jacobian in group], 1) for group in zip(*jacobians))
    report("d logits / d pixels", by_pixel, pixels.squeeze(2))
    report("d logits / d first kernel", by_kernel, kernels)
    report("change of the logits under a slide", tangent[0], torch.autograd.functional.jvp(model, x, slide)[1])


if __name__ == "__main__":
    main()
