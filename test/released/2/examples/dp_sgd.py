"""Differentially private training (Abadi et al., 2016) of an unmodified Hugging Face vision transformer.

Opacus draws the Poisson batches, finds the noise for a privacy budget and accounts for it. backjac clips. The data are
scikit-learn's digits. Before training, one clipped sum is compared with that of Opacus.

The noise comes from PyTorch's ordinary generator, and the ε does not cover the choice of hyperparameters.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm
from transformers import ViTConfig, ViTForImageClassification

import backjac
from backjac.extensions import ClippedGradSum

MAX_NORM, DELTA, RATE, MICRO_BATCH = 1.0, 1e-5, 0.2, 128


def loss_of(model, x, y):
    """A sum, so that MAX_NORM bounds the gradient of each sample's own loss. The model's own ``.loss`` is a mean."""
    return F.cross_entropy(model(x).logits, y, reduction="sum")


def clipped_sum(model, x, y):
    """One tensor for each parameter. The micro-batches bound the memory, whatever the size of the batch."""
    model.zero_grad()
    if not len(x):  # Hugging Face's attention cannot run on no samples
        return [torch.zeros_like(p) for p in model.parameters()]
    with backjac.extract(ClippedGradSum(MAX_NORM), accumulate=True):
        for inputs, labels in zip(x.split(MICRO_BATCH), y.split(MICRO_BATCH)):
            loss_of(model, inputs, labels).backward()
    return [p.clipped_grad_sum for p in model.parameters()]


def train(model, x, y, epsilon, steps):
    """Returns the ε that was spent."""
    noise = get_noise_multiplier(target_epsilon=epsilon, target_delta=DELTA, sample_rate=RATE, steps=steps)
    print(f"{steps} steps at a sampling rate of {RATE}, with a noise multiplier of {noise:.2f}")
    optimizer, accountant = torch.optim.Adam(model.parameters(), lr=1e-2), RDPAccountant()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in tqdm(UniformWithReplacementSampler(num_samples=len(x), sample_rate=RATE, steps=steps), leave=False):
        for p, total in zip(model.parameters(), clipped_sum(model, x[batch], y[batch])):
            # Divide by the expected size of a batch: its actual size is private.
            p.grad = (total + noise * MAX_NORM * torch.randn_like(p)) / (RATE * len(x))
        optimizer.step()
        schedule.step()
        accountant.step(noise_multiplier=noise, sample_rate=RATE)
    return accountant.get_epsilon(DELTA)


def compare_with_opacus(model, x, y):
    ours, theirs = backjac.extend(copy.deepcopy(model)), GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(theirs.parameters()), noise_multiplier=0, max_grad_norm=MAX_NORM, expected_batch_size=len(x)
    )
    loss_of(theirs, x, y).backward()
    optimizer.clip_and_accumulate()
    found = torch.nn.utils.parameters_to_vector(clipped_sum(ours, x, y))
    expected = torch.nn.utils.parameters_to_vector(p.summed_grad for p in theirs.parameters())
    error = (found - expected).norm() / expected.norm()
    print(f"the clipped sum of {len(x)} samples differs from that of Opacus by {error:.0e}")
    assert error < 1e-5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="take a few steps")
    parser.add_argument("--epsilon", type=float, default=8.0, help="the privacy budget")
    parser.add_argument("--out", help="unused: this example draws nothing")
    options = parser.parse_args()

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32), torch.tensor(digits.target)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, initializer_range=0.2, **sizes)
    model = ViTForImageClassification(config)

    compare_with_opacus(model, x[:32], y[:32])
    epsilon = train(backjac.extend(model), x, y, options.epsilon, steps=5 if options.quick else 200)
    with torch.no_grad():
        accuracy = (model.eval()(x_test).logits.argmax(1) == y_test).float().mean()
    print(f"test accuracy {accuracy:.1%} at ε = {epsilon:.2f}, δ = {DELTA:g}")


if __name__ == "__main__":
    main()
