"""Per-sample weight gradients of convolutions under each method, beside the automatic choice.

Run ``python -m benchmarks.convolution [--device cuda]``. Times are multiples of PyTorch's summed weight gradient.
"""

import argparse
import statistics
import time

import torch
from torch import nn

from backjac.derivatives import derivatives_of

METHODS = ("unfold", "grouped")

LAYERS = {
    "Conv1d 64-64, k5, 256": (nn.Conv1d(64, 64, 5, padding=2), (32, 64, 256)),
    "Conv1d 256-256, k3, 32": (nn.Conv1d(256, 256, 3, padding=1), (32, 256, 32)),
    "Conv1d 16-16, k9, 2048": (nn.Conv1d(16, 16, 9, padding=4), (32, 16, 2048)),
    "Conv2d 3-64, k5, 32²": (nn.Conv2d(3, 64, 5), (64, 3, 32, 32)),
    "Conv2d 32-32, k3, 32²": (nn.Conv2d(32, 32, 3, padding=1), (32, 32, 32, 32)),
    "Conv2d 32-64, k3, stride 2, 32²": (nn.Conv2d(32, 64, 3, 2, 1), (32, 32, 32, 32)),
    "Conv2d 64-64, k3, 16²": (nn.Conv2d(64, 64, 3, padding=1), (32, 64, 16, 16)),
    "Conv2d 96-128, k3, 6²": (nn.Conv2d(96, 128, 3, padding=1), (64, 96, 6, 6)),
    "Conv2d 128-64, k1, 16²": (nn.Conv2d(128, 64, 1), (64, 128, 16, 16)),
    "Conv2d 20-30, k3, 24²": (nn.Conv2d(20, 30, 3), (64, 20, 24, 24)),
    "Conv3d 1-16, k3, 16³": (nn.Conv3d(1, 16, 3, padding=1), (16, 1, 16, 16, 16)),
    "Conv3d 16-16, k3, 12³": (nn.Conv3d(16, 16, 3, padding=1), (16, 16, 12, 12, 12)),
    "Conv3d 32-64, k3, 4³": (nn.Conv3d(32, 64, 3, padding=1), (32, 32, 4, 4, 4)),
    "4 groups 64-64, k3, 16²": (nn.Conv2d(64, 64, 3, padding=1, groups=4), (32, 64, 16, 16)),
    "depthwise 64, k3, 32²": (nn.Conv2d(64, 64, 3, padding=1, groups=64), (32, 64, 32, 32)),
    "depthwise 96, k7, 14²": (nn.Conv2d(96, 96, 7, padding=3, groups=96), (32, 96, 14, 14)),
    "depthwise 128, k15, 128": (nn.Conv1d(128, 128, 15, padding=7, groups=128), (32, 128, 128)),
    "ConvTranspose1d 64-32, k4, 256": (nn.ConvTranspose1d(64, 32, 4, 2, 1), (32, 64, 256)),
    "ConvTranspose2d 64-32, k4, 8²": (nn.ConvTranspose2d(64, 32, 4, 2, 1), (64, 64, 8, 8)),
    "ConvTranspose2d 32-1, k4, 16²": (nn.ConvTranspose2d(32, 1, 4, 2, 1), (64, 32, 16, 16)),
    "ConvTranspose3d 16-8, k2, 8³": (nn.ConvTranspose3d(16, 8, 2, 2), (32, 16, 8, 8, 8)),
}


def seconds(job, device):
    start = time.perf_counter()
    job()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def measure(layer, shape, device, repeats):
    """The automatic choice, and the median seconds of the summed gradient and of each method, run in turns."""
    layer, x = layer.to(device), torch.randn(shape, device=device)
    output = layer(x)
    mat = torch.randn_like(output)[None]

    def summed():
        return torch.autograd.grad(output, layer.weight, mat[0], retain_graph=True)[0]

    def per_sample(method):
        derivatives = derivatives_of(layer, x, output=output)
        derivatives.weight_method = method
        return lambda: derivatives.weight_jac_t_mat_prod(mat, sum_batch=False)

    jobs = {"summed": summed} | {method: per_sample(method) for method in METHODS}
    for method in METHODS:
        error = (jobs[method]().sum((0, 1)) - summed()).norm() / summed().norm()
        assert error < 1e-2, f"{method} is off by {error:.1e}"  # loose enough for TF32
    rounds = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(repeats)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in jobs}
    return derivatives_of(layer, x, output=output).weight_method, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| Layer | Summed, ms | unfold | grouped | Automatic | Over the best |\n|---|---|---|---|---|---|")
    for name, (layer, shape) in LAYERS.items():
        choice, times = measure(layer, shape, args.device, args.repeats)
        ratios = " | ".join(f"{times[method] / times['summed']:.2f}" for method in METHODS)
        excess = times[choice] / min(times[method] for method in METHODS) - 1
        print(f"| {name} | {1000 * times['summed']:.1f} | {ratios} | {choice} | {excess:.0%} |", flush=True)


if __name__ == "__main__":
    main()
