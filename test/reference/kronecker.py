"""Kronecker factors with ``sharing="expand"`` by their definition, from plain autograd on any model."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.autograd.graph import GradientEdge

from test.reference.derivatives import trainable


class Use(NamedTuple):
    """A layer's node that takes a parameter. In ``x @ W.T`` it is transposed."""

    node: object
    slot: int
    is_transposed: bool


SLOTS = {"Addmm": (0, 2), "Mm": (1,), "Convolution": (1, 2), "Embedding": (0,)}


def kind(node):
    return node.name().removesuffix("Backward0")


def slots(node):
    """Where a layer's node takes parameters. On an input that is not contiguous, Linear adds its bias separately."""
    if kind(node) == "Add" and (first := node.next_functions[0][0]) is not None and kind(first) == "UnsafeView":
        return (1,) if kind(first.next_functions[0][0]) in ("Mm", "Bmm") else ()  # an Addmm has added its own
    return SLOTS.get(kind(node), ())


def uses_of(output):
    """By parameter, the layers that take it as it is or transposed."""
    uses, nodes = defaultdict(list), [output.grad_fn]
    for node in nodes:
        for slot, (child, _) in enumerate(node.next_functions):
            nodes += [child] if child is not None and child not in nodes else []
            is_transposed = False
            while child is not None and kind(child) == "T":
                child, is_transposed = child.next_functions[0][0], not is_transposed
            if hasattr(child, "variable") and slot in slots(node):
                uses[child.variable].append(Use(node, slot, is_transposed))
    return uses


def by_groups(images, groups):
    """[..., G * C, *space] -> [..., G, pixels of all samples, C], for images [V, N, ...]."""
    return images.flatten(3).unflatten(2, (groups, -1)).permute(0, 2, 1, 4, 3).flatten(2, 3)


def patches(images, node, space):
    """[V, N, C, *size] -> [V, N, C * kernel, *space], by convolving with unit kernels."""
    kernel, channels = node._saved_weight.shape[2:], images.shape[2]
    units = torch.eye(kernel.numel()).to(images).view(-1, 1, *kernel).repeat(channels, *[1] * (len(kernel) + 1))
    convolve = getattr(F, f"conv{len(kernel)}d")
    found = convolve(
        images.flatten(0, 1), units, None, node._saved_stride, node._saved_padding, node._saved_dilation, channels
    )
    return found[(..., *map(slice, space))].unflatten(0, images.shape[:2])


def sides(parameter, use, gradients):
    """The inputs [1, G, rows, I] or None for a bias, the gradients [V, G, rows, O], and whether inputs come first."""
    node = use.node
    if kind(node) == "Convolution":
        groups = node._saved_groups
        if use.slot == 2:
            return None, by_groups(gradients, groups), False
        x = node._saved_input[None]
        if node._saved_transposed:
            return by_groups(x, groups), by_groups(patches(gradients, node, x.shape[3:]), groups), True
        return by_groups(patches(x, node, gradients.shape[3:]), groups), by_groups(gradients, groups), False
    gradients = gradients.flatten(1, -2)[:, None]
    if kind(node) == "Embedding":
        ids = node._saved_indices.flatten()
        kept = ids != (node._saved_padding_idx if node._saved_padding_idx < len(parameter) else -1)
        return F.one_hot(ids[kept], len(parameter)).to(gradients)[None, None], gradients[:, :, kept], True
    if parameter.dim() == 1:
        return None, gradients, False
    x = node._saved_mat1 if kind(node) == "Addmm" else node._saved_self
    return x[None, None], gradients, not use.is_transposed


def product(inputs, gradients, inputs_first):
    """The groups split the rows of a weight, and share its columns."""
    B = torch.einsum("vgri,vgrj->gij", gradients, gradients)
    if inputs is None:
        return [torch.block_diag(*B)]
    A = torch.einsum("vgri,vgrj->gij", inputs, inputs) / inputs.shape[2]
    left, right = (A, B) if inputs_first else (B, A)
    return [torch.block_diag(*left), right.mean(0)]


def kronecker_factors(model, output, columns, counted=None):
    """By name, the dense factors for the root ``columns``, [V, *output.shape], each of which touches one sample.

    ``counted``, [N], leaves out the other samples, in a model whose layers all have their samples first.
    """
    parameters, uses = trainable(model), uses_of(output)
    nodes = list({use.node: None for each in uses.values() for use in each})
    inputs = [*parameters.values(), *(GradientEdge(node, 0) for node in nodes)]
    pulled = torch.autograd.grad(output, inputs, columns, retain_graph=True, allow_unused=True, is_grads_batched=True)
    at_node, factors = dict(zip(nodes, pulled[len(parameters) :])), {}
    for (name, parameter), gradient in zip(parameters.items(), pulled):
        ways = defaultdict(list)
        for use in uses[parameter]:
            x, g, inputs_first = sides(parameter, use, at_node[use.node])
            if counted is not None and x is not None:
                x, g = (side[:, :, counted.repeat_interleave(side.shape[2] // len(counted))] for side in (x, g))
            ways[kind(use.node) == "Convolution", inputs_first].append((x, g))
        if gradient is None:
            factors[name] = None
        elif not ways:
            factors[name] = [gradient.flatten(1).T @ gradient.flatten(1)]
        else:
            factors[name] = combined([one_way(*key, pairs, len(output)) for key, pairs in ways.items()])
    return factors


def one_way(is_convolution, inputs_first, pairs, samples):
    """The uses count as positions. Positions of a sequence that have no gradient are padding."""
    g = torch.cat([g for _, g in pairs], 2)
    x = None if pairs[0][0] is None else torch.cat([x for x, _ in pairs], 2)
    if x is not None and not is_convolution and g.shape[2] > samples:
        x = x[:, :, g.any((0, 1, 3))]
    return product(x, g, inputs_first)


def combined(products):
    """The one product with the same partial traces as the sum of these."""
    if len(products) == 1:
        return products[0]
    left = sum(left * right.trace() for left, right in products)
    return [left, sum(right * left.trace() for left, right in products) / left.trace()]
