import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from backjac.blocks import cost, outer
from test.blocks.cases import CASES, assert_close


@pytest.fixture
def mixed_gram(monkeypatch):
    """Taken wherever it applies."""
    monkeypatch.setattr(cost, "mixed_gram_cost", lambda *_: 0)
    monkeypatch.setattr(cost, "worth_a_call", lambda *_: True)
    monkeypatch.setattr(outer, "mixed_gram", spy := mock.Mock(wraps=outer.mixed_gram))
    return spy


def test_a_block_with_itself(build, make, tiling, mixed_gram):
    block, values = build(make)
    values = values.reshape(*values.shape[:2], -1)
    assert_close(block.gram(block), torch.einsum("vnp,wmp->vnwm", values, values))


def test_blocks_of_different_kinds(make, mixed_gram):
    cases = [case for case in (build(make) for build in CASES.values()) if case[0].shape == (12, 18)]
    for (first, mine), (second, theirs) in itertools.product(cases, repeat=2):
        assert_close(first.gram(second.select(slice(2, None))), torch.einsum("vnij,wmij->vnwm", mine, theirs[:, 2:]))
    assert mixed_gram.call_count > 2


def test_it_can_be_differentiated(make, mixed_gram):
    derivatives, _, mat = make.call(nn.Conv1d(2, 3, 2), 2, 4)

    def gram(mat):
        block = derivatives.weight_block(mat)
        return block.gram(block)

    assert torch.autograd.gradcheck(gram, mat.requires_grad_(), fast_mode=True)
    assert mixed_gram.called
