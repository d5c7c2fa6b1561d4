"""One `Rule` for each operation, under the name that autograd gives it: "Addmm" for ``AddmmBackward0``.

To teach the engine an operation, add it here. Only the code that recognises a loss names operations elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

from torch import nn

from backjac import derivatives
from backjac._torch import Node, aligned_edges, kind_of, options_reader
from backjac.engine.graph import axes, bindings, direct, fused, indexers, jvps, kinds
from backjac.engine.graph.attention import Attention
from backjac.engine.graph.bindings import plain, spatial
from backjac.engine.graph.rule import EVERY, Rule

_RULES: dict[str, Rule] = {}
_UNKNOWN = Rule()

#: ATen's operators that treat their rows as an operation of another name does.
_ALIKE = {
    **dict.fromkeys(["detach", "lift_fresh", "to_dense", "to_sparse", "to_sparse_csr", "coalesce"], "Alias"),
    **dict.fromkeys(["conj", "neg_view", "fill", "bernoulli", "rrelu_with_noise", "log_sigmoid_forward"], "Neg"),
    **dict.fromkeys(["bucketize", "isin", "view_as_real", "view_as_complex", "multinomial"], "Col2Im"),
    **dict.fromkeys(["fft_r2c", "fft_c2r", "fft_c2c"], "Cumprod"),
    **dict.fromkeys(["reflection_pad1d", "replication_pad1d"], "ConstantPadNd"),
    "copy": "CopyBackwards",
    "sparse_addmm": "Addmm",
    "cdist_forward": "Cdist",
    "batch_norm_no_update": "NativeBatchNormLegitNoTraining",
    "embedding_bag_forward_only": "EmbeddingBag",
}
_ON_MATRICES = {"cholesky_ex", "det", "eig", "eigh", "inv_ex", "matrix_exp", "pinv", "qr", "slogdet", "svd"}


def rule_of(kind: str) -> Rule:
    return _RULES.get(kind, _UNKNOWN)


def rule_of_operator(name: str, arguments: Collection[str], is_pointwise: bool) -> Rule:
    """For an ATen operator, such as "_log_softmax". One without a derivative is known by its tag and its arguments."""
    spelling = _ALIKE.get(name.strip("_"), name.replace("_", "")).lower()
    if rule := next((rule for kind, rule in _RULES.items() if kind.lower() == spelling), None):
        return rule
    if name.partition("linalg_")[2] in _ON_MATRICES:
        return Rule(axis=axes.matrices)
    return _entrywise if is_pointwise else _reduction if "dim" in arguments else _UNKNOWN


def settings_reader(node: Node) -> Callable[[Node], Hashable] | None:
    """For all nodes of this one's type: what their rule decides by, besides wiring, shapes and dtypes."""
    rule = rule_of(kind_of(node))
    settings, key = options_reader(node, rule.settings), rule.key
    if settings is None:
        return key
    return settings if key is None else lambda node: (settings(node), key(node))


def _add(names: str, family: Rule = _UNKNOWN, **fields: Any) -> None:
    for name in names.split():
        assert name not in _RULES, name
        _RULES[name] = replace(family, **fields)


_LINEAR: dict[str, Any] = {"linear": (EVERY,)}
_KINKED: dict[str, Any] = {"linear": (EVERY,), "kinked": True}
_BILINEAR = ({0}, {1})
_DIM = ("dim", "dims", "dimension")

# ---- stand-ins, and nodes that PyTorch adds around a model ----

_identity = Rule(identity=True, direct=direct.Identity, **_LINEAR)
_add(f"{kinds.TARGET} {kinds.REBUILT}", _identity)
_add("BackwardHookFunction.apply _DDPSink.apply", _identity, edges=aligned_edges)
_add("RegisterPostBackwardFunction.apply", _identity, edges=aligned_edges)  # FSDP's, which must not be called
_add(
    kinds.REGISTERED_CALL,
    axis=axes.registered_rows,
    layer=bindings.registered_call,
    edges=lambda node: ((None, 0), *node.next_functions[1:]),  # the layer's rule replaces the operations inside it
    key=lambda node: (node.rule, *node.names),
)
_add(
    "CheckpointFunction.apply",
    refusal="Reentrant checkpointing ({}) hides its layers from the autograd graph. "
    "Pass use_reentrant=False to torch.utils.checkpoint.checkpoint.",
)
_add(
    "CompiledFunction.apply",
    refusal="torch.compile has fused a part of this forward pass ({}), which hides its layers from the autograd graph. "
    "Make the forward pass inside the extract block, where compiled code runs eagerly, or else under "
    'torch.compiler.set_stance("force_eager").',
)
_add(
    "Error",
    refusal="This needs the derivative of a backward pass, but a custom autograd Function in the graph is marked "
    "once_differentiable. Write its backward in differentiable operations, or use a quantity that needs only a "
    'reverse pass (mode="reverse").',
)

# ---- views and copies ----

_view = Rule(uniform=True, moves=True, vmap=True, **_LINEAR)
_add(
    "View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze Alias Clone ToCopy",
    _view,
    reshapes=True,
    keeps_factors=True,
    vmap=False,
    direct=direct.Reshape,
)
_add("T", _view, permutes=True, axis=axes.transposed, keeps_factors=True, direct=direct.MatrixTranspose)
_add("Transpose", _view, permutes=True, axis=axes.transposed, settings=("dim0", "dim1"), direct=direct.Permutation)
_add("Permute", _view, permutes=True, axis=axes.permuted, settings=("dims",), direct=direct.Permutation)
_add("Slice", _view, selects=True, axis=axes.sliced, jvp=jvps.sliced)
_add("Select", _view, selects=True, axis=axes.reduced, settings=_DIM, jvp=jvps.selected, direct=direct.Selection)
_add("ConstantPadNd", _view, axis=axes.padded, settings=("pad",), layer=plain(derivatives.ConstantPadDerivatives))
_add("Stack", axis=axes.stacked, settings=_DIM, moves=True, jvp=jvps.stacked, vmap=True, **_LINEAR)
_add("Repeat", broadcasts=EVERY, repeats=True, vmap=True, **_LINEAR)
_add("AsStrided Diagonal MaskedSelect MaskedScatter PackPaddedSequence", moves=True, **_LINEAR)
_add("SelectBackward SliceBackward", moves=True, vmap=True, **_LINEAR)
_add("CopySlices", moves=True)  # any operation in place on a view, most often ``out[:, t] = h``

# ---- entry by entry ----

_entrywise = Rule(elementwise=True, broadcasts=EVERY, vmap=True, jvp=jvps.entrywise)
_add(
    """Acos Addcdiv Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Digamma Erf Erfc Exp Exp2 Expm1 Floor Lerp Lgamma
    Log Log10 Log1P Log2 Logaddexp NanToNum Pow Reciprocal Round Rsqrt Sgn Sign Sin Sinh Sqrt Tan Xlogy
    EluBackward GeluBackward SigmoidBackward SoftplusBackward TanhBackward ThresholdBackward
    LeakyReluBackward HardtanhBackward NativeDropoutBackward""",
    _entrywise,
)
_add("Celu Logit", _entrywise, vmap=False)
_add("Add", _entrywise, adds=True, direct=direct.Sum, settings=("alpha",), **_LINEAR)
_add("Sub Rsub Neg MaskedFill Where NativeDropout Tril Triu", _entrywise, **_LINEAR)
_add("Expand", _entrywise, repeats=True, jvp=jvps.expanded, **_LINEAR)
_add("CopyBackwards", _entrywise, vmap=False, direct=direct.Copy, **_LINEAR)
_add("Mul", _entrywise, direct=direct.Product, linear=_BILINEAR)
_add("Div", _entrywise, linear=({0},))
_add("Addcmul", _entrywise, linear=({0, 1}, {0, 2}))
_add("PreluKernel", _entrywise, linear=_BILINEAR, kinked=True, layer=bindings.prelu)
_add("Abs Clamp ClampMax ClampMin Maximum Minimum Threshold", _entrywise, **_KINKED)
_add("Hardshrink Softshrink", _entrywise, vmap=False, **_KINKED)
_add("Hardsigmoid", _entrywise, vmap=False, write_out_plain=fused.hardsigmoid, **_KINKED)
_add("Relu", _entrywise, layer=plain(derivatives.ReLUDerivatives), **_KINKED)
_add("LeakyRelu", _entrywise, layer=plain(derivatives.LeakyReLUDerivatives, needs="self"), **_KINKED)
_add("Hardtanh", _entrywise, layer=plain(derivatives.HardtanhDerivatives), **_KINKED)
_add("Sigmoid", _entrywise, layer=plain(derivatives.SigmoidDerivatives))
_add("Tanh", _entrywise, layer=plain(derivatives.TanhDerivatives))
_add("Hardswish", _entrywise, layer=plain(derivatives.HardswishDerivatives))
_add("Elu", _entrywise, layer=plain(derivatives.ELUDerivatives, needs="self"))
_add("Gelu", _entrywise, layer=plain(derivatives.GELUDerivatives))
_add("Softplus", _entrywise, layer=plain(derivatives.SoftplusDerivatives))
_add("Silu", _entrywise, layer=plain(derivatives.SiLUDerivatives))
_add("Mish", _entrywise, layer=plain(derivatives.MishDerivatives), vmap=False)
_add("LogSigmoid", _entrywise, layer=plain(derivatives.LogSigmoidDerivatives), vmap=False)

# ---- along an axis ----

_along = Rule(axis=axes.along_dim, settings=_DIM, vmap=True)
_add("Softmax SafeSoftmax", _along, masks=True, layer=plain(derivatives.SoftmaxDerivatives))
_add("LogSoftmax", _along, layer=plain(derivatives.LogSoftmaxDerivatives))
_add("Cat", _along, moves=True, jvp=jvps.concatenated, **_LINEAR)
_add("Flip Roll", _along, moves=True, **_LINEAR)
_add("Cumsum", _along, **_LINEAR)
_add("Cumprod Glu Logcumsumexp", _along, vmap=False)
_add("Sort", _along, **_KINKED)
_add("Topk", _along, selects=True, **_KINKED)
_add(
    "Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes", _along, selects=True, moves=True, jvp=jvps.split, **_LINEAR
)
_add("Unfold", _along, selects=True, vmap=False, **_LINEAR)
_add("SoftmaxBackwardData LogSoftmaxBackwardData", _along)
_add("MseLossBackward", vmap=True)

_reduction = Rule(axis=axes.reduced, settings=_DIM, vmap=True)
_add("Sum", _reduction, uniform=True, jvp=jvps.summed, **_LINEAR)
_add("Mean", _reduction, uniform=True, jvp=jvps.averaged, **_LINEAR)
_add("Unbind", _reduction, moves=True, jvp=jvps.unbound, **_LINEAR)
_add("Max Min Amax Amin", _reduction, **_KINKED)
_add("Logsumexp Var Std VarMean StdMean LinalgVectorNorm Norm", _reduction)
_add("Prod", _reduction, vmap=False)

# ---- by indices ----

_read = Rule(selects=True, looks_up=True, vmap=True, jvp=jvps.picked, **_LINEAR)
_add("Gather", _read, axis=axes.along_dim, settings=_DIM, indexer=indexers.by_entry)
_add(
    "IndexSelect",
    _read,
    axis=axes.along_dim,
    settings=_DIM,
    indexer=indexers.along_axis,
    layer=bindings.indexed_table,
    key=bindings.indexes_a_table,
)
_add(
    "Index",
    _read,
    axis=axes.indexed,
    indexer=indexers.advanced,
    layer=bindings.indexed_table,
    key=lambda node: (bindings.indexes_a_table(node), indexers.untouched_axes(node)),
)
_write = Rule(writes=True, axis=axes.added_along_dim, settings=_DIM, **_LINEAR)
_add("IndexAdd", _write, indexer=indexers.along_axis, vmap=True)
_add("ScatterAdd", _write, indexer=indexers.by_entry, vmap=True)
_add("IndexReduce", _write, indexer=indexers.along_axis, linear=())
_add("ScatterReduce", _write, indexer=indexers.by_entry, linear=())
_overwrite = replace(_write, overwrites=True, selects=True, axis=axes.along_dim)
_add("IndexCopy", _overwrite, indexer=indexers.along_axis)
_add("Scatter", _overwrite, indexer=indexers.by_entry)
_add("IndexPut IndexPutImpl", _overwrite, indexer=indexers.advanced, axis=None)
_lookup = Rule(looks_up=True, settings=("scale_grad_by_freq", "sparse"))
_add("Embedding", _lookup, layer=bindings.embedding, **_LINEAR)
_add(
    "EmbeddingBag",
    _lookup,
    layer=bindings.embedding_bag,
    needs_layer=True,
    linear=_BILINEAR,
    kinked=True,
)

# ---- products ----

_product = Rule(
    axis=axes.matrix_product, factors=("self", "mat2"), linear=_BILINEAR, vmap=True, jvp=jvps.matrix_product
)
_biased: dict[str, Any] = {"broadcasts": {0}, "linear": ({0, 1}, {0, 2}), "settings": ("alpha", "beta")}
_add("Mm", _product, layer=bindings.linear, uniform=True)
_add("Addmm", _product, factors=("mat1", "mat2"), layer=bindings.linear, uniform=True, **_biased)
_add("Bmm", _product)
_add("Baddbmm", _product, factors=("batch1", "batch2"), **_biased)
_add("Mv", axis=axes.rows, linear=_BILINEAR, vmap=True, layer=bindings.matrix_vector)
_add("Cdist EuclideanDist", axis=axes.distances)
_add("Trilinear", axis=axes.rows)
_add("Dot", linear=_BILINEAR, vmap=True)
_add("GroupedMm", axis=axes.grouped_rows, linear=_BILINEAR, jvp=jvps.grouped_product, write_out=fused.experts)

# ---- images ----

_rows = Rule(axis=axes.rows)
_resampling = replace(_rows, uniform=True, **_LINEAR)
_add("Convolution", _rows, linear=({0, 2}, {1, 2}), uniform=True, layer=bindings.convolution, settings=("transposed",))
_add("ConvolutionBackward", axis=axes.backward_rows, layer=bindings.convolution_backward, settings=("transposed",))
_add(
    """MaxPool2DWithIndicesBackward AvgPool2DBackward AdaptiveAvgPool2DBackward UpsampleNearest2DBackward
    UpsampleBilinear2DBackward ReflectionPad2DBackward""",
    axis=axes.backward_rows,
)
_add(
    """Im2Col Col2Im PixelShuffle PixelUnshuffle ChannelShuffle UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D
    UpsampleNearestExact1D UpsampleNearestExact2D UpsampleNearestExact3D UpsampleLinear1D UpsampleBilinear2D
    UpsampleBilinear2DAa UpsampleBicubic2D UpsampleBicubic2DAa UpsampleTrilinear3D""",
    _resampling,
)
for _n in (1, 2, 3):
    _add(f"ReflectionPad{_n}D", _resampling, layer=plain(derivatives.ReflectionPadDerivatives))
    _add(f"ReplicationPad{_n}D", _resampling, layer=plain(derivatives.ReplicationPadDerivatives))
for _n in (2, 3):  # pooling in one dimension runs as pooling in two
    _add(f"AvgPool{_n}D", _resampling, layer=spatial(getattr(nn, f"AvgPool{_n}d")))
    _add(f"AdaptiveAvgPool{_n}D", _resampling, layer=spatial(getattr(nn, f"AdaptiveAvgPool{_n}d")))
    _add(f"MaxPool{_n}DWithIndices", _rows, max_pools=_n, layer=spatial(getattr(nn, f"MaxPool{_n}d")), **_KINKED)
    _add(f"AdaptiveMaxPool{_n}D", _rows, max_pools=_n, layer=spatial(getattr(nn, f"AdaptiveMaxPool{_n}d")), **_KINKED)
_add("GridSampler2D GridSampler3D CudnnGridSampler", axis=axes.all_rows)
_add("MaxUnpool2D MaxUnpool3D NllLoss NllLoss2D", _rows, **_LINEAR)

# ---- normalisation ----

_batch_norm = Rule(
    batch_norm=True, axis=axes.batch_norm, linear=({0, 2}, {1, 2}), uniform=True, layer=bindings.batch_norm
)
_add("NativeBatchNormLegitNoTraining", _batch_norm)
_add("NativeBatchNorm NativeBatchNormLegit CudnnBatchNorm MiopenBatchNorm", _batch_norm, settings=("training",))
_trailing = Rule(axis=axes.trailing_norm, linear=({1, 2},), settings=("normalized_shape",))
_add("NativeLayerNorm", _trailing, layer=bindings.layer_norm)
_add(
    "NativeLayerNormBackward",
    _trailing,
    axis=axes.trailing_norm_backward,
    linear=(),
    vmap=True,
    layer=bindings.layer_norm_backward,
    edges=lambda node: node.next_functions[:5],  # the last leads to the bias, which nothing depends on
)
_add("NativeBatchNormBackward", axis=axes.batch_norm_backward, layer=bindings.batch_norm_backward, settings=("train",))
_add("FusedRmsNorm", _trailing, layer=bindings.rms_norm, has_statistics=True)
_add("NativeGroupNorm", _rows, linear=({1, 2},), layer=bindings.group_norm, has_statistics=True)
_add("WeightNormInterface", write_out_plain=fused.weight_norm)

# ---- attention and recurrent layers ----

_add(
    """ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention
    ScaledDotProductCudnnAttention""",
    axis=axes.attention,
    direct=Attention,
)
_add("MkldnnRnnLayer", axis=axes.recurrent, write_out=fused.mkldnn_layer)
_add("CudnnRnn", axis=axes.recurrent, settings=("batch_first",), write_out=fused.cudnn_rnn)
_add("ThnnFusedLstmCell", _rows, write_out=fused.lstm_cell)
_add("ThnnFusedGruCell", _rows, write_out=fused.gru_cell)
_add("CudnnCtcLoss MiopenCtcLoss", hides_curvature=True)
