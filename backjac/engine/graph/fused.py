"""Fused operations, written out again in plain ones.

Saved tensors are still attached to the graph, so the copy starts from the very edges that the fused node does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Node, layouts, option, saved
from backjac.engine.graph.rule import Rule

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]


def rebuild(node: Node, rule: Rule, plain: bool) -> list[Tensor] | None:
    """The node's outputs from plain operations, or None if the node serves as it is."""
    write_out = rule.write_out or (rule.write_out_plain if plain else None)
    if write_out is None:
        return None
    with torch.enable_grad(), torch.autocast(layouts(node)[0].device.type, enabled=False):
        return write_out(node)


def weight_norm(node: Node) -> list[Tensor]:
    direction = saved(node, "v")
    return [direction * (saved(node, "g") / torch.norm_except_dim(direction, 2, option(node, "dim")))]


def hardsigmoid(node: Node) -> list[Tensor]:
    return [F.hardtanh(saved(node, "self"), -3, 3) / 6 + 0.5]


def experts(node: Node) -> list[Tensor] | None:
    """Consecutive runs of the rows of ``x [R, I]``, each times its own matrix of ``weights [E, I, O]``."""
    x, weights = saved(node, "self"), saved(node, "mat2")
    if weights is None:  # not saved, since x is a constant
        weights = getattr(node.next_functions[1][0], "variable", None)
    if x is None or weights is None or (x.dim(), weights.dim()) != (2, 3):
        return None
    *runs, rest = x.tensor_split(saved(node, "offs").tolist())
    products = [run @ weights[expert] for expert, run in enumerate(runs)]
    return [torch.cat([*products, x.new_zeros(len(rest), weights.shape[2])])]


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


def lstm_cell(node: Node) -> list[Tensor]:
    return _fused_cell(node, _lstm_cell, (saved(node, "cx"),) * 2)  # it reads only the second


def gru_cell(node: Node) -> list[Tensor]:
    return _fused_cell(node, _gru_cell, (saved(node, "hx"),))


def _unroll(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool, batch_sizes: Sequence[int] = ()
) -> State:
    """One layer in one direction: the outputs, then the last state.

    ``x`` is ``[T, N, I]`` or, with ``batch_sizes``, the rows of a packed sequence. An odd weight is a projection.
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


def mkldnn_layer(node: Node) -> list[Tensor]:
    x = saved(node, "input")
    weights = [saved(node, f"weight{i}").to(x.dtype) for i in range(4 if option(node, "has_biases") else 2)]
    state = saved(node, "hx_").to(x.dtype), saved(node, "cx_").to(x.dtype)
    return list(_unroll(_CELLS[option(node, "mode")], x, state, weights, option(node, "reverse")))


def cudnn_rnn(node: Node) -> list[Tensor] | None:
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
            output, *final = _unroll(_CELLS[option(node, "mode")], x, state, own, index % directions == 1, batch_sizes)
            outputs.append(output)
            last.append(tuple(final))
        x = torch.cat(outputs, -1)
    return [x.transpose(0, 1) if is_transposed else x, *map(torch.stack, zip(*last))]


def _shaped(weights: Sequence[Tensor], inputs: int, hidden: int) -> list[Tensor]:
    """Under autocast, the kernel gets each weight and bias as one column."""
    gates = weights[0].numel() // inputs
    shapes = [
        (gates, inputs),
        (gates, hidden),
        *[(gates,)] * 2 * (len(weights) > 3),
        (hidden, weights[-1].numel() // hidden),
    ]
    return [weight if weight.shape == shape else weight.reshape(shape) for weight, shape in zip(weights, shapes)]
