"""Kronecker factors against a brute-force statement of their definitions."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.blocks import StackedBlock, ZeroBlock, add_blocks
from backjac.blocks.operands import OuterOperand
from test.blocks.cases import CASES, SAMPLES, assert_close, patches_of, per_sample

sharings = pytest.mark.parametrize("sharing", ["expand", "reduce", "backpack"])


def square(vectors):
    """``[G, D, D]``: the sum of the outer squares of ``[..., G, T, D]``."""
    return torch.einsum("...gti,...gtj->gij", vectors, vectors)


def definition(inputs, gradients, sharing):
    """Each group's A and B, from inputs ``[N, G, T, D]`` and gradients ``[V, N, G, T, D]``."""
    samples, _, positions, _ = inputs.shape
    if sharing == "expand":
        return square(inputs) / (samples * positions), square(gradients)
    inputs = inputs.mean(2, keepdim=True) if sharing == "reduce" else inputs
    return square(inputs) / samples, square(gradients.sum(3, keepdim=True))


def full(factor):
    return factor.diag() if factor.dim() == 1 else factor


def assert_factors(block, sharing, expected):
    assert_close(block.kronecker(sharing, 1000).factors(), expected)
    assert_close(block.kronecker(sharing, 0).factors(), [full(factor).diag() for factor in expected])


@sharings
def test_linear(make, sharing, tiling):
    d, x, mat = make.call(nn.Linear(7, 6), 3, 7)
    (a,), (b,) = definition(x[:, None], mat[:, :, None], sharing)
    assert_factors(d.weight_block(mat), sharing, [b, a])
    assert_factors(d.weight_block(mat).transposed(), sharing, [a, b])
    assert_factors(d.bias_block(mat), sharing, [b])
    sums = d.weight_block(mat).kronecker(sharing, 6)
    assert_close(sums.factors(), [b, a.diag()])
    assert (sums.input_axis, d.weight_block(mat).transposed().kronecker(sharing, 6).input_axis) == (1, 0)
    assert_close(sums.product().input_mean, None if sharing == "backpack" else x.mean((0, 1)))


@sharings
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {}),
        (1, {"padding": 1}),
        (16, {"padding": (4, 31)}),
        (3, {"padding": (2, 0), "dilation": (4, 1)}),
        (4, {"groups": 2, "stride": 2, "padding": (1, 0)}),
        (2, {"dilation": (2, 1), "stride": (3, 1), "padding": 2}),
    ],
)
def test_convolution(make, sharing, channels, options, tiling):
    layer = nn.Conv2d(channels, 4, (3, 2), **options)
    d, x, mat = make.call(layer, channels, 7, 6)
    patches = patches_of(layer, x)
    a, b = definition(patches, mat.flatten(3).unflatten(2, (layer.groups, -1)).mT, sharing)
    assert_factors(d.weight_block(mat), sharing, [torch.block_diag(*b), a.mean(0)])
    assert_factors(d.bias_block(mat), sharing, [torch.block_diag(*b)])
    if sharing != "backpack":
        assert_close(d.weight_block(mat).kronecker(sharing, 100).product().input_mean, patches.mean((0, 1, 2)))


@sharings
def test_transposed_convolution(make, sharing):
    layer = nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2)
    d, x, mat = make.call(layer, 4, 2, 3)
    gradients = torch.stack([patches_of(layer, column) for column in mat])
    a, b = definition(x.flatten(2).unflatten(1, (2, -1)).mT, gradients, sharing)
    assert_factors(d.weight_block(mat), sharing, [torch.block_diag(*a), b.mean(0)])
    sums = d.weight_block(mat).kronecker(sharing, 100)
    assert (sums.input_axis, sums.product().input_mean) == (0, None)


@sharings
def test_embedding(make, sharing):
    d, x, mat = make.call(nn.Embedding(5, 3), 4)
    (a,), (b,) = definition(F.one_hot(x, 5).double()[:, None], mat[:, :, None], sharing)
    assert_factors(d.weight_block(mat), sharing, [a.diag(), b])
    assert_factors(d.weight_block(mat).transposed(), sharing, [b, a.diag()])


@sharings
def test_padding_does_not_count(make, sharing):
    d, x, mat = make.call(nn.Linear(4, 3), 4)
    padded = d.weight_block(mat).select(torch.tensor([0, 1, -1, -1, -1, -1, 2, -1, 3, 4, 5, -1])).merge(3)
    assert_factors(padded, sharing, d.weight_block(mat).merge(2).kronecker(sharing, 100).factors())
    d, x, mat = make.call(nn.Embedding(5, 3, padding_idx=0), 3)
    x.clamp_min_(1)[:, 0] = 0
    unpadded = type(d)(nn.Embedding(5, 3), x[:, 1:], d.output[:, 1:]).weight_block(mat[:, :, 1:])
    assert_factors(d.weight_block(mat), sharing, unpadded.kronecker(sharing, 100).factors())


@sharings
def test_reused_weights_pool_their_positions(make, sharing):
    layer = nn.Conv2d(2, 3, 2)
    calls = [make.call(layer, 2, 3, width) for width in (3, 8)]
    inputs = torch.cat([patches_of(layer, x) for _, x, _ in calls], 2)
    (a,), (b,) = definition(inputs, torch.cat([mat.flatten(3).mT[:, :, None] for *_, mat in calls], 3), sharing)
    assert_factors(add_blocks(d.weight_block(mat) for d, _, mat in calls), sharing, [b, a])
    assert_factors(add_blocks(d.bias_block(mat) for d, _, mat in calls), sharing, [b])


@pytest.mark.parametrize("max_size", [100, 4])
def test_tied_weights_keep_the_partial_traces_of_the_sum(make, max_size):
    blocks = make.layer(nn.Embedding(5, 3), 2)[0], make.layer(nn.Linear(3, 5), 2, 3)[0]

    def matrix(block):
        return torch.kron(*map(full, block.kronecker("expand", max_size).factors())).view(5, 3, 5, 3)

    for traced in "ijkj->ik", "ijil->jl":
        assert_close(torch.einsum(traced, matrix(add_blocks(blocks))), torch.einsum(traced, sum(map(matrix, blocks))))
    sums = add_blocks(blocks).kronecker("expand", max_size)
    assert (sums.input_axis, sums.product().input_mean) == (None, None)


@pytest.mark.parametrize(
    "name", ["linear", "linear reshaped", "linear reshaped transposed", "conv one stop", "dense", "mixed", "zero"]
)
@sharings
def test_exact_for_one_sample_and_position(make, name, sharing):
    block, values = CASES[name](make)
    flat = values[:, 0].flatten(1)
    factors = block.select(slice(1)).kronecker(sharing, 1000).factors()
    assert_close(functools.reduce(torch.kron, factors), flat.T @ flat)
    factors = block.select(slice(1)).kronecker(sharing, 0).factors()
    assert_close(functools.reduce(torch.kron, factors), flat.square().sum(0))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_columns_may_come_in_chunks(build, make, sharing):
    block, values = build(make)
    nothing, sums = ZeroBlock(1, SAMPLES, values[0, 0]), None
    for chunk in nothing, block._tile(slice(1), None), nothing, block._tile(slice(1, None), None):
        sums = chunk.kronecker(sharing, 15, sums)
    assert_close(sums.factors(), block.kronecker(sharing, 15).factors())


@sharings
def test_batches_join(build, make, sharing):
    block, values = build(make)
    first, second = (block.select(rows).kronecker(sharing, 15) for rows in (slice(2), slice(2, None)))
    nothing, expected = ZeroBlock(1, 1, values[0, 0]).kronecker(sharing, 15), block.kronecker(sharing, 15)
    joined = nothing.joined(first).joined(nothing).joined(second)
    assert_close([*joined.factors(), joined.product().input_mean], [*expected.factors(), expected.product().input_mean])


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(3, 2), (3,)), (nn.Conv1d(3, 2, 2), (3, 4))])
def test_weight_and_bias_compute_their_factor_once(make, monkeypatch, layer, shape):
    d, _, mat = make.call(layer, *shape)
    calls, second_moment = [], OuterOperand.second_moment
    monkeypatch.setattr(
        OuterOperand, "second_moment", lambda *args: calls.append(args[0].stacked) or second_moment(*args)
    )
    index = torch.tensor([0, 1, -1, 5])

    def factor(name, mat):
        return d.param_block(name, mat).select(index).merge(2).kronecker("expand", 100).factors()[0]

    doubled = factor("weight", mat).mul_(2)
    assert_close(factor("bias", mat), doubled / 2)
    assert calls.count(True) == 1
    factor("weight", mat)
    assert_close(factor("bias", 2 * mat), doubled * 2)


def test_weight_and_bias_share_their_inner_products(make):
    d, x, mat = make.call(nn.Linear(300, 20), 300)
    for stack in mat, mat, 2 * mat:
        weight, bias = d.weight_block(stack), d.bias_block(stack)
        products = torch.einsum("vno,wmo->vnwm", stack, stack)
        assert_close(weight.gram(weight), products * (x @ x.T)[:, None])
        assert_close(bias.gram(bias).mul_(2), 2 * products)


def orthogonal(make, size):
    return torch.linalg.qr(make.randn(size, size)).Q


def rotated_squares(values, bases, sizes):
    bases = [torch.eye(size).to(values) if basis is None else basis for basis, size in zip(bases, sizes)]
    rotation = functools.reduce(torch.kron, [basis.contiguous() for basis in bases])
    return (values.reshape(-1, len(rotation)) @ rotation).square().sum(0).view(sizes)


@pytest.mark.parametrize("diagonal", [(), (0,), (1,), (0, 1)])
def test_eigenbasis_squares(build, make, diagonal):
    block, values = build(make)
    sizes = [len(factor) for factor in block.kronecker("expand", 0).factors()]
    bases = [None if axis in diagonal else orthogonal(make, size) for axis, size in enumerate(sizes)]
    assert_close(block.eigenbasis_squares(bases), rotated_squares(values, bases, sizes))


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(3, 4), (2, 3)), (nn.Conv1d(4, 6, 2, groups=2), (4, 4))])
def test_eigenbasis_squares_with_the_bias_folded_in(make, layer, shape, tiling):
    d, x, mat = make.call(layer, *shape)
    values = torch.cat([per_sample(layer, x, mat).flatten(3), per_sample(layer, x, mat, "bias")[..., None]], 3)
    bases = [orthogonal(make, size) for size in values.shape[2:]]
    expected = rotated_squares(values, bases, values.shape[2:])
    assert_close(d.weight_block(mat).eigenbasis_squares(bases, True), expected)
    if isinstance(layer, nn.Linear):
        assert_close(d.weight_block(mat).transposed().eigenbasis_squares(bases[::-1], True), expected.T)


def test_refusals(make):
    linear, embedding = CASES["linear"](make)[0], CASES["embedding"](make)[0]
    with pytest.raises(ValueError, match="sharing must be"):
        linear.kronecker("mean", 10)
    with pytest.raises(ValueError, match="differ in size"):
        linear.kronecker("expand", 10, make.dense(12, 18)[0].kronecker("expand", 10))
    with pytest.raises(ValueError, match="can be folded only"):
        embedding.eigenbasis_squares([None, None], bias=True)


@sharings
@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_positions_count_once_any_column_has_reached_them(make, sharing, on_a_gpu, request):
    if on_a_gpu:
        request.getfixturevalue("tensor_cores")
    d, x, mat = make.call(nn.Linear(7, 6), 4, 7)
    mat[:, :, 3] = mat[0] = mat[:2, :, 1] = mat[2:, :, 0] = mat[:3, 2, 2] = 0
    sums = None
    for column in mat.split(1):
        sums = d.weight_block(column).kronecker(sharing, 100, sums)
    (a,), (b,) = definition(x[:, None, :3], mat[:, :, None, :3], sharing)
    assert_close(sums.factors(), [b, a])


@pytest.mark.parametrize("max_size", [100, 5])
def test_experts_have_the_factors_of_one_matrix_that_holds_them_all(make, max_size):
    calls = {index: make.call(nn.Linear(3, 2), positions, 3) for index, positions in ((0, 2), (2, 5))}
    block = StackedBlock({index: d.weight_block(mat) for index, (d, _, mat) in calls.items()}, 3)
    inputs = torch.cat([x for _, x, _ in calls.values()], 1)[:, None]
    gradients = torch.cat([F.pad(mat, (2 * index, 4 - 2 * index)) for index, (*_, mat) in calls.items()], 2)[:, :, None]
    (a,), (b,) = definition(inputs, gradients, "expand")
    assert_close(block.kronecker("expand", max_size).factors(), [b if max_size > 6 else b.diag(), a])
    inputs = torch.cat([F.pad(x, (3 * index, 6 - 3 * index)) for index, (_, x, _) in calls.items()], 1)[:, None]
    (a,), (b,) = definition(inputs, torch.cat([mat for *_, mat in calls.values()], 2)[:, :, None], "expand")
    assert_close(block.transposed().kronecker("expand", max_size).factors(), [a if max_size > 9 else a.diag(), b])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.ConvTranspose1d(2, 3, 3, padding=3), (2, 5)),
        (nn.ConvTranspose2d(3, 2, (3, 2), 2, (1, 0), (1, 0), dilation=(1, 2)), (3, 2, 3)),
        (nn.ConvTranspose3d(2, 2, 2, 3), (2, 1, 2, 2)),
    ],
)
def test_backpack_reads_a_transposed_convolution_as_an_ordinary_one(make, layer, shape):
    block, values = make.layer(layer, *shape)
    swapped = block.as_in_backpack()
    assert_close(swapped.dense(), values.transpose(2, 3))
    assert [len(f) for f in swapped.kronecker("backpack", 100).factors()] == [
        len(values[0, 0, 0]),
        values[0, 0, :, 0].numel(),
    ]
