"""Fused recurrent layers and cells, written out again in plain operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Node, option, saved
from backjac.engine.ops.op import Axis, ByRows, Fused, NoAxis

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]


class Recurrent(Fused):
    """A whole recurrent layer. On a padded batch, its states have their samples on the axis before the last."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        steps = 0 if at.step.op.settings and option(at.step.node, "batch_first") else 1  # only cuDNN keeps that order
        is_padded = len(at.step.layouts[0].shape) == 3
        if not is_padded or at.number != (at.rank - 2 if at.output else steps):
            return NoAxis.UNKNOWN
        is_state = at.operand_rank == len(at.step.layouts[1].shape) and (at.operand_rank == 3 or at.slot > 4)
        return steps if not at.slot else at.operand_rank - 2 if is_state else NoAxis.UNKNOWN


class MkldnnLayer(Recurrent, names="MkldnnRnnLayer"):
    @staticmethod
    def write_out(node: Node) -> list[Tensor]:
        x = saved(node, "input")
        weights = [saved(node, f"weight{i}").to(x.dtype) for i in range(4 if option(node, "has_biases") else 2)]
        state = saved(node, "hx_").to(x.dtype), saved(node, "cx_").to(x.dtype)
        return list(_unroll(_CELLS[option(node, "mode")], x, state, weights, option(node, "reverse")))


class CudnnRnn(Recurrent, names="CudnnRnn"):
    settings = ("batch_first",)

    @staticmethod
    def write_out(node: Node) -> list[Tensor] | None:
        layers, directions = option(node, "num_layers"), 1 + option(node, "bidirectional")
        if option(node, "dropout") and option(node, "train") and layers > 1:
            return None  # cuDNN keeps its masks to itself
        x, weights, count = saved(node, "input"), saved(node, "weight"), option(node, "weight_stride0")
        first = [state for state in (saved(node, "hx"), saved(node, "cx")) if state is not None]
        batch_sizes = option(node, "batch_sizes")
        is_transposed = option(node, "batch_first") and not batch_sizes
        x = x.transpose(0, 1) if is_transposed else x
        last: list[State] = []
        for layer in range(layers):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                state = tuple(part[index] for part in first)
                own = _shaped(weights[index * count : (index + 1) * count], x.shape[-1], state[0].shape[-1])
                is_reverse = index % directions == 1
                output, *final = _unroll(_CELLS[option(node, "mode")], x, state, own, is_reverse, batch_sizes)
                outputs.append(output)
                last.append(tuple(final))
            x = torch.cat(outputs, -1)
        return [x.transpose(0, 1) if is_transposed else x, *map(torch.stack, zip(*last))]


class LstmCell(ByRows, Fused, names="ThnnFusedLstmCell"):
    @staticmethod
    def write_out(node: Node) -> list[Tensor]:
        return _fused_cell(node, _lstm_cell, (saved(node, "cx"),) * 2)  # it reads only the second


class GruCell(ByRows, Fused, names="ThnnFusedGruCell"):
    @staticmethod
    def write_out(node: Node) -> list[Tensor]:
        return _fused_cell(node, _gru_cell, (saved(node, "hx"),))


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    write, keep, candidate, read = (from_input + from_hidden).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset_i, keep_i, new_i), (reset_h, keep_h, new_h) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh()
    return (torch.lerp(candidate, state[0], (keep_i + keep_h).sigmoid()),)


_CELLS: list[Cell] = [  # in the order of the kernels' ``mode``
    lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
    lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    _lstm_cell,
    _gru_cell,
]


def _fused_cell(node: Node, cell: Cell, state: State) -> list[Tensor]:
    gates = [(saved(node, f"{side}_gates"), saved(node, f"{side}_bias")) for side in ("input", "hidden")]
    from_input, from_hidden = (products if bias is None else products + bias for products, bias in gates)
    return list(cell(from_input, from_hidden, state))


def _unroll(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool, batch_sizes: Sequence[int] = ()
) -> State:
    """Run one layer in one direction. Returns the outputs of all steps, followed by the parts of the last state.

    ``x`` is ``[T, N, I]`` or, with ``batch_sizes``, packed rows. An odd number of weights ends in a projection.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) > 3 else (None, None)
    from_input = F.linear(x.contiguous(), weights[0], input_bias)
    terms = from_input.split_with_sizes(batch_sizes) if batch_sizes else from_input.unbind(0)
    outputs = []
    for term in terms[::-1] if reverse else terms:
        is_whole = len(term) == len(state[0])  # or else the shorter sequences wait
        active = state if is_whole else tuple(part[: len(term)] for part in state)
        hidden, *rest = cell(term, F.linear(active[0], weights[1], hidden_bias), active)
        new = F.linear(hidden, weights[-1]) if len(weights) % 2 else hidden, *rest
        state = new if is_whole else tuple(torch.cat([part, old[len(term) :]]) for part, old in zip(new, state))
        outputs.append(new[0])
    return (torch.cat if batch_sizes else torch.stack)(outputs[::-1] if reverse else outputs), *state


def _shaped(weights: Sequence[Tensor], inputs: int, hidden: int) -> list[Tensor]:
    """One layer's weights and biases in their proper shapes. Under autocast, the kernel gets each as one column."""
    gates = weights[0].numel() // inputs
    biases = [(gates,), (gates,)] if len(weights) > 3 else []
    shapes = [(gates, inputs), (gates, hidden), *biases, (hidden, weights[-1].numel() // hidden)]
    return [weight if weight.shape == shape else weight.reshape(shape) for weight, shape in zip(weights, shapes)]
