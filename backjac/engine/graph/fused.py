"""Fused operations, written out again in plain ones.

Saved tensors are still attached to the graph, so the copy starts from the very edges that the fused node does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.engine._torch import Node, can_save, layouts, math_attention, option, saved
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


def attention(node: Node) -> list[Tensor] | None:
    if option(node, "dropout_p"):
        return None  # the kernel's random mask cannot be drawn again
    query, key, value = (saved(node, name) for name in ("query", "key", "value"))
    mask = next((saved(node, name) for name in ("attn_mask", "attn_bias") if can_save(node, name)), None)
    if option(node, "is_causal"):
        future = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
        mask = future if mask is None else mask + future
    return [math_attention(query, key, value, mask, option(node, "scale"))]


def weight_norm(node: Node) -> list[Tensor]:
    direction = saved(node, "v")
    return [direction * (saved(node, "g") / torch.norm_except_dim(direction, 2, option(node, "dim")))]


def hardsigmoid(node: Node) -> list[Tensor]:
    return [F.hardtanh(saved(node, "self"), -3, 3) / 6 + 0.5]


def experts(node: Node) -> list[Tensor] | None:
    """Consecutive runs of the rows of ``x [R, I]``, each times its own matrix of ``weights [E, I, O]``."""
    x, weights = saved(node, "self"), saved(node, "mat2")
    if x is None or weights is None or (x.dim(), weights.dim()) != (2, 3):
        return None
    *runs, rest = x.tensor_split(saved(node, "offs").tolist())
    products = [run @ weight for run, weight in zip(runs, weights)]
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


def _unroll(cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool) -> State:
    """One layer in one direction over ``x [T, N, I]``: the outputs ``[T, N, H]``, then the last state."""
    input_bias, hidden_bias = weights[2:] or (None, None)
    from_input = F.linear(x.contiguous(), weights[0], input_bias).unbind(0)
    outputs = []
    for term in from_input[::-1] if reverse else from_input:
        state = cell(term, F.linear(state[0], weights[1], hidden_bias), state)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if reverse else outputs), *state


def mkldnn_layer(node: Node) -> list[Tensor]:
    x = saved(node, "input")
    weights = [saved(node, f"weight{i}").to(x.dtype) for i in range(4 if option(node, "has_biases") else 2)]
    state = saved(node, "hx_").to(x.dtype), saved(node, "cx_").to(x.dtype)
    return list(_unroll(_CELLS[option(node, "mode")], x, state, weights, option(node, "reverse")))


def _cudnn_rnn(node: Node) -> list[Tensor] | None:
    layers, directions = option(node, "num_layers"), 1 + option(node, "bidirectional")
    drops = option(node, "dropout") and option(node, "train") and layers > 1
    if drops or option(node, "batch_sizes") or option(node, "proj_size"):
        return None
    x, weights, count = saved(node, "input"), saved(node, "weight"), option(node, "weight_stride0")
    first = [state for state in (saved(node, "hx"), saved(node, "cx")) if state is not None]
    x = x.transpose(0, 1) if option(node, "batch_first") else x
    last: list[State] = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own, state = weights[index * count : (index + 1) * count], tuple(s[index] for s in first)
            output, *final = _unroll(_CELLS[option(node, "mode")], x, state, own, index % directions == 1)
            outputs.append(output)
            last.append(tuple(final))
        x = torch.cat(outputs, 2)
    return [x.transpose(0, 1) if option(node, "batch_first") else x, *map(torch.stack, zip(*last))]
