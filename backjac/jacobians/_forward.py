"""A call of a user's model, with its samples first, and its Jacobian by the inputs or by the parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac._torch import edge_of
from backjac._trees import map_tensors, tensors_in
from backjac.engine import Objective, SampleIndex, SampleJacobian, as_edges, stated_marks
from backjac.errors import UnusedInputError
from backjac.jacobians._checks import require_batch, require_real
from backjac.jacobians._columns import Outputs, Sweeps
from backjac.jacobians._samples import InputJacobian
from backjac.model import Model, Params, logits_in, thawed, with_rows

BatchDim = int | tuple[int, int] | None


class ModelResult(NamedTuple):
    """The result of a forward pass of the model.

    Attributes:
        output: The output, samples first. Rows that `per_sample` gave ids are ``[N, most rows of a sample, ...]``.
        given: The tensors passed in.
        is_stated: Whether the model returned the result of `per_sample`.
    """

    output: Tensor
    given: list[Tensor]
    is_stated: bool

    def jacobian(self, parameters: Mapping[str, Tensor], sweeps: Sweeps) -> SampleJacobian:
        """The per-sample Jacobian of the output by the parameters. The model's arguments count as constants."""
        require_real(self.output, "The output")
        if not self.output.requires_grad:
            raise UnusedInputError(
                "The output depends on none of the parameters. Remove a detach() or no_grad from the model, "
                "or choose other params=."
            )
        roots = [(self.output, SampleIndex.along(self.output.shape, 0))]
        stop = as_edges([tensor for tensor in self.given if tensor.grad_fn is not None])
        rows = next((len(x) for x in with_rows(self.given)[:1] if self.is_stated and len(x) > 1), None)
        jacobian = SampleJacobian(roots, parameters, plain=sweeps.create_graph, stop=stop, rows=rows)
        sweeps.check(jacobian.graph)
        return jacobian


@dataclass(frozen=True)
class ModelCall:
    """``model(x, *args, **kwargs)``, yet to be made."""

    model: Model
    x: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    batch_dim: BatchDim = None

    def __post_init__(self) -> None:
        if len(self.axes) != 2 or not all(isinstance(axis, int) for axis in self.axes):
            raise TypeError(f"batch_dim must be an axis, or one for x and one for the output, not {self.batch_dim!r}.")

    @property
    def axes(self) -> tuple[int, int]:
        """The axis of the samples in x, and that in the output."""
        axes = self.model.sample_axis if self.batch_dim is None else self.batch_dim
        return axes if isinstance(axes, tuple) else (axes, axes)

    @contextlib.contextmanager
    def by_inputs(self, sweeps: Sweeps, outputs: Outputs, allow_unused: bool) -> Iterator[list[InputJacobian | None]]:
        """Run the model, and yield the Jacobian by each tensor in x, samples first. An integer tensor gets None."""
        tensors = tensors_in(self.x)
        targets: list[Tensor | None] = []
        if not any(tensor.is_floating_point() for tensor in tensors):
            require_real(tensors[0] if tensors else self.x, "The input")

        def tracked(x: Tensor) -> Tensor:
            if not (x.is_floating_point() or x.is_complex()):
                targets.append(None)
                return x
            require_batch(x, "The input", self.axes[0])
            x = _trackable(x).to_dense()  # the output depends on the zeros of a sparse input too
            x = x.view_as(x) if sweeps.create_graph and x.requires_grad else x.detach().requires_grad_()
            targets.append(target := _moved(x, self.axes[0], 0))
            return _moved(target, 0, self.axes[0])

        with torch.inference_mode(False), torch.enable_grad():
            x = map_tensors(tracked, self.x)
        with self.made(x) as (output, _, is_stated), sweeps.running():

            def jacobian(input: Tensor) -> InputJacobian:
                is_ragged = is_stated or len(input) != len(output)
                return InputJacobian(output, input, sweeps, outputs, allow_unused, is_ragged)

            yield [None if target is None else jacobian(target) for target in targets]

    @contextlib.contextmanager
    def by_parameters(
        self, parameters: Mapping[str, Tensor], sweeps: Sweeps
    ) -> Iterator[tuple[Tensor, SampleJacobian]]:
        """Run the model, and yield its output, samples first, and the Jacobian of that by the parameters."""
        with thawed(parameters.values()), self.made(self.x) as forward, sweeps.running():
            yield forward.output, forward.jacobian(parameters, sweeps)

    @contextlib.contextmanager
    def made(self, x: Any) -> Iterator[ModelResult]:
        """Run the model on ``x``, and yield the result. Its graph may be used only inside the context."""
        with self.model.untouched():
            with torch.inference_mode(False), self.model.recording(has_loss=False):
                torch.clear_autocast_cache()  # it may hold casts of the weights that were made without a graph
                x = map_tensors(Tensor.clone, x)  # the first layer may work in place
                args, kwargs = map_tensors(_trackable, (self.args, self.kwargs))
                output = _only_tensor(self.model(x, *args, **kwargs))
                if (stated := _stated_samples(output)) is None:
                    require_batch(output, "The output", self.axes[1])
                    is_free = self.batch_dim is None and not self.model.sample_axis
                    output = _samples_first(output, x) if is_free else _moved(output, self.axes[1], 0)
                elif stated.ids is not None:
                    output = _padded(output, SampleIndex(stated.samples, 1, stated.ids))
            yield ModelResult(output, tensors_in((x, args, kwargs)), stated is not None)

    def output(self) -> Tensor:
        """Run the model, and return its output, samples first. Only its values may be used, not its graph."""
        with self.made(self.x) as forward:
            return forward.output


def chosen_parameters(model: Model, params: Params) -> dict[str, Tensor]:
    """``params`` by name. Frozen ones may be among them."""
    chosen = model.parameters(params)
    for name, parameter in chosen.items():
        require_real(parameter, f"Parameter '{name}'")
    return chosen


def _trackable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _only_tensor(result: Any) -> Tensor:
    logits = logits_in(result)
    stated = [tensor for tensor in tensors_in(result) if _stated_samples(tensor)]
    tensors = stated or tensors_in(result if logits is None else logits)
    if len(tensors) != 1:
        raise TypeError(
            f"The model returned a {type(result).__name__} with {len(tensors)} tensors, none of them named logits. "
            "Pass a function that picks one, such as lambda x: model(x)[0]. For derivatives by the parameters, also "
            "pass params=dict(model.named_parameters())."
        )
    return tensors[0]


def _samples_first(output: Tensor, x: Any) -> Tensor:
    """The output as ``[N, ...]``, also if the model has moved its input's N rows to another axis or folded them."""
    rows, shape = next(map(len, with_rows(x)), 0), output.shape
    has_no_other_place = len(output) == rows and (rows <= 1 or all(size % rows for size in shape[1:]))
    if has_no_other_place or output.grad_fn is None or not output.numel():
        return output
    objective = Objective([output], [output])
    owners = objective.owners.get(edge_of(output)) if objective.is_followed else None
    if owners is None or owners.ids is not None or owners.samples != rows:  # as for graphs and bags
        return output
    if rows == 1:
        return output.movedim(1, 0) if output.dim() > 2 and shape[1] == 1 else output[None]
    if (axis := owners.axis(shape)) is None:
        return output
    if shape[axis] == rows:
        return _moved(output, axis, 0)
    run = owners.inner // shape[axis + 1 :].numel()
    return torch.unflatten(output, axis, (-1, rows, run)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2)


def _padded(rows: Tensor, owners: SampleIndex) -> Tensor:
    """``[N, K, ...]``: each sample's rows in order, then zeros. Indexing would be taken for a shared table's lookup."""
    table = owners.table(len(rows), rows.device)
    places = table.flatten().argsort()[table.numel() - len(rows) :]
    return rows.new_zeros(table.numel(), *rows.shape[1:]).index_add(0, places, rows).view(*table.shape, *rows.shape[1:])


def _stated_samples(tensor: Tensor) -> SampleIndex | None:
    """The samples of the tensor's entries if `per_sample` returned it, or else None."""
    marks = stated_marks(tensor.grad_fn) if tensor.grad_fn is not None else []
    return next((mark.owners for mark in marks if isinstance(mark.owners, SampleIndex)), None)
