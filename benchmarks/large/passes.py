"""The passes that are measured. Each takes a `Workload`, which it may change, and returns a function that runs once."""

from functools import partial

import torch
from torch import nn

import backjac
from backjac import extensions
from backjac.privacy import PrivateTraining
from benchmarks.contestants.common import MAX_NORM

PRIVATE = "PrivateTraining"  # only estimated here: benchmarks.private times it
QUANTITIES = {
    "BatchL2Grad": lambda _: extensions.BatchL2Grad(),
    "ClippedGradSum": lambda _: extensions.ClippedGradSum(MAX_NORM),
    "Variance": lambda _: extensions.Variance(),
    "DiagGGNMC": lambda _: extensions.DiagGGNMC(),
    "KFAC": lambda _: extensions.KFAC(),
    "GradDot": lambda model: extensions.GradDot({p: torch.randn_like(p)[None] for p in model.parameters()}),
    "ProjectedGrad": lambda _: extensions.ProjectedGrad(1024),
}


def gradient(workload):
    return lambda batch=workload: batch.loss().backward()


def extended_gradient(workload):
    backjac.extend(workload.model)
    return gradient(workload)


def quantity(name, workload):
    extension = QUANTITIES[name](backjac.extend(workload.model))

    def run(batch=workload):
        with backjac.extract(extension):
            batch.loss().backward()

    return run


class _Idle(torch.optim.SGD):
    def step(self):
        """A plain gradient has no update either."""


def private_step(workload):
    """One step of `PrivateTraining` on all samples, with its noise."""
    model, x, y, _ = workload
    training = PrivateTraining(
        model,
        _Idle([p for p in model.parameters() if p.requires_grad]),
        torch.utils.data.TensorDataset(x, y),
        lambda batch: workload._replace(x=batch[0], y=batch[1]).loss(),
        batch_size=len(x),
        steps=1,
        max_norm=MAX_NORM,
        noise_multiplier=1.0,
    )
    return lambda: list(training)


def norm_error(workload):
    """The worst relative error of three samples' squared norms, against autograd on the same graph."""
    backjac.extend(workload.model)
    parameters, losses = [p for p in workload.model.parameters() if p.requires_grad], workload.sample_losses()
    gradients = (torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses[:3])
    expected = torch.stack([sum(g.float().square().sum().double() for g in each) for each in gradients])
    with backjac.extract(extensions.BatchL2Grad()):
        losses.sum().backward()
    return (sum(p.batch_l2.double() for p in parameters)[:3] / expected - 1).abs().max().item()


def _for_opacus(workload):
    """Opacus at its best: untied, positions given a batch axis, no dropout, and only the layers it has rules for."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from transformers.pytorch_utils import Conv1D

    model, samples = workload.model, len(workload.x)
    if (head := getattr(model, "lm_head", None)) is not None:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            model.set_submodule(path, nn.Linear(*layer.weight.shape, device=workload.x.device))
        if isinstance(layer, nn.Embedding):
            layer.register_forward_pre_hook(lambda _, args: (args[0].expand(samples, -1).contiguous(),))
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
        if isinstance(layer, nn.BatchNorm2d) or path.endswith("vit.embeddings"):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
    wrapped = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=MAX_NORM, strict=False)
    for layer in model.modules():
        layer.training = any(p.requires_grad for p in layer.parameters(recurse=False))
    return workload._replace(model=wrapped)


def opacus_norms(workload):
    workload = _for_opacus(workload)

    def run():
        workload.loss().backward()
        workload.model.get_norm_sample()

    return run


def opacus_clipping(workload):
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    workload = _for_opacus(workload)
    optimizer = torch.optim.SGD([p for p in workload.model.parameters() if p.requires_grad])
    return lambda: DPTensorFastGradientClipping(workload.model, optimizer, workload.sample_losses(), "sum").backward()


PASSES = {
    "extend-only": extended_gradient,
    **{name: partial(quantity, name) for name in QUANTITIES},
    "Opacus-norms": opacus_norms,
    "Opacus-clipping": opacus_clipping,
}
