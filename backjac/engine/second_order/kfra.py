"""KFRA's recursion: one matrix for the whole batch goes down a chain, G ← mean over n of J_nᵀ G J_n at each step."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from backjac._memory import require_room, working_bytes
from backjac.blocks import Block, ZeroBlock
from backjac.engine import ops
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.roots import loss_roots
from backjac.engine.backward.seeds import ignored_samples
from backjac.engine.graph.steps import Step, Value
from backjac.engine.ops import unbroadcast
from backjac.engine.samples.coordinates import Coordinates
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.routes import Split, operand_owners
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.second_order.columns import polarised, unit_vectors
from backjac.errors import IndefiniteLossError, UnsupportedError


class Chain:
    """Computes KFRA's blocks. In the graph, each step must have one operand with data, and each parameter one use."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._roots = objective, loss_roots(objective, True)
        if any(root.sign < 0 for root in self._roots):
            raise IndefiniteLossError(
                "KFRA needs a loss whose Hessian by the model's outputs has no negative eigenvalues. Use DiagGGNExact "
                "or backjac.operators.GGN, or move the part of the loss that is not convex into the model."
            )
        top = {edge: owners for root in self._roots for edge, owners in root.owners.items()}
        if len(top) > 1:
            raise _no_chain("the loss reads several tensors")
        jacobian = objective.jacobian(True, top)
        self._plan, self._detours = jacobian.plan, jacobian.plan.detours()
        self._users: dict[Step, dict[str, Step]] = {}
        for target, name in jacobian.names.items():
            users = {origin.step for origin in self._plan.origins.get(target, ())}
            if len(users) > 1 or not users <= self._plan.owners.keys():
                raise _no_chain(f"parameter '{name}' has no single layer")
            if users:  # none for a layer that got no rows
                self._users.setdefault(users.pop(), {})[name] = target
        ignored = ignored_samples(self._roots, objective)
        everyone = torch.arange(objective.samples, device="cpu")
        self._counted = everyone if ignored is None or ignored.all() else everyone[~ignored]
        self._rows = None if ignored is None else everyone.masked_fill(ignored, -1)
        self._values = list(self._descend(jacobian.graph.roots[0]))
        for value in self._values:
            at, remedy = self._coordinates(value), "Use KFLR or KFAC."
            what = f"KFRA's matrices of size {at.size} by {at.size} at {value.step.describe()}"
            require_room(3 * at.size**2 * at.dtype.itemsize, at.layout.device, what, remedy)

    def blocks(self) -> Iterator[tuple[str, int, Block]]:
        """Yields (name, sign, block). A parameter's signed gradient factors add up to G's, the first positive."""
        matrix = self._loss_hessian() if self._values else None
        for value, below in zip(self._values, [*self._values[1:], None]):
            assert matrix is not None
            users = self._users.get(value.step, {})
            for packed in (True, False):
                if names := [name for name, target in users.items() if self._is_uniform(target) == packed]:
                    yield from self._layer_blocks(value, matrix, names, packed)
            matrix = self._carried(matrix, value, below) if below else None
        reached = {name for users in self._users.values() for name in users}
        for name, parameter in self._objective.parameters.items():
            if name not in reached:
                yield name, 1, ZeroBlock(1, self._plan.samples, parameter)

    def _descend(self, value: Value | None) -> Iterator[Value]:
        """The tensors of the chain that have a parameter at or below them, from the top."""
        left = set(self._users)
        while value and left:
            step = value.step
            if step.rebuilt or step.op is ops.Rebuilt or len(self._plan.owners.get(step, ())) != 1:
                raise _no_chain(f"the graph branches at {step.describe()}")
            if self._plan.owners[step][value.output].ids is not None:
                raise _no_chain(f"the samples are reordered or routed after {step.describe()}")
            if value.layout.dtype.is_complex:
                raise UnsupportedError(f"KFRA needs real values, but those of {step.describe()} are complex. Use KFLR.")
            yield value
            left.discard(step)
            owned = {operand for _, operand in step.operands if operand.step in self._plan.owners}
            if len(owned) > 1:
                raise _no_chain(f"branches meet at {step.describe()}")
            value = owned.pop() if owned else None

    def _owners(self, value: Value) -> SampleIndex:
        return self._plan.owners[value.step][value.output]

    def _coordinates(self, value: Value) -> Coordinates:
        return Coordinates(value.layout, self._owners(value))

    def _chunk(self, *values: Value) -> int:
        layout = max((value.layout for value in values), key=lambda layout: layout.shape.numel())
        return working_bytes(layout.device) // max(1, layout.shape.numel() * layout.dtype.itemsize) or 1

    def _loss_hessian(self) -> Tensor:
        """``[D, D]``: Σ_n H_n, the sum of the samples' loss Hessians."""
        at, chunk = self._coordinates(self._values[0]), self._chunk(self._values[0])
        matrix = torch.zeros(at.size, at.size, dtype=at.dtype, device=at.layout.device)
        for root in self._roots:
            for start in range(0, root.count, chunk):
                (stack,) = root.columns(start, min(start + chunk, root.count)).values()
                rows = at.gather(stack).flatten(0, 1)
                matrix.addmm_(rows.T, rows)
        return matrix

    def _is_uniform(self, target: Step) -> bool:
        """Whether a parameter's gradient factor is the same function of each sample's gradient."""
        return target not in self._detours and all(
            how is Split.BIAS or (how is Split.LAYER and by.op.uniform and not issubclass(by.op, ops.BatchNorm))
            for how, by in self._plan.origins[target]
        )

    def _layer_blocks(
        self, value: Value, matrix: Tensor, names: list[str], packed: bool
    ) -> Iterator[tuple[str, int, Block]]:
        edge = value.step.node, value.output
        jacobian = SampleJacobian([(edge, self._owners(value))], {n: self._objective.parameters[n] for n in names})
        at, count = self._coordinates(value), len(self._counted)
        for rows, units in unit_vectors(at.size, self._chunk(value) * (count if packed else 1), matrix):
            for sign, columns in polarised(units, matrix[rows]).items():
                spread = _packed(columns, count) if packed else columns[:, None] / count**0.5
                for name, block in jacobian.blocks([at.scatter(self._at_counted(spread))]):
                    yield name, sign, block if self._rows is None else block.select(self._rows)

    def _at_counted(self, values: Tensor) -> Tensor:
        """``[V, n or 1, D] -> [V, N, D]``: values for the n samples that count, with zeros for the ignored ones."""
        if self._rows is None:
            return values
        result = values.new_zeros(len(values), self._plan.samples, values.shape[2])
        result[:, self._counted] = values
        return result

    def _carried(self, matrix: Tensor, value: Value, below: Value) -> Tensor:
        """Carry G, the ``matrix``, from the output of a step to its operand ``below``: the mean of J_nᵀ G J_n."""
        step, top, bottom = value.step, self._coordinates(value), self._coordinates(below)
        slots = [slot for slot, operand in step.operands if operand == below]
        chunk, samples = self._chunk(value, below), top.samples

        def vjp(rows: Tensor) -> Tensor:
            stack = unbroadcast(top.scatter(rows), top.layout)
            pulled = self._plan.operations[step.position].vjp({value.output: stack}, slots).values()
            return bottom.gather(sum(pulled, bottom.layout.zeros(1)).expand(len(rows), *bottom.layout.shape))

        if step.op.reshapes or step.op.identity:
            return matrix.to(bottom.layout.device, bottom.dtype)
        if step.op.elementwise and top.layout.shape == bottom.layout.shape:
            slopes = vjp(self._at_counted(matrix.new_ones(1, 1, top.size)))[0]
            return (slopes.T @ slopes).div_(len(self._counted)).mul_(matrix)
        by_rule = isinstance(operand_owners(step, slots[0], value.output, self._owners(value)), SampleIndex)
        if samples == 1 or (by_rule and len(slots) == 1 and step.op.uniform and not step.op.couples_rows(step)):
            for _ in range(2):  # Each sample's place carries another row.
                parts = [
                    vjp(_packed(rows, samples)).flatten(0, 1)[: len(rows)]
                    for rows in torch.split(matrix, chunk * samples)
                ]
                matrix = torch.cat(parts).T
            return matrix
        total = matrix.new_zeros(bottom.size, bottom.size)
        if issubclass(step.op, ops.MaxPool) and self._owners(value).inner == top.size:
            for chosen in step.op.chosen_entries(step).view(samples, -1)[self._counted] % bottom.size:
                total.view(-1).index_add_(0, (chosen[:, None] * bottom.size + chosen).flatten(), matrix.flatten())
        else:
            for rows, units in unit_vectors(top.size, chunk, matrix):
                left, right = vjp(self._at_counted(units[:, None])), vjp(matrix[rows, None])
                total.addmm_(left.flatten(0, 1).T, right.flatten(0, 1))
        return total.div_(len(self._counted))


def _packed(rows: Tensor, samples: int) -> Tensor:
    """``[R, D] -> [ceil(R / N), N, D]``, padded with zeros."""
    return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % samples)).reshape(-1, samples, rows.shape[1])


def _no_chain(cause: str) -> UnsupportedError:
    return UnsupportedError(f"KFRA is defined only for a chain of layers, but {cause}. Use KFLR or KFAC.")
