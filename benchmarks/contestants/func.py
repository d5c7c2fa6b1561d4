"""torch.func. Parameters are detached, so that ordinary autograd records nothing beside it."""

import torch
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, linearize, vjp, vmap

from benchmarks.contest import Job
from benchmarks.contestants.common import MAX_NORM, direction, drawn_labels, share, traces


def _functional(model):
    """The parameters, and the model as a function of them and one sample."""
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return parameters, lambda parameters, sample: functional_call(model, parameters, sample[None])[0]


def _sample_gradient(model, lossfunc, samples):
    parameters, forward = _functional(model)

    def loss(parameters, sample, target):
        return lossfunc(forward(parameters, sample)[None], target[None]) * share(lossfunc, samples)

    return lambda sample, target: grad(loss)(parameters, sample, target)


def _summed(function, chunk, *batches):
    """The sum of ``function``'s values over chunks of samples, each reduced while it is still in the cache."""
    total = {}
    for pieces in zip(*(batch.split(chunk or len(batch)) for batch in batches)):
        for name, value in function(*pieces).items():
            total[name] = total[name].add_(value) if name in total else value
    return total


def _squared_norms(gradients):
    return {name: torch.linalg.vector_norm(gradient).square() for name, gradient in gradients.items()}


def batch_grad(model, x, y, lossfunc, chunk=None):
    return Job(lambda: vmap(_sample_gradient(model, lossfunc, len(x)), chunk_size=chunk)(x, y))


def batch_l2(model, x, y, lossfunc, chunk=None):
    gradient = _sample_gradient(model, lossfunc, len(x))
    return Job(lambda: vmap(lambda *sample: _squared_norms(gradient(*sample)), chunk_size=chunk)(x, y))


def variance(model, x, y, lossfunc, chunk=None):
    gradients = vmap(_sample_gradient(model, lossfunc, len(x)))

    def moments(x, y):
        found = gradients(x, y).items()
        return {(name, 1): g.sum(0) for name, g in found} | {(name, 2): (g * g).sum(0) for name, g in found}

    def run():
        sums = _summed(moments, chunk, x, y)
        return {name: sums[name, 2] / len(x) - (sums[name, 1] / len(x)) ** 2 for name, _ in model.named_parameters()}

    return Job(run)


def clipped_grad_sum(model, x, y, lossfunc, chunk=None):
    gradients = vmap(_sample_gradient(model, lossfunc, len(x)))

    def clipped(x, y):
        found = gradients(x, y)
        factors = (MAX_NORM / sum(vmap(_squared_norms)(found).values()).sqrt()).clamp(max=1)
        return {name: torch.tensordot(factors, gradient, 1) for name, gradient in found.items()}

    return Job(lambda: _summed(clipped, chunk, x, y))


def _diag_ggn(model, x, root, chunk):
    """The GGN's diagonal under a mean cross-entropy. ``root(logits)`` stacks the columns of one sample's root."""
    parameters, forward = _functional(model)

    def columns(sample):
        logits, pull_back = vjp(lambda parameters: forward(parameters, sample), parameters)
        return vmap(pull_back)(root(logits) / (len(x) * logits[0].numel()) ** 0.5)[0]

    def squares(x):
        return {name: (each * each).sum((0, 1)) for name, each in vmap(columns, randomness="different")(x).items()}

    return lambda: _summed(squares, chunk, x)


def diag_ggn_exact(model, x, y, lossfunc, chunk=None):
    def root(logits):
        p = logits.softmax(0)
        return p.sqrt().diag_embed() - p.sqrt().outer(p)

    return Job(_diag_ggn(model, x, root, chunk))


def diag_ggn_mc(model, x, y, lossfunc, chunk=None):
    def root(logits):
        labels = drawn_labels(logits[None])
        return logits.softmax(0).scatter_add(0, labels, -torch.ones_like(labels, dtype=logits.dtype))[None]

    return Job(_diag_ggn(model, x, root, chunk), traces)


def ggn_product(model, x, y, lossfunc, push="jvp"):
    """Keeps the pull-back between products. ``jvp`` is "jvp", "linearize", or "vjp" of the pull-back."""
    (parameters, _), vector = _functional(model), direction(model)

    def forward(parameters):
        return functional_call(model, parameters, x)

    output, pull_back = vjp(forward, parameters)
    _, hessian = vjp(grad(lambda output: lossfunc(output, y)), output)
    if push == "linearize":
        _, push_forward = linearize(forward, parameters)
        return Job(lambda: pull_back(*hessian(push_forward(vector)))[0])
    if push == "vjp":
        _, push_forward = vjp(pull_back, torch.zeros_like(output))
        return Job(lambda: pull_back(*hessian(*push_forward((vector,))))[0])
    return Job(lambda: pull_back(*hessian(jvp(forward, (parameters,), (vector,))[1]))[0])


def input_jacobian(model, x, y, lossfunc, chunk=None, forward_mode=False):
    """``chunk`` counts samples."""
    model.requires_grad_(False)
    jacobian = (jacfwd if forward_mode else jacrev)(lambda sample: model(sample[None])[0])
    return Job(lambda: {"the Jacobian": vmap(jacobian, chunk_size=chunk)(x)})


def input_jacobian_of_sum(model, x, y, lossfunc, chunk=None):
    """Needs no vmap over samples, since they are independent. ``chunk`` counts outputs."""
    model.requires_grad_(False)
    return Job(lambda: {"the Jacobian": jacrev(lambda x: model(x).sum(0), chunk_size=chunk)(x).transpose(0, 1)})


def param_jacobian(model, x, y, lossfunc, chunk=None):
    parameters, forward = _functional(model)
    return Job(lambda: vmap(jacrev(forward), (None, 0), chunk_size=chunk)(parameters, x))


def ntk_by_contraction(model, x, y, lossfunc, chunk=None):
    jacobians = param_jacobian(model, x, y, lossfunc, chunk).run

    def run():
        matrices = (jacobian.flatten(2).flatten(0, 1) for jacobian in jacobians().values())
        kernel = sum(matrix @ matrix.T for matrix in matrices)
        return {"the kernel": kernel.view(len(x), -1, len(x), len(kernel) // len(x)).transpose(1, 2)}

    return Job(run)


def ntk_by_products(model, x, y, lossfunc):
    """Each row of one sample's Jacobian is pushed forward through the whole batch."""
    parameters, forward = _functional(model)

    def push_forward(row):
        return jvp(lambda parameters: functional_call(model, parameters, x), (parameters,), (row,))[1]

    def run():
        rows = [vmap(push_forward)(jacrev(forward)(parameters, sample)) for sample in x]
        return {"the kernel": torch.stack(rows).transpose(1, 2)}

    return Job(run)
