"""Looking at what backjac does with a model, and checking it against plain autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from backjac._buffers import spare_buffers
from backjac.engine import Objective, Observer, Results, compute, recording, tensors_in, unheard
from backjac.engine.explanation import Explanation, tabulate
from backjac.errors import CoupledSamplesError, NotExtendedError
from backjac.extensions import BatchGrad, BatchL2Grad, SumGradSquared


def explain(model: nn.Module, x: Any, *args: Any, **kwargs: Any) -> Explanation:
    """Print, and return, each parameter's rule, its path and the reason for it.

    The paths are "structured" (factors from a derivative class), "generic" (per-sample gradients through autograd's
    own nodes, at about the cost of a backward pass) and "last resort" (one operation runs once per sample).

    Args:
        model: Need not be extended.
        x: A batch; a mapping is passed as keywords. Further arguments go to the model.
    """
    with _undisturbed(model), recording(model):
        results = [tensor for tensor in tensors_in(_forward(model, x, *args, **kwargs)) if tensor.requires_grad]
    roots = [tensor for tensor in results if not tensor.dim()] or results
    with torch.no_grad():
        table = tabulate(_objective(roots).jacobian())
    print(table)
    return table


def verify(model: nn.Module, lossfunc: Callable[[Any, Any], Tensor], x: Any, y: Any) -> dict[str, float]:
    """Check per-sample gradients, and their norms and squares, against a loop of plain autograd over the samples.

    It also changes the rest of the batch around a sample, which shows coupling that no graph does. Use a few samples,
    and float64 for a sharp test: the tolerance is the square root of the precision of the parameter's dtype.

    Args:
        model: Need not be extended. It is left as it was, and so is every ``.grad``.
        lossfunc: The scalar is ``lossfunc(model(x), y)``.
        x: A batch; a mapping is passed as keywords.
        y: The targets.

    Returns:
        For each parameter, the largest error, relative to the largest entry of any per-sample gradient.

    Raises:
        AssertionError: If a result is wrong.
        BackjacError: If the model is refused.
    """
    extensions = BatchGrad(), BatchL2Grad(), SumGradSquared()
    with _undisturbed(model), recording(model, lossfunc):
        output = _forward(model, x)
        loss = lossfunc(output, y)
    objective = _objective([loss])
    found = [compute(extensions, objective)]
    with contextlib.closing(Observer(model, lambda: extensions, found.append)):
        torch.autograd.grad(loss, list(objective.parameters.values()), retain_graph=True, allow_unused=True)
    expected = _loop_over_samples(objective)
    scale = max(float(grads.abs().max()) for grads in expected.values()) or 1.0
    errors = {}
    for name, parameter in objective.parameters.items():
        grads = expected[parameter].double() / scale
        right = grads, grads.reshape(len(grads), -1).square().sum(1), grads.square().sum(0)
        errors[name] = max(
            float((results[parameter].double() / scale**power - value).abs().max() / value.abs().max().clamp(min=1))
            for route in found
            for results, value, power in zip(route, right, (1, 2, 2))
        )
        if not errors[name] <= torch.finfo(parameter.dtype).eps ** 0.5:
            raise AssertionError(
                f"The per-sample gradients of '{name}' differ from plain autograd's by {errors[name]:.2g} (relative). "
                "If its layer has a rule of your own, test that with check_derivatives."
            )
    _check_independence(model, x, output, objective)
    return errors


def _forward(model: nn.Module, x: Any, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **x, **kwargs) if isinstance(x, Mapping) else model(x, *args, **kwargs)


def _objective(roots: list[Tensor]) -> Objective:
    roots = [root for root in roots if root.requires_grad]
    objective = Objective(roots, [torch.ones_like(root) for root in roots])
    if not objective.outputs or not objective.parameters:
        raise NotExtendedError("No output of the model with a sample axis depends on a trainable parameter.")
    return objective


@unheard()
def _loop_over_samples(objective: Objective) -> Results:
    """``[N, *p.shape]``: backpropagate the loss's gradient from one sample's outputs at a time."""
    outputs = [torch.autograd.graph.GradientEdge(*edge) for edge in objective.outputs]
    seeds = [stack[0] for stack in objective.gradients(list(objective.outputs)) if stack is not None]
    owners = [each.each(seed.shape, seed.device) for each, seed in zip(objective.owners.values(), seeds, strict=True)]
    parameters = list(objective.parameters.values())
    rows = []
    for sample in range(objective.samples):
        own = [seed.detach().where(owner == sample, 0) for seed, owner in zip(seeds, owners)]
        rows.append(torch.autograd.grad(outputs, parameters, own, retain_graph=True, materialize_grads=True))
    return {parameter: torch.stack(grads) for parameter, grads in zip(parameters, zip(*rows))}


def _check_independence(model: nn.Module, x: Any, output: Any, objective: Objective) -> None:
    samples = objective.samples

    def copies_of_first(value: Any) -> Any:
        per_sample = isinstance(value, Tensor) and value.dim() and len(value) == samples
        return value[[0] * samples] if per_sample else value

    copies = {key: copies_of_first(value) for key, value in x.items()} if isinstance(x, Mapping) else copies_of_first(x)
    with _undisturbed(model), recording(model):
        again = _forward(model, copies)
    for before, after in zip(tensors_in(output), tensors_in(again)):
        owners = objective.outputs.get((before.grad_fn, before.output_nr))
        if owners is None or owners.axis(before.shape) != 0 or before.shape != after.shape:
            continue
        tolerance = torch.finfo(after.dtype).eps ** 0.5
        if not torch.allclose(
            before[0], after[0], tolerance, tolerance * float(before.detach().nan_to_num().abs().max())
        ):
            raise CoupledSamplesError(
                "The first sample's output changes with the rest of the batch, through something that autograd does "
                "not see, such as a statistic of the raw inputs. Per-sample results treat that as a constant."
            )


@contextlib.contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Let a forward pass update copies of the buffers, and draw from a copy of the random state."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an instance of nn.Module, but got {model!r}.")
    with spare_buffers(model.modules()), torch.random.fork_rng({p.device for p in model.parameters() if p.is_cuda}):
        yield
