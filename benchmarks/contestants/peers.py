"""BackPACK, Opacus and curvlinops."""

import torch
from torch import nn

from benchmarks.contest import Job
from benchmarks.contestants.common import (
    MAX_NORM,
    direction,
    freeze_norms,
    kronecker_summary,
    plain_layer_parameters,
    rewrite_for_hooks,
    stored,
)


def backpack_extension(name, converter=False, summary=dict):
    def contestant(model, x, y, lossfunc):
        import backpack

        extended = backpack.extend(rewrite_for_hooks(model), use_converter=converter)
        lossfunc, kind = backpack.extend(lossfunc), getattr(backpack.extensions, name)

        def run():
            loss = lossfunc(extended(x), y)
            with backpack.backpack(kind()):
                loss.backward()

        return Job(run, lambda _: summary(stored(model, kind().savefield)))

    return contestant


def backpack_kfac(model, x, y, lossfunc, converter=False):
    """Its convolution factors are its own: A is summed over positions, and B is a cheaper matrix, left unchecked."""
    positions = {}

    def count(module, inputs, output):
        positions[module] = output[0, 0].numel()

    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    handles = [module.register_forward_hook(count) for module in convolutions.values()]
    model(x[:1])
    for handle in handles:
        handle.remove()

    def summary(factors):
        others = {name: each for name, each in factors.items() if name.rpartition(".")[0] not in convolutions}
        return kronecker_summary(others) | {
            f"A for {name}.weight": factors[f"{name}.weight"][1] / positions[module]
            for name, module in convolutions.items()
        }

    return backpack_extension("KFAC", converter, summary)(model, x, y, lossfunc)


def backpack_ggn_product(model, x, y, lossfunc):
    """Keeps the graph of one forward pass."""
    from backpack.hessianfree.ggnvp import ggn_vector_product

    output, vector = model(x), direction(model)
    loss = lossfunc(output, y)
    return Job(lambda: zip(vector, ggn_vector_product(loss, output, model, list(vector.values()))))


def curvlinops_ggn_product(model, x, y, lossfunc):
    from curvlinops import GGNLinearOperator

    ggn = GGNLinearOperator(model, lossfunc, list(model.parameters()), [(x, y)], check_deterministic=False)
    vector = direction(model)
    return Job(lambda: zip(vector, ggn @ list(vector.values())))


def curvlinops_kfac(model, x, y, lossfunc):
    """Does less than the others: no gradient of the loss, and factors only for untied Linear and Conv2d layers."""
    from curvlinops import KFACLinearOperator

    parameters = plain_layer_parameters(model)
    sizes = {"num_data": len(x), "num_per_example_loss_terms": y[0].numel()}

    def run():
        kfac = KFACLinearOperator(model, lossfunc, parameters, [(x, y)], check_deterministic=False, **sizes)
        kfac.compute_kronecker_factors()
        return kfac

    def read(kfac):
        state = kfac.state_dict()
        inputs, gradients = state["input_covariances"], state["gradient_covariances"]
        return kronecker_summary({f"{name}.weight": [gradients[name], inputs[name]] for name in inputs})

    return Job(run, read)


def _for_opacus(model):
    return freeze_norms(rewrite_for_hooks(model)).train()  # its hooks skip layers in eval mode


def opacus_batch_grad(model, x, y, lossfunc, mode="hooks"):
    """``mode`` is "hooks", "functorch" or "ew". It is told of a sum, so that it keeps a mean's 1/N as the others do."""
    from opacus.grad_sample import wrap_model

    wrapped = wrap_model(_for_opacus(model), mode, batch_first=True, loss_reduction="sum")
    return Job(lambda: lossfunc(wrapped(x), y).backward(), lambda _: stored(model, "grad_sample"))


def opacus_variance(model, x, y, lossfunc, mode="hooks"):
    job = opacus_batch_grad(model, x, y, lossfunc, mode)

    def run():
        return {name: (g * g).mean(0) - g.mean(0).square() for name, g in job.read(job.run()).items()}

    return Job(run)


def _opacus_norms(model, ghost):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    settings = {"loss_reduction": "sum", "max_grad_norm": MAX_NORM, "use_ghost_clipping": ghost}
    return GradSampleModuleFastGradientClipping(_for_opacus(model), **settings)


def opacus_batch_l2(model, x, y, lossfunc, ghost=True):
    wrapped = _opacus_norms(model, ghost)
    return Job(
        lambda: lossfunc(wrapped(x), y).backward(),
        lambda _: {name: norms.square() for name, norms in stored(model, "_norm_sample").items()},
    )


def opacus_clipped_grad_sum(model, x, y, lossfunc, ghost=True):
    """Its two backward passes, without the noise and the optimizer's step."""
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    wrapped, optimizer = _opacus_norms(model, ghost), torch.optim.SGD(model.parameters())
    lossfunc.reduction = "none"

    def run():
        losses = lossfunc(wrapped(x), y).reshape(len(x), -1).sum(1)
        DPTensorFastGradientClipping(wrapped, optimizer, losses, "sum").backward()

    return Job(run, lambda _: stored(model, "grad"))
