"""The engine: reads the autograd graph, proves which rows belong to which sample, and sweeps stacks through it.

Internal. These are the names that the packages above it build on.
"""

from backjac._trees import map_tensors, tensors_in
from backjac.engine.backward.curvature import Curvature
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.likelihood import Likelihood
from backjac.engine.backward.listeners import Observer, without_listeners
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.outputs import batch_among
from backjac.engine.backward.quantity import Quantity, Results
from backjac.engine.backward.run import Request, compute, without_autocast
from backjac.engine.backward.seeds import ExactRoot, Gradient, PreconditioningRoot, SampledRoot
from backjac.engine.graph.linearization import Linearization, columns_per_chunk, require_differentiable
from backjac.engine.hooks import batch_dim_of, disable, extend, recording, unextend
from backjac.engine.marks import per_sample
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.routes import Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.second_order.diagonal import HessianDiagonal
from backjac.engine.second_order.kfra import Chain
from backjac.engine.second_order.positive import PositiveBlocks
from backjac.engine.second_order.products import BlockProducts, GGNBlocks, HessianBlocks

__all__ = [
    "Backward",
    "BlockProducts",
    "Chain",
    "Curvature",
    "ExactRoot",
    "GGNBlocks",
    "Gradient",
    "HessianBlocks",
    "HessianDiagonal",
    "PositiveBlocks",
    "PreconditioningRoot",
    "Likelihood",
    "Linearization",
    "Objective",
    "Observer",
    "SampleIndex",
    "Quantity",
    "Request",
    "Results",
    "SampleJacobian",
    "SampledRoot",
    "Split",
    "batch_among",
    "batch_dim_of",
    "columns_per_chunk",
    "compute",
    "disable",
    "extend",
    "map_tensors",
    "per_sample",
    "recording",
    "require_differentiable",
    "tensors_in",
    "unextend",
    "without_listeners",
    "without_autocast",
]
