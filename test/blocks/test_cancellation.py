"""Norms, and with them clipping bounds, where the terms of a sample's gradient nearly cancel."""

import pytest
import torch

from backjac.blocks import CancellationChecks, Moment, OuterBlock, add_blocks, cancellation, cost


def close_pairs(device, dtype, gap, parts=1):
    """The gradient of ``f(a) - f(a + gap)`` for three samples, as a block and in float64."""
    gradients, inputs = torch.randn(1, 3, 1, 64, device=device), torch.randn(1, 3, 1, 64, device=device)
    gradients = torch.cat([gradients, gap * torch.randn_like(gradients) - gradients], 2).to(dtype)
    inputs = torch.cat([inputs, gap * torch.randn_like(inputs) + inputs], 2).to(dtype)
    values = gradients.double().mT @ inputs.double()
    if parts == 1:
        return OuterBlock.of(gradients, inputs), values
    first, second = (
        OuterBlock.of(gradients[:, :, :1], inputs[:, :, :1]),
        OuterBlock.of(inputs[:, :, 1:], gradients[:, :, 1:]),
    )
    return add_blocks([first, second.transposed()]), values


@pytest.mark.parametrize("parts", [1, 2], ids=["positions", "uses"])
@pytest.mark.parametrize("announced", [Moment.NORMS, Moment.NORMS | Moment.KEPT])
@pytest.mark.parametrize(
    ("dtype", "gap"), [(torch.float32, 1e-4), (torch.float32, 1e-1), (torch.bfloat16, 2e-3), (torch.float16, 3e-4)]
)
def test_clipped_gradients_have_the_norm_that_was_asked_for(device, tensor_cores, route, dtype, gap, announced, parts):
    block, values = close_pairs(device, dtype, gap, parts)
    block.prepare(announced)
    kept = block.kept()
    if parts == 1 or dtype != torch.bfloat16:  # or the first use is rounded before the second is added, as in autograd
        torch.testing.assert_close(kept.norms().double(), values.square().sum((2, 3)), rtol=2e-3, atol=0)
    for weights in kept.norms()[0].rsqrt().diag():
        assert abs(kept.weighted_total(weights).norm() - 1) < 1e-3


@pytest.mark.parametrize("route", ["gram"], indirect=True)
def test_only_blocks_that_cancel_are_formed(device, route):
    for gap, is_formed in (1, False), (1e-4, True):
        block, values = close_pairs(device, torch.float32, gap)
        torch.testing.assert_close(block.norms().double(), values.square().sum((2, 3)), rtol=1e-3, atol=0)
        assert block._formed == is_formed


@pytest.mark.parametrize("route", ["gram"], indirect=True)
def test_a_sum_of_uses_notices_positions_that_cancel_within_one(device, route):
    block, values = close_pairs(device, torch.float32, 1e-4)
    other = OuterBlock.of(*5e-2 * torch.randn(2, 1, 3, 1, 64, device=device)).transposed()
    expected = (values + other.dense().double()).square().sum((2, 3))
    torch.testing.assert_close(add_blocks([block, other]).norms().double(), expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("route", ["gram"], indirect=True)
def test_a_part_of_a_block_does_not_inherit_the_check_of_the_whole(device, route):
    block, values = close_pairs(device, torch.float32, 1e-4, parts=2)
    for part in block.parts:
        part.prepare(Moment.NORMS)
        part._cancellation = torch.ones(1, 3, device=device)
    norms = block.select(slice(2)).norms()
    torch.testing.assert_close(norms.double(), values[:, :2].square().sum((2, 3)), rtol=1e-2, atol=0)


@pytest.mark.parametrize("route", ["gram"], indirect=True)
def test_many_blocks_wait_for_the_device_once(device, tensor_cores, route, monkeypatch):
    cases, checks, norms, reads = (
        [close_pairs(device, torch.float32, 10.0**-i) for i in range(5)],
        CancellationChecks(),
        [],
        [],
    )
    for name in "tolist", "item", "__bool__":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(1) or read(tensor))
    for block, _ in cases:
        block.prepare(Moment.NORMS)
        checks.after(block, lambda block=block: norms.append(block.norms().double()))
    assert not norms
    checks.finish()
    assert len(reads) == 1
    torch.testing.assert_close(norms, [values.square().sum((2, 3)) for _, values in cases], rtol=1e-3, atol=0)


@pytest.mark.parametrize("route", ["gram"], indirect=True)
def test_waiting_blocks_hold_a_bounded_amount_of_memory(device, tensor_cores, route, monkeypatch):
    monkeypatch.setattr(cancellation, "working_bytes", lambda _: 2000)
    checks, done, waiting = CancellationChecks(), [], []
    for count in range(1, 10):  # of 3,072 bytes each
        block, _ = close_pairs(device, torch.float32, 1)
        block.prepare(Moment.NORMS)
        checks.after(block, lambda: done.append(1))
        waiting.append(count - len(done))
    assert waiting == [0, 1, 0, 1, 2, 0, 1, 2, 0]  # fewest at first, where a backward pass needs the most memory


@pytest.mark.parametrize("parts", [1, 2], ids=["positions", "uses"])
@pytest.mark.parametrize("method", ["gram", "column_gram"])
def test_inner_products_keep_their_digits(device, monkeypatch, method, parts):
    monkeypatch.setattr(cost, "gram_cost", lambda *_: 0)
    block, values = close_pairs(device, torch.float32, 1e-4, parts)
    expected = values[0].flatten(1) @ values[0].flatten(1).T
    assert (getattr(block, method)(block).view(3, 3) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("parts", [1, 2], ids=["positions", "uses"])
def test_inner_products_within_a_sample_keep_their_digits(device, monkeypatch, parts):
    monkeypatch.setattr(cost, "gram_cost", lambda *_: 0)
    block, values = close_pairs(device, torch.float32, 1e-4, parts)
    own = block.column_gram(block)[0].diagonal()
    torch.testing.assert_close(own.double(), values[0].square().sum((1, 2)), rtol=1e-3, atol=0)
