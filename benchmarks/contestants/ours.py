"""backjac, called as users call it: default settings, every safety check on."""

import torch

import backjac
from backjac.engine import Objective, compute
from benchmarks.contest import Job
from benchmarks.contestants import plain
from benchmarks.contestants.common import direction, stored


def extension(name, *arguments, summary=dict):
    def contestant(model, x, y, lossfunc):
        model, lossfunc = backjac.extend(model), backjac.extend(lossfunc)
        kind = getattr(backjac.extensions, name)

        def run():
            loss = lossfunc(model(x), y)
            with backjac.extract(kind(*arguments)):
                loss.backward()

        return Job(run, lambda _: summary(stored(model, kind.attribute)))

    return contestant


def without_grad(name, summary):
    """The extension alone, as the operators take it from the engine: the job of the peers that fill no ``.grad``."""

    def contestant(model, x, y, lossfunc):
        model, lossfunc, quantity = backjac.extend(model), backjac.extend(lossfunc), getattr(backjac.extensions, name)()

        def run():
            loss = lossfunc(model(x), y)
            (found,) = compute([quantity], Objective([loss], [torch.ones_like(loss)]))
            return {key: quantity.result(p, found[p], len(x)).value for key, p in model.named_parameters()}

        return Job(run, summary)

    return contestant


def extended_gradient(model, x, y, lossfunc):
    return plain.gradient(backjac.extend(model), x, y, backjac.extend(lossfunc))


def ggn_product(model, x, y, lossfunc):
    ggn, vector = backjac.operators.GGN(model, lossfunc, (x, y)), direction(model)
    return Job(lambda: zip(vector, ggn @ list(vector.values())))


def input_jacobian(model, x, y, lossfunc):
    return Job(lambda: {"the Jacobian": backjac.input_jacobian(model, x)})


def param_jacobian(model, x, y, lossfunc):
    return Job(lambda: backjac.param_jacobian(model, x))


def ntk(model, x, y, lossfunc):
    return Job(lambda: {"the kernel": backjac.ntk(model, x)})
