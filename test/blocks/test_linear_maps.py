"""Dot products and projections of every kind of block, against those of the values that autograd gives."""

import pytest
import torch
from torch import nn

from backjac.blocks import DenseBlock, linear_maps
from backjac.blocks.linear_maps import dots, projected
from backjac.blocks.operands import OuterOperand
from backjac.blocks.outer import OuterBlock
from test.blocks.cases import COLUMNS, SAMPLES, Maker, added, assert_close, transposed


def flat(values, leading):
    return values.reshape(*values.shape[:leading], -1)


def projection_matrix(shape, size, seed, device="cpu"):
    """``[P, at most size]``: the image of each unit vector."""
    count = torch.Size(shape).numel()
    units = torch.eye(count, dtype=torch.float64, device=device).view(1, count, *shape)
    return projected(DenseBlock(units), size, seed)[0]


@pytest.mark.parametrize("count", [2, 40])
def test_dots(build, make, tiling, count):
    block, values = build(make)
    vectors = make.randn(count, *block.shape)
    assert_close(dots(block, vectors), flat(values, 2) @ flat(vectors, 1).T)


@pytest.mark.parametrize("size", [5, 14, 216])
def test_every_factoring_has_the_same_projection(build, make, tiling, size):
    block, values = build(make)
    found = projected(block, size, 3)
    assert found.shape == (COLUMNS, SAMPLES, min(size, block.shape.numel()))
    assert_close(found, flat(values, 2) @ projection_matrix(block.shape, size, 3, make.device))


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_operands_on_tensor_cores(build, device, dtype):
    """The vectors are beyond the range of float16."""
    make = Maker(device, lambda operand: operand.to(dtype))
    block, values = build(make)
    vectors = 2.0**20 * make.randn(2, *block.shape)
    matrices = flat(vectors, 1).T, projection_matrix(block.shape, 5, 0, device)
    for found, matrix in zip((dots(block, vectors.float()), projected(block, 5, 0)), matrices):
        assert found.dtype == torch.float32
        assert (found - flat(values, 2) @ matrix).norm() <= 0.01 * (flat(values, 2) @ matrix).norm()


@pytest.mark.parametrize(("shape", "size"), [((11,), 4), ((5, 6), 1), ((2, 9), 3), ((9, 9), 4), ((3, 1, 2), 4)])
def test_projections_are_unbiased(shape, size):
    """An entry of M Mᵀ has a variance of at most 1, so a mean over 400 seeds is within 0.25 of the identity's."""
    grams = torch.stack([(m := projection_matrix(shape, size, seed)) @ m.T for seed in range(400)])
    assert (grams.mean(0) - torch.eye(len(m))).abs().max() < 0.25
    assert grams.mean(0).diagonal().mean() == pytest.approx(1, abs=0.02)


def test_the_noise_for_one_outer_product_is_as_the_manual_says():
    """Two sides of 128 and a fold to 1024 give a relative variance of 2/128 + 2/128 + 2/1024."""
    left, right = (OuterOperand(torch.randn(1, 400, 1, 300), stacked, torch.float32) for stacked in (True, False))
    norms = left.source.square().sum((2, 3)) * right.source.square().sum((2, 3))
    ratios = projected(OuterBlock(left, right, (300, 300)), 1024, 0).square().sum(2) / norms
    assert (ratios.mean(), ratios.std()) == pytest.approx((1, 0.18), abs=0.03)


def test_small_values_stay_as_they_are():
    assert_close(projection_matrix((3, 4), 12, 0), torch.eye(12, dtype=torch.float64))


def test_large_factors_are_never_multiplied_out(make, monkeypatch):
    tied = added(make.layer(nn.Embedding(40, 30), 3), make.layer(nn.Linear(30, 40), 3, 30))
    cases = [tied, transposed(make.layer(nn.Linear(40, 30), 50, 40)), make.layer(nn.Conv2d(4, 40, 3), 4, 5, 5)]
    monkeypatch.setattr(linear_maps, "_panels", None)
    for block, values in cases:
        vector = make.randn(1, *block.shape)
        assert_close(dots(block, vector), flat(values, 2) @ flat(vector, 1).T)
        assert projected(block, 16, 0).shape == (COLUMNS, SAMPLES, 16)


@pytest.mark.parametrize("sides", ["left", "right", "left right"])
def test_mapped_is_the_block_of_the_mapped_values(build, make, tiling, sides):
    block, values = build(make)
    values = values.reshape(COLUMNS, SAMPLES, block.shape[:1].numel(), -1)
    left, right = (
        make.randn(size, 3) if side in sides else None for side, size in zip(("left", "right"), values.shape[2:])
    )
    values = values if left is None else left.T @ values
    values = values if right is None else values @ right
    assert_close(block.mapped(left, right).dense(), values)
    assert_close(block.mapped(left, right).squares(), values.square().sum((0, 1)))
    assert_close(block.mapped(left, right).norms(), values.square().sum((2, 3)))
