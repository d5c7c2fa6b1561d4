"""Factored per-sample Jacobian products and their contractions: plain tensor algebra."""

from backjac.blocks.base import Block, Moment
from backjac.blocks.dense import BiasBlock, DenseBlock, ZeroBlock
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.sums import add_blocks

__all__ = [
    "BiasBlock",
    "Block",
    "DenseBlock",
    "KroneckerProduct",
    "KroneckerSums",
    "Moment",
    "Sharing",
    "ZeroBlock",
    "add_blocks",
]
