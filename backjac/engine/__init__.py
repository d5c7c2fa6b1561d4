"""The engine: reads the autograd graph, proves which rows belong to which sample, and sweeps stacks through it.

Internal. These are the names that the packages above it build on.
"""

# ruff: noqa: F401
from backjac.engine.backward.curvature import Curvature
from backjac.engine.backward.forward_passes import ForwardPass, forward_pass, holds_samples
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.guards import without_autocast
from backjac.engine.backward.hook_order import in_backward_order
from backjac.engine.backward.likelihood import Likelihood
from backjac.engine.backward.listeners import Listener, Observer, listeners, objective_of, without_listeners
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.outputs import stated_marks
from backjac.engine.backward.quantity import Quantity, Results, pure
from backjac.engine.backward.readings import (
    class_axes,
    count_of_mean,
    divisors,
    loss_scale,
    rounding_inside,
    shares_of_means,
)
from backjac.engine.backward.run import Request, compute, run
from backjac.engine.backward.seeds import Columns, ExactRoot, Gradient, PreconditioningRoot, SampledRoot, Seed
from backjac.engine.backward.summands import Summand, summands
from backjac.engine.backward.whole_loss import WholeLoss
from backjac.engine.calls import following_losses
from backjac.engine.explanation import Explanation, nodes_by_layer, tabulate
from backjac.engine.extending import attach, batch_dim_of, disable, extend, recording, unextend
from backjac.engine.following import applied_by_rows
from backjac.engine.graph.linearization import Linearization, as_edges, columns_per_chunk, require_differentiable
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.graph.steps import Graph
from backjac.engine.graph.trace import describe, walk
from backjac.engine.hooks import name_of, recorded_models
from backjac.engine.ops.along import is_statistic
from backjac.engine.ops.op import op_of
from backjac.engine.ops.stand_ins import ReentrantCheckpoint
from backjac.engine.samples.jacobian import SampleJacobian, batch_size, complex_dtype
from backjac.engine.samples.probe import probe
from backjac.engine.samples.sample_index import NOBODY, SampleIndex
from backjac.engine.second_order.diagonal import HessianDiagonal
from backjac.engine.second_order.kfra import Chain
from backjac.engine.second_order.positive import PositiveBlocks
from backjac.engine.second_order.products import BlockProducts, GGNBlocks, HessianBlocks
from backjac.engine.statements import penalty, per_sample
