"""Samples that own very different numbers of rows."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import backjac
from backjac.blocks import OuterBlock, StackedBlock, add_blocks, group_rows
from backjac.blocks.ragged import RaggedBlock
from backjac.extensions import BatchL2Grad, ClippedGradSum, Variance
from test import reference
from test.blocks.cases import assert_close
from test.blocks.checks import assert_stands_for


def rows_and_owners(make, largest=150):
    owners = torch.arange(-1, 11).repeat_interleave(torch.tensor([3, 1, largest, 0, 2, 5, 1, 17, 1, 0, 3, 1]))
    owners = owners[torch.randperm(len(owners))].to(make.device)
    gradients, inputs = make.randn(2, len(owners), 1, 3), make.randn(1, len(owners), 1, 4)
    values = torch.stack([(gradients.mT @ inputs)[:, owners == sample].sum(1) for sample in range(11)], 1)
    return OuterBlock.of(gradients, inputs), owners, values


def test_sums_and_selections_stay_in_buckets(make):
    (first, owners, mine), (second, others, theirs) = rows_and_owners(make), rows_and_owners(make, 100)
    dense = OuterBlock.of(make.randn(2, 11, 1, 3), make.randn(1, 11, 1, 4))
    block = add_blocks([group_rows(first, owners, 11), dense, group_rows(second, others, 11)])
    values, index = mine + theirs + dense.dense(), torch.tensor([1, 0, 3, 5, 7, 2, 0, 10, 9, 8], device=make.device)
    assert isinstance(block, RaggedBlock) and isinstance(block.select(index), RaggedBlock)
    assert_stands_for(block, values)
    assert_stands_for(block.kept(), values)
    assert_stands_for(block.select(index), values[:, index])
    assert_stands_for(StackedBlock({0: block}, 1), values[:, :, None])


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_buckets_have_the_factors_of_the_padded_block(make, sharing):
    rows, owners, _ = rows_and_owners(make)
    block = group_rows(rows, owners, 11)
    padded = block.padded(torch.arange(11))
    assert_close(block.kronecker(sharing, 9).factors(), padded.kronecker(sharing, 9).factors())


class Largest(TorchDispatchMode):
    """The most entries that any operation has returned."""

    entries = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.entries = max(self.entries, result.numel())
        return result


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x, graph):
        nodes = self.body(self.norm(self.body(x)).tanh())
        return self.head(x.new_zeros(64, 8).index_add(0, graph, nodes))


def test_one_large_graph_among_small_ones_costs_memory_by_its_nodes(device):
    graph = torch.arange(64).repeat_interleave(torch.tensor([500] + [2] * 63)).to(device)
    model, x = backjac.extend(Pooling().to(device, torch.float64)), torch.randn(len(graph), 8, device=device).double()
    losses = model(x, graph).square().sum(1)
    (expected,) = reference.gradients(losses, model.body.weight)
    with Largest() as largest, backjac.extract(BatchL2Grad(), Variance(), ClippedGradSum(float("inf"))):
        losses.sum().backward()
    assert largest.entries < 8 * x.numel()  # padding every graph to the largest would take 51 times
    assert_close(model.body.weight.batch_l2, expected.square().sum((1, 2)))
    assert_close(model.body.weight.variance, expected.var(0, correction=0))
    assert_close(model.body.weight.clipped_grad_sum, expected.sum(0))
