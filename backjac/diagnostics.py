"""Looking at what backjac does with a model, and checking it against plain autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from backjac._messages import shown
from backjac._random import RandomState
from backjac._tf32 import without_tf32
from backjac._trees import map_tensors, tensors_in
from backjac.engine import (
    Explanation,
    Objective,
    Observer,
    Results,
    batch_dim_of,
    compute,
    nodes_by_layer,
    tabulate,
    without_listeners,
)
from backjac.errors import CoupledSamplesError, NotExtendedError
from backjac.extensions import BatchGrad, BatchL2Grad, SumGradSquared
from backjac.model import Model, logits_in, rows_of, with_rows


@torch.inference_mode(False)
def explain(model: nn.Module, x: Any, *args: Any, **kwargs: Any) -> Explanation:
    """Print, and return, each parameter's rule, its path and the reason for it, and each layer's class.

    The paths are "structured" (factors from a derivative class), "generic" (per-sample gradients through autograd's
    own nodes, at about the cost of a backward pass) and "last resort" (one operation runs once per sample).

    Args:
        model: The model, which need not be extended.
        x: A batch. A tuple or a dictionary is unpacked if that fits the model's signature. Further arguments go
            to the model.
    """
    with _undisturbed(model) as run, nodes_by_layer(model) as makers:
        result = run(map_tensors(Tensor.clone, x), *args, **kwargs)
    tensors = [tensor for tensor in tensors_in((logits_in(result), result)) if tensor.grad_fn is not None]
    roots = [tensor for tensor in tensors if not tensor.dim()] or _covering(tensors)
    with torch.no_grad():
        table = tabulate(_objective(roots).jacobian(), makers)
    print(table)
    return table


@without_tf32(runs_model=True)
@torch.inference_mode(False)
def verify(model: nn.Module, lossfunc: Callable[[Any, Any], Tensor], x: Any, y: Any) -> dict[str, float]:
    """Check per-sample gradients, and their norms and squares, against a loop of plain autograd over the samples.

    It also changes the rest of the batch around a sample, which shows coupling that no graph does. Use a few samples,
    and float64 for a sharp test: the tolerance is the square root of the precision of the parameter's dtype.
    TF32 is off meanwhile.

    Args:
        model: The model, which need not be extended. It is left as it was, and so is every ``.grad``.
        lossfunc: The scalar is ``lossfunc(model(x), y)``.
        x: A batch, as for `explain`.
        y: The targets.

    Returns:
        For each parameter, the largest error, relative to the largest entry of any per-sample gradient.

    Raises:
        AssertionError: If a result is wrong.
        BackjacError: If the model is refused.
    """
    extensions = BatchGrad(), BatchL2Grad(), SumGradSquared()
    with _undisturbed(model, lossfunc) as run:
        output = run(map_tensors(Tensor.clone, x))
        loss = run.loss(output, map_tensors(Tensor.clone, y))
    objective = _objective([loss])
    found = [compute(extensions, objective)]
    with contextlib.closing(Observer(model, lambda: extensions, found.append)):
        torch.autograd.grad(loss, list(objective.parameters.values()), retain_graph=True, allow_unused=True)
    expected = _loop_over_samples(objective)
    scale = max(map(_largest, expected.values())) or 1.0
    errors = {}
    for name, parameter in objective.parameters.items():
        grads = expected[parameter].double() / scale
        right = grads, grads[..., None].flatten(1).square().sum(1), grads.square().sum(0)
        errors[name] = max(
            _largest(results[parameter].double() / scale**power - value) / max(_largest(value), 1)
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


def _covering(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors that reach a parameter which the earlier ones do not. Others, such as hidden states, add nothing."""
    kept: list[Tensor] = []
    reached: set[Tensor] = set()
    for tensor in tensors:
        if not (leaves := Objective([tensor], [tensor]).leaves.keys()) <= reached:
            kept.append(tensor)
            reached |= leaves
    return kept


def _objective(roots: list[Tensor]) -> Objective:
    objective = Objective.of(*(root for root in roots if root.requires_grad))
    if not objective.outputs or not objective.parameters:
        raise NotExtendedError(
            "No output of the model with a sample axis depends on a trainable parameter. Unfreeze one, remove a "
            "detach() or no_grad from the model, and return tensors bare or in tuples, lists, mappings or dataclasses."
        )
    return objective


@without_listeners()
def _loop_over_samples(objective: Objective) -> Results:
    """``[N, *p.shape]``: backpropagate the loss's gradient from one sample's outputs at a time."""
    outputs = [torch.autograd.graph.GradientEdge(*edge) for edge in objective.owners]
    seeds = [stack[0] for stack in objective.gradients(list(objective.owners)) if stack is not None]
    owners = [each.each(seed.shape, seed.device) for each, seed in zip(objective.owners.values(), seeds, strict=True)]
    parameters = list(objective.parameters.values())
    rows = []
    for sample in range(objective.samples):
        own = [seed.detach().where(owner == sample, 0) for seed, owner in zip(seeds, owners)]
        rows.append(torch.autograd.grad(outputs, parameters, own, retain_graph=True, materialize_grads=True))
    return {
        parameter: torch.stack([grad.to_dense() for grad in grads]) for parameter, grads in zip(parameters, zip(*rows))
    }


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def _check_independence(model: nn.Module, x: Any, output: Any, objective: Objective) -> None:
    """Raise if the first sample's output changes in a batch of its copies, under every guess of the sample axes."""
    samples, tensors = objective.samples, with_rows(x)
    first = tensors[0] if tensors else torch.empty(())
    is_bagged = first.dim() == 1 and not first.is_floating_point() and len(tensors) > 1
    if is_bagged or not first.dim() or samples not in (len(first), first.shape[batch_dim_of(model) % first.dim()]):
        return  # Its rows are no samples, but the entries of bags or the nodes of graphs.
    for axes in _axis_guesses(tensors, samples):
        with _undisturbed(model) as run:
            again = run(map_tensors(lambda t: rows_of(t, axes.get(t), [0] * samples).clone(), x))  # noqa: B023
        if all(_first_agrees(*pair, objective) for pair in zip(tensors_in(output), tensors_in(again))):
            return
    raise CoupledSamplesError(
        "The first sample's output changes with the rest of the batch, through something that autograd does "
        "not see, such as a statistic of the raw inputs. Per-sample results treat that as a constant. "
        "Compute such statistics for each sample by itself, or beforehand from the whole data set."
    )


def _axis_guesses(tensors: list[Tensor], samples: int) -> list[dict[Tensor, int]]:
    """Guesses of each tensor's sample axis. A square mask or a vector of positions, maybe shared, is a last resort."""
    axes = {tensor: [axis for axis, size in enumerate(tensor.shape) if size == samples] for tensor in tensors}
    certain = {
        tensor: 0 for tensor in tensors if axes[tensor] == [0] and (tensor.dim() > 1 or tensor.is_floating_point())
    }
    return [certain] if certain else [{tensor: axis} for tensor in tensors for axis in axes[tensor]]


def _first_agrees(before: Tensor, after: Tensor, objective: Objective) -> bool:
    owners = objective.owners.get((before.grad_fn, before.output_nr))
    if owners is None or owners.ids is not None or before.shape != after.shape or not before.numel():
        return True
    first, tolerance = owners.each(before.shape, before.device) == 0, torch.finfo(after.dtype).eps ** 0.5
    return torch.allclose(before[first], after[first], tolerance, tolerance * _largest(before.detach().nan_to_num()))


@contextlib.contextmanager
def _undisturbed(module: nn.Module, lossfunc: Callable[[Any, Any], Tensor] | None = None) -> Iterator[Model]:
    """Yield the model for a recorded forward pass, and leave its buffers and the random state as they were."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be an instance of nn.Module, but got {shown(module)}.")
    model = Model(module, lossfunc)
    with RandomState(model.devices()).borrowed(), model.untouched(), model.recording():
        yield model
