"""Factored per-sample Jacobian products and their contractions: plain tensor algebra."""

from backjac.blocks.base import Block
from backjac.blocks.cancellation import CancellationChecks
from backjac.blocks.dense import BiasBlock, DenseBlock, ZeroBlock, weighted_totals
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.moments import Moment
from backjac.blocks.outer import OuterBlock
from backjac.blocks.ragged import deferred_rows, group_rows
from backjac.blocks.stacked import StackedBlock
from backjac.blocks.sums import add_blocks

__all__ = [
    "BiasBlock",
    "Block",
    "CancellationChecks",
    "DenseBlock",
    "KroneckerProduct",
    "KroneckerSums",
    "Moment",
    "OuterBlock",
    "Sharing",
    "StackedBlock",
    "ZeroBlock",
    "add_blocks",
    "deferred_rows",
    "group_rows",
    "weighted_totals",
]
