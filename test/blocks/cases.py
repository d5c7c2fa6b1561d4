"""Blocks of every kind, each with the values that plain autograd gives."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from backjac.blocks import BiasBlock, DenseBlock, StackedBlock, ZeroBlock, add_blocks, ragged
from backjac.derivatives.registry import rule_for
from test import reference

COLUMNS, SAMPLES = 4, 6


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


def per_sample(layer, x, mat, name="weight"):
    """``[V, N, *p]``, one backward pass at a time."""
    products = [(layer(sample[None])[0] * u).sum() for vectors in mat for sample, u in zip(x, vectors)]
    return reference.gradients(products, getattr(layer, name))[0].unflatten(0, mat.shape[:2])


class Maker:
    """Makes operands and blocks on one device. ``convert`` acts on each floating operand of a block."""

    def __init__(self, device, convert=lambda operand: operand):
        self.device, self.convert = device, convert

    def randn(self, *shape):
        """Values that every floating dtype holds exactly."""
        return torch.randn(shape).bfloat16().half().double().to(self.device)

    def call(self, layer, *shape, method=None):
        layer = layer.double().to(self.device)
        if isinstance(layer, nn.Embedding):
            x = torch.randint(layer.num_embeddings, (SAMPLES, *shape)).to(self.device)
        else:
            x = self.randn(SAMPLES, *shape)
        output = layer(x).detach()
        derivatives = rule_for(layer)(layer, self.operand(x), output)
        if method:
            derivatives.weight_method = method
        return derivatives, x, self.randn(COLUMNS, *output.shape)

    def operand(self, tensor):
        converted = self.convert(tensor.double())
        return converted if tensor.is_floating_point() else tensor.to(converted.device)

    def layer(self, layer, *shape, name="weight", method=None):
        derivatives, x, mat = self.call(layer, *shape, method=method)
        return derivatives.param_block(name, self.operand(mat)), per_sample(layer, x, mat, name)

    def dense(self, *shape):
        values = self.randn(COLUMNS, SAMPLES, *shape)
        return DenseBlock(self.operand(values)), values

    def terms(self, count, size):
        terms = self.randn(COLUMNS, SAMPLES, count, size)
        return BiasBlock(self.operand(terms)), terms.sum(2)

    def zero(self, *shape):
        values = self.randn(COLUMNS, SAMPLES, *shape) * 0
        return ZeroBlock(COLUMNS, SAMPLES, self.operand(values[0, 0]).detach()), values


def added(*cases):
    return add_blocks(block for block, _ in cases), sum(values for _, values in cases)


def transposed(case):
    return case[0].transposed(), case[1].mT


def reshaped(case, *shape):
    return case[0].reshaped(shape), case[1].reshape(COLUMNS, SAMPLES, *shape)


def stacked(length, index, case):
    values = case[1].new_zeros(COLUMNS, SAMPLES, length, *case[1].shape[2:])
    values[:, :, index] = case[1]
    return StackedBlock({index: case[0]}, length), values


def uneven(case, owners):
    """In buckets, however few the rows."""
    owners = torch.tensor(owners)
    with mock.patch.object(ragged, "ragged", ragged.RaggedBlock):
        block = ragged.group_rows(case[0], owners, SAMPLES)
    return block, torch.stack([case[1][:, owners == sample].sum(1) for sample in range(SAMPLES)], 1)


def patches_of(layer, x):
    """``[N, G, T, D]``: what each filter of a Conv2d is multiplied with."""
    patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    return patches.unflatten(1, (layer.groups, -1)).mT


# Most have shape (12, 18), so that any two of them have inner products.
CASES = {
    "dense": lambda m: m.dense(12, 18),
    "dense scalar": lambda m: m.dense(),
    "zero": lambda m: m.zero(12, 18),
    "terms": lambda m: m.terms(3, 5),
    "linear bias": lambda m: m.layer(nn.Linear(3, 4), 3, name="bias"),
    "linear": lambda m: m.layer(nn.Linear(18, 12), 18),
    "linear short": lambda m: m.layer(nn.Linear(18, 12), 2, 18),
    "linear long": lambda m: m.layer(nn.Linear(18, 12), 3, 5, 18),
    "linear transposed": lambda m: transposed(m.layer(nn.Linear(12, 18), 2, 12)),
    "linear reshaped": lambda m: reshaped(m.layer(nn.Linear(9, 24), 9), 12, 18),
    "linear reshaped transposed": lambda m: transposed(reshaped(m.layer(nn.Linear(9, 24), 9), 18, 12)),
    "embedding": lambda m: m.layer(nn.Embedding(12, 18), 5),
    "embedding padded": lambda m: m.layer(nn.Embedding(3, 4, padding_idx=1), 2),
    "embedding transposed": lambda m: transposed(m.layer(nn.Embedding(18, 12, padding_idx=0), 2)),
    "embedding reshaped": lambda m: transposed(reshaped(m.layer(nn.Embedding(3, 4), 2), 2, 6)),
    "conv unfold": lambda m: m.layer(nn.Conv2d(2, 4, (3, 2), 2, 1), 2, 5, 4, method="unfold"),
    "conv planar": lambda m: m.layer(nn.Conv2d(2, 4, 2, groups=2), 2, 3, 7, method="unfold"),
    "conv grouped": lambda m: m.layer(nn.Conv2d(4, 6, 2, 1, 1, 2, groups=2), 4, 3, 4, method="grouped"),
    "conv one stop": lambda m: reshaped(m.layer(nn.Conv2d(2, 12, 3), 2, 3, 3, method="grouped"), 12, 18),
    "conv two stops": lambda m: reshaped(m.layer(nn.Conv1d(6, 12, 3), 6, 4), 12, 18),
    "conv bias": lambda m: m.layer(nn.Conv2d(2, 4, 2, groups=2), 2, 3, 3, name="bias"),
    "conv transposed unfold": lambda m: m.layer(nn.ConvTranspose1d(4, 6, 3, 2, groups=2), 4, 3, method="unfold"),
    "conv transposed grouped": lambda m: m.layer(nn.ConvTranspose2d(2, 3, 2, 2), 2, 2, 3, method="grouped"),
    "reused linear": lambda m: added(m.layer(nn.Linear(18, 12), 18), m.layer(nn.Linear(18, 12), 2, 18), m.zero(12, 18)),
    "reused conv": lambda m: added(m.layer(nn.Conv1d(2, 3, 2), 2, 3), m.layer(nn.Conv1d(2, 3, 2), 2, 9)),
    "reused embedding": lambda m: added(m.layer(nn.Embedding(5, 3, 0), 2), m.layer(nn.Embedding(5, 3), 3)),
    "reused bias": lambda m: added(m.terms(2, 4), m.layer(nn.Conv1d(2, 4, 2, groups=2), 2, 3, name="bias")),
    "reused dense": lambda m: added(m.dense(3, 2), transposed(m.dense(2, 3)), reshaped(m.dense(6), 3, 2)),
    "tied": lambda m: added(m.layer(nn.Embedding(12, 18), 2), m.layer(nn.Linear(18, 12), 2, 18)),
    "tied transposed": lambda m: transposed(added(m.layer(nn.Embedding(18, 12), 2), m.layer(nn.Linear(12, 18), 12))),
    "autoencoder": lambda m: added(m.layer(nn.Linear(18, 12), 18), transposed(m.layer(nn.Linear(12, 18), 12))),
    "uneven": lambda m: transposed(uneven(m.layer(nn.Linear(3, 4), 2, 3), [0, 3, 3, -1, 3, 4])),
    "experts": lambda m: added(*(stacked(3, index, m.layer(nn.Linear(3, 2), 2, 3)) for index in (2, 0, 2))),
    "mixed": lambda m: added(reshaped(added(m.layer(nn.Linear(3, 2), 3), m.dense(2, 3)), 6), m.terms(2, 6)),
}
