"""What makes the results of different libraries comparable, and the rewriting that some of them need."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import GPT, Residual

MAX_NORM = 1.0


def stored(model, attribute):
    parameters = dict(model.named_parameters())
    if skipped := [name for name, parameter in parameters.items() if not hasattr(parameter, attribute)]:
        raise AttributeError(f"{len(skipped)} parameters silently got no {attribute}, such as {skipped[0]}")
    return {name: getattr(parameter, attribute) for name, parameter in parameters.items()}


def traces(diagonals):
    """Sampled diagonals agree only on average, so their sums are compared."""
    return {name: float(diagonal.sum()) for name, diagonal in diagonals.items()}


def kronecker_summary(factors):
    """From ``{name: [B, A]}``: A, which is deterministic, and the trace of the sampled B."""
    summary = {}
    for name, (sampled, *rest) in factors.items():
        summary[f"the trace of B for {name}"] = float(sampled.trace() if sampled.dim() == 2 else sampled.sum())
        summary.update({f"A for {name}": factor for factor in rest})
    return summary


def plain_layer_parameters(model):
    """Those of the Linear and Conv2d layers, unless they are tied to an embedding."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return [parameter for layer in layers if layer.weight not in tables for parameter in layer.parameters()]


def direction(model):
    """The same random vector for every copy of a model."""
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(p.shape, generator=generator).to(p) for name, p in model.named_parameters()}


def share(lossfunc, samples):
    """The weight of one sample's own loss in the loss of the batch."""
    return 1 / samples if lossfunc.reduction == "mean" else 1


def drawn_labels(logits):
    """Labels from the model's own distribution over axis 1."""
    probabilities = logits.detach().softmax(1).movedim(1, -1)
    return probabilities.flatten(0, -2).multinomial(1).view(probabilities.shape[:-1])


class _OutOfPlaceResidual(Residual):
    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        return self.relu(out + (x if self.shortcut is None else self.shortcut(x)))


class _BatchedPositionsGPT(GPT):
    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(positions)))).transpose(1, 2)


class _FrozenNorm(nn.Module):
    """BatchNorm in eval mode, whatever its own mode."""

    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps
        self.statistics = norm.running_mean, norm.running_var

    def forward(self, x):
        return F.batch_norm(x, *self.statistics, self.weight, self.bias, eps=self.eps)


def rewrite_for_hooks(model):
    """The same function of the same parameters, with nothing in place and a batch axis at every layer."""
    for module in model.modules():
        module.__class__ = {Residual: _OutOfPlaceResidual, GPT: _BatchedPositionsGPT}.get(type(module), type(module))
        if isinstance(module, nn.ReLU):
            module.inplace = False
    return model


def freeze_norms(model):
    """Let the model compute in training mode what it did in eval mode."""
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, _FrozenNorm(module))
    return model
