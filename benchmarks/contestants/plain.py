"""Plain autograd: the unit of cost, the baselines and, in float64, the judge."""

import torch

from benchmarks.contest import Job
from benchmarks.contestants.common import MAX_NORM, drawn_labels, share, stored, traces


def gradient(model, x, y, lossfunc):
    return Job(lambda: lossfunc(model(x), y).backward(), lambda _: stored(model, "grad"))


def _sample_gradients(model, x, y, lossfunc):
    parameters = dict(model.named_parameters())
    for sample, target in zip(x.split(1), y.split(1)):
        loss = lossfunc(model(sample), target) * share(lossfunc, len(x))
        yield dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))


def _stacked(rows):
    rows = list(rows)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def _squared_norms(gradients):
    return {name: gradient.square().sum() for name, gradient in gradients.items()}


def batch_grad(*problem):
    return Job(lambda: _stacked(_sample_gradients(*problem)))


def batch_l2(*problem):
    return Job(lambda: _stacked(map(_squared_norms, _sample_gradients(*problem))))


def clipped_grad_sum(model, x, y, lossfunc):
    def run():
        total = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
        for gradients in _sample_gradients(model, x, y, lossfunc):
            norm = float(sum(_squared_norms(gradients).values()).sqrt())
            for name, gradient in gradients.items():
                total[name].add_(gradient, alpha=min(1, MAX_NORM / norm))
        return total

    return Job(run)


def diag_ggn_mc(model, x, y, lossfunc):
    """Under a mean cross-entropy, the GGN is the expected Σ g_n g_nᵀ for drawn labels, times their number."""

    def run():
        with torch.no_grad():
            labels = drawn_labels(model(x))
        norms = batch_l2(model, x, labels, lossfunc).run()
        return {name: labels.numel() * each for name, each in norms.items()}

    return Job(run, traces)


def input_jacobian_by_loop(model, x, y, lossfunc):
    """One backward pass for each output."""

    def run():
        leaf = x.detach().requires_grad_()
        rows = [torch.autograd.grad(output, leaf, retain_graph=True)[0] for output in model(leaf).sum(0)]
        return {"the Jacobian": torch.stack(rows, 1)}

    return Job(run)


def input_jacobian_by_repeating(model, x, y, lossfunc):
    """Repeat the input once per output, and backpropagate an identity."""
    outputs = model(x[:1]).shape[1]

    def run():
        repeated = x.repeat_interleave(outputs, 0).requires_grad_()
        identity = torch.eye(outputs, dtype=x.dtype, device=x.device).repeat(len(x), 1)
        (rows,) = torch.autograd.grad(model(repeated), repeated, identity)
        return {"the Jacobian": rows.unflatten(0, (len(x), outputs))}

    return Job(run)
