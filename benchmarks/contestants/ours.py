"""backjac, through its public interface, and with default settings unless a contestant says otherwise."""

import backjac
from benchmarks.contest import Job
from benchmarks.contestants import plain
from benchmarks.contestants.common import direction, kronecker_summary, plain_layer_parameters, stored, traces


def extension(name, *arguments, summary=dict):
    def contestant(model, x, y, lossfunc):
        model, lossfunc = backjac.extend(model), backjac.extend(lossfunc)
        kind = getattr(backjac.extensions, name)

        def run():
            with backjac.extract(kind(*arguments)):
                lossfunc(model(x), y).backward()

        return Job(run, lambda _: summary(stored(model, kind.attribute)))

    return contestant


def jacobian_of_losses(model, x, y, lossfunc):
    """Per-sample gradients without ``.grad``: the Jacobian of the samples' shares of the mean loss."""
    parameters, lossfunc.reduction = dict(model.named_parameters()), "none"

    def losses(x):
        return lossfunc(model(x), y).reshape(len(x), -1).mean(1) / len(x)

    return Job(lambda: backjac.param_jacobian(losses, x, params=parameters))


def sampled_diagonal(model, x, y, lossfunc):
    """The job of torch.func: no ``.grad``, and no further forward passes to see that the model is deterministic."""

    def run():
        diagonal = backjac.operators.Diagonal(model, lossfunc, (x, y), kind="sampled", check_deterministic=False)
        return dict(zip(diagonal.shapes, diagonal.unflatten(diagonal.diagonal())))

    return Job(run, traces)


def kronecker_factors(model, x, y, lossfunc):
    """The job of curvlinops: no ``.grad``, the same layers and the same setting. All factors are made dense."""
    parameters = plain_layer_parameters(model)

    def run():
        return backjac.operators.Kronecker(model, lossfunc, (x, y), parameters, check_deterministic=False).factors

    return Job(run, kronecker_summary)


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
