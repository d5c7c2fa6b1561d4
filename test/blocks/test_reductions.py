"""Every reduction and regrouping of every kind of block, against the same done to its explicit values."""

import functools
import itertools
import operator

import pytest
import torch
from torch import nn

from backjac.blocks import DenseBlock, Moment, ZeroBlock, add_blocks, cost
from backjac.blocks.embedding import EmbeddingBlock
from backjac.blocks.outer import OuterBlock
from test.blocks.cases import CASES, COLUMNS, SAMPLES, Maker, assert_close
from test.blocks.checks import MOMENTS, assert_stands_for, expected_reductions, reductions


def test_reductions(build, make, tiling):
    assert_stands_for(*build(make))


def test_moments_prepared_together_are_cached_contiguous_and_independent(build, make):
    original, values = build(make)
    expected = expected_reductions(values)
    for count in (2, 3, 4):
        for moments in itertools.combinations(MOMENTS, count):
            block = original.select(slice(None))
            with torch.no_grad():
                block.prepare(functools.reduce(operator.or_, moments))
            for name in MOMENTS.values():
                result = getattr(block, name)()
                assert result is getattr(block, name)() and result.is_contiguous()
                assert_close(result, expected[name])
            for name in MOMENTS.values():
                getattr(block, name)().add_(1)
            assert_close(block.total(), expected["total"] + 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_writing_into_part_of_a_larger_result(build, make, dtype):
    block, values = build(make)
    flat = values.reshape(COLUMNS, SAMPLES, -1).to(dtype)
    larger = flat.new_zeros(SAMPLES, COLUMNS + 1, flat.shape[2] + 1)
    with torch.no_grad():
        block.write_to(larger[:, 1:, 1:].transpose(0, 1))
    torch.testing.assert_close(larger, torch.nn.functional.pad(flat.transpose(0, 1), (1, 0, 1, 0)))


def test_regroupings(build, make):
    block, values = build(make)
    index = torch.tensor([4, -1, 0, 4], device=make.device)
    selected = values[:, index]
    selected[:, 1] = 0
    assert_stands_for(block.select(index), selected)
    assert_stands_for(block.select(index).merge(2), selected.unflatten(1, (2, 2)).sum(2))
    assert_stands_for(block.select(slice(1, 2)), values[:, 1:2])
    assert_stands_for(block.regroup(2, 3, 1), values.unflatten(1, (2, 3)).sum(1))
    assert_stands_for(block.spread(2), values.sum(1).unflatten(0, (2, 2)))


def test_no_rows(build, make):
    block, values = build(make)
    nothing, zeros = block.select(slice(0, 0)), torch.zeros_like(values[:, :2])
    assert_stands_for(nothing, values[:, :0])
    for empty in nothing.select(torch.tensor([-1, -1])), nothing.regroup(1, 2, 0):
        assert_stands_for(empty, zeros)
        for sharing in "expand", "reduce":
            assert not any(factor.any() for factor in empty.kronecker(sharing, 100).factors())
    assert not any(factor.any() for factor in nothing.kronecker("expand", 100).factors())


@pytest.mark.parametrize("pairing", [0, float("inf")], ids=["positions", "values"])
def test_inner_products_between_kinds(make, monkeypatch, pairing):
    monkeypatch.setattr(cost, "gram_cost", lambda *_: pairing)
    cases = [case for case in (build(make) for build in CASES.values()) if case[0].shape == (12, 18)]
    assert len(cases) > 10
    for (first, mine), (second, theirs) in itertools.product(cases, repeat=2):
        expected = torch.einsum("vnij,wmij->vnwm", mine, theirs[:, 2:])
        assert_close(first.gram(second.select(slice(2, None))), expected)
        assert_close(first.column_gram(second.select(slice(2, None))), torch.einsum("vnvm->vnm", expected))
        assert_close(add_blocks([first, second]).norms(), (mine + theirs).square().sum((2, 3)))


@pytest.mark.parametrize("tiling", ["whole", "rows"], indirect=True)
def test_inner_products_by_positions(build, make, monkeypatch, tiling):
    monkeypatch.setattr(cost, "gram_cost", lambda *_: 0)
    assert_stands_for(*build(make))


def test_a_nan_stays_in_its_sample(build, device):
    def poisoned(operand):
        stacked = operand.shape[:2] == (COLUMNS, SAMPLES)
        return operand.index_fill(int(stacked), torch.tensor(0, device=device), torch.nan) if operand.dim() else operand

    block, values = build(Maker(device, poisoned))
    results, expected = reductions(block), expected_reductions(values)
    for name, axis in {"dense": 1, "norms": 1, "sample_squares": 0}.items():
        assert_close(results[name].narrow(axis, 1, SAMPLES - 1), expected[name].narrow(axis, 1, SAMPLES - 1))
    assert_stands_for(block.select(torch.tensor([-1, 1])), torch.stack([0 * values[:, 0], values[:, 1]], 1))


def test_low_and_mixed_precision_accumulate_in_float32(build, device):
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.float32])
    block, values = build(Maker(device, lambda operand: operand.to(next(dtypes))))
    expected = {name: value.float() for name, value in expected_reductions(values).items()}
    with torch.backends.cudnn.flags(allow_tf32=False):
        torch.testing.assert_close(reductions(block), expected, rtol=1e-5, atol=1e-3)


def test_meta_device(build):
    block, values = build(Maker("cpu", lambda operand: operand.to("meta")))
    block = block.select(torch.arange(SAMPLES, device="meta"))
    results = reductions(block)
    assert {name: result.shape for name, result in results.items()} == {
        name: value.shape for name, value in expected_reductions(values).items()
    }
    assert all(result.is_meta for result in [*results.values(), *block.kronecker("reduce", 15).factors()])


def assert_differentiable(build, device, reduce):
    """Scaling each operand by s makes a polynomial in s, whose derivative a central difference gives."""

    def results(scale):
        torch.manual_seed(1)
        tensors = reduce(build(Maker(device, lambda operand: operand * scale))[0])
        return torch.stack(
            [0 * scale + (tensor * torch.rand_like(tensor.flatten()).view(tensor.shape)).sum() for tensor in tensors]
        )

    scale = torch.ones((), dtype=torch.float64, device=device, requires_grad=True)
    outputs = results(scale)
    expected = (results(scale.detach() + 1e-6) - results(scale.detach() - 1e-6)) / 2e-6
    weights = 1 / (1 + expected.abs())
    torch.testing.assert_close(
        torch.autograd.grad(outputs, scale, weights)[0], weights @ expected, rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("tiling", ["rows"], indirect=True)
def test_differentiable(build, device, tiling):
    def reduce(block):
        together = block.select(slice(None))
        together.prepare(Moment.DENSE | Moment.TOTAL | Moment.SQUARES | Moment.NORMS)
        tensors = [*reductions(block).values(), *(getattr(together, name)() for name in MOMENTS.values())]
        return tensors + [factor for way in ("expand", "reduce") for factor in block.kronecker(way, 15).factors()]

    assert_differentiable(build, device, reduce)


def test_inner_products_by_pairs_of_positions_are_differentiable(build, device, monkeypatch):
    """On a block that has cached nothing yet, so that the check for cancellation is the first to lay it out."""
    monkeypatch.setattr(cost, "gram_cost", lambda *_: 0)
    assert_differentiable(build, device, lambda block: [block.gram(block), block.column_gram(block)])


def test_large_values_take_loops_in_place_of_temporaries(build, make, monkeypatch):
    monkeypatch.setattr(cost, "worth_a_call", lambda *_: True)
    assert_stands_for(*build(make))


def test_what_stays_factored(make):
    linear, _ = CASES["linear"](make)
    assert linear.merge(3).left.source.data_ptr() == linear.left.source.data_ptr()
    for block in linear.spread(2), linear.transposed(), linear.reshaped([216]), add_blocks([linear] * 300):
        assert isinstance(block, OuterBlock)
    assert (linear.positions, linear.merge(3).positions, add_blocks([linear] * 300).positions) == (1, 3, 300)
    assert isinstance(CASES["embedding"](make)[0].spread(2).transposed(), EmbeddingBlock)
    assert isinstance(CASES["reused dense"](make)[0], DenseBlock)
    assert isinstance(add_blocks([CASES["zero"](make)[0].transposed()] * 2), ZeroBlock)


def test_norms_of_a_large_tied_table_never_form_it(make, monkeypatch):
    embedding, head = nn.Embedding(50_000, 2), nn.Linear(2, 50_000)
    (first, mine), (second, theirs) = make.layer(embedding, 1), make.layer(head, 2)
    for kind in OuterBlock, EmbeddingBlock:
        monkeypatch.setattr(kind, "_flat", None)
    assert_close(add_blocks([first, second]).norms(), (mine + theirs).square().sum((2, 3)))


def test_wrong_sizes_are_refused(make):
    block, other = make.dense(2, 3)[0], make.dense(3, 2)[0]
    for message, attempt in {
        "cannot be laid out": lambda: block.merge(4),
        "cannot be spread": lambda: block.spread(3),
        "cannot be reshaped": lambda: block.reshaped([5]),
        "no such inner products": lambda: block.gram(other),
        "of one size": lambda: add_blocks([block, other]),
        "takes values": lambda: DenseBlock(torch.zeros(3)),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.parametrize("stride", [1, (2, 1)])
def test_the_patches_of_a_pointwise_convolution_are_its_pixels(make, stride):
    block, values = make.layer(nn.Conv2d(4, 6, 1, stride, groups=2), 4, 3, 2, method="unfold")
    assert_stands_for(block, values)
    assert_stands_for(block.merge(2), values.unflatten(1, (3, 2)).sum(2))
    assert (block.right.vectors.data_ptr() == block.right.source.data_ptr()) == (stride == 1)
