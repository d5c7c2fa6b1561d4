"""Every reduction of a block, and the same of its explicit values."""

import torch

from backjac.blocks import Moment
from test.blocks.cases import assert_close

MOMENTS = {Moment.DENSE: "dense", Moment.TOTAL: "total", Moment.SQUARES: "squares", Moment.NORMS: "norms"}


def expected_reductions(values):
    flat = values.reshape(*values.shape[:2], values.shape[2:].numel())
    weights = torch.arange(values.shape[1], device=values.device) - 1.5
    return {
        "dense": values,
        "total": values.sum(1),
        "squares": values.square().sum((0, 1)),
        "norms": flat.square().sum(2),
        "weighted_total": torch.einsum("vn...,n->v...", values, weights.to(values)),
        "sample_squares": values.square().sum(0),
        "gram": torch.einsum("vnp,wmp->vnwm", flat, flat),
        "column_gram": torch.einsum("vnp,vmp->vnm", flat, flat),
    }


def reductions(block):
    """Each from a fresh copy, so that none is answered from another."""
    weights = torch.arange(block.samples, device=block.device) - 1.5
    results = {name: getattr(block.select(slice(None)), name)() for name in MOMENTS.values()}
    return results | {
        "weighted_total": block.weighted_total(weights),
        "sample_squares": block.sample_squares(),
        "gram": block.gram(block),
        "column_gram": block.column_gram(block),
    }


def assert_stands_for(block, values):
    assert (block.columns, block.samples, *block.shape) == values.shape
    assert_close(reductions(block), expected_reductions(values))
