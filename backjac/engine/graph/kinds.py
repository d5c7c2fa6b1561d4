"""Families of operations, by the names that autograd gives them.

A name that is missing here costs speed, never correctness: the engine then measures what it cannot look up.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TARGET = "Target"  #: stands for a tensor that derivatives are wanted for
REBUILT = "Rebuilt"  #: stands for a fused operation that was written out again in plain ones
REGISTERED_CALL = "RegisteredCall.apply"  #: stands for a whole call of a layer that the user registered

#: Output i is input i.
IDENTITIES = _names("BackwardHookFunction.apply _DDPSink.apply") | {TARGET, REBUILT}

#: Entries keep their values and their row-major order.
RESHAPES = _names("View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze Alias Clone ToCopy")
PERMUTATIONS = _names("T Transpose Permute")

#: Each output entry depends on the entry of each operand that broadcasts to it.
ELEMENTWISE = _names("""
    Abs Acos Add Addcdiv Addcmul Asin Asinh Atan Atan2 Atanh Ceil Celu Clamp ClampMax ClampMin CopyBackwards Cos Cosh
    Digamma Div Elu Erf Erfc Exp Exp2 Expand Expm1 Floor Gelu Hardshrink Hardsigmoid Hardswish Hardtanh LeakyRelu Lerp
    Lgamma Log Log10 Log1P Log2 LogSigmoid Logaddexp Logit MaskedFill Maximum Minimum Mish Mul NanToNum NativeDropout
    Neg Pow PreluKernel Reciprocal Relu Round Rsqrt Rsub Sgn Sigmoid Sign Silu Sin Sinh Softplus Softshrink Sqrt Sub
    Tan Tanh Threshold Tril Triu Where Xlogy
    EluBackward GeluBackward SigmoidBackward SoftplusBackward TanhBackward ThresholdBackward
""")

#: These act along ``dim`` and keep the other axes where they are.
SELECTIONS = _names("Slice Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes Gather IndexSelect Topk Unfold")
ALONG_AN_AXIS = SELECTIONS | _names("Softmax LogSoftmax SafeSoftmax Cat Cumsum Cumprod Flip Roll Glu Sort")

#: These pick entries by integers, which may be data though autograd does not count them as operands.
LOOKUPS = _names("Embedding EmbeddingBag Gather Index IndexSelect")

#: These remove ``dim``, unless ``keepdim`` is set.
REDUCTIONS = _names("""
    Sum Mean Max Min Amax Amin Logsumexp Var Std VarMean StdMean LinalgVectorNorm Norm Prod Select Unbind
""")

#: These treat the rows on axis 0 of their first operand independently.
ROW_WISE = _names("""
    Convolution NativeGroupNorm NllLoss NllLoss2D Mv Im2Col Col2Im PixelShuffle PixelUnshuffle ChannelShuffle
    MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D
    AdaptiveMaxPool2D AdaptiveMaxPool3D MaxUnpool2D MaxUnpool3D
    ReflectionPad1D ReflectionPad2D ReflectionPad3D ReplicationPad1D ReplicationPad2D ReplicationPad3D
    UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleLinear1D UpsampleBilinear2D UpsampleBicubic2D
    UpsampleTrilinear3D
""") | {REGISTERED_CALL}

MATMULS = _names("Mm Addmm Bmm Baddbmm")
BATCH_NORMS = _names(
    "NativeBatchNorm NativeBatchNormLegit NativeBatchNormLegitNoTraining CudnnBatchNorm MiopenBatchNorm"
)
TRAILING_NORMS = _names("NativeLayerNorm FusedRmsNorm")
ATTENTION = _names("""
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention
    ScaledDotProductCudnnAttention
""")

#: Linear in all operands together, and linear in each operand alone.
LINEAR = (
    IDENTITIES
    | RESHAPES
    | PERMUTATIONS
    | (SELECTIONS - {"Topk"})
    | _names("Add Sub Rsub Neg Sum Mean Cat Stack Select Unbind Expand Repeat Index MaskedSelect MaskedFill Where")
    | _names("ConstantPadNd Flip Roll Cumsum NllLoss NllLoss2D")
)
BILINEAR = _names("Mul Dot Mv Mm Bmm")

#: Fixed linear maps of each image.
RESAMPLING = _names("Im2Col Col2Im PixelShuffle PixelUnshuffle ChannelShuffle") | {
    kind for kind in ROW_WISE if any(word in kind for word in ("AvgPool", "Pad", "Upsample"))
}
#: With the number of axes that they pool over.
MAX_POOLS = {name.format(dims): dims for name in ("MaxPool{}DWithIndices", "AdaptiveMaxPool{}D") for dims in (2, 3)}

#: The second derivative by all operands together is zero, wherever there is one.
PIECEWISE_LINEAR = (LINEAR | RESAMPLING).union(MAX_POOLS) | _names("""
    Abs Amax Amin AsStrided Clamp ClampMax ClampMin CopyBackwards Diagonal Embedding Hardshrink Hardsigmoid Hardtanh
    IndexAdd IndexPut LeakyRelu Max Maximum MaxUnpool2D MaxUnpool3D Min Minimum NativeDropout Relu ScatterAdd
    Softshrink Sort Threshold Topk Tril Triu
""")

#: Nodes that `torch.vmap` runs in one go. The others are called once per column.
VECTORIZED = (
    PERMUTATIONS
    | (REDUCTIONS - {"Prod"})
    | (ELEMENTWISE - _names("CopyBackwards Mish LogSigmoid Hardshrink Softshrink Hardsigmoid Celu Logit"))
    | (ALONG_AN_AXIS - {"Cumprod", "Unfold", "Glu"})
    | MATMULS
    | _names("Stack Repeat Index ConstantPadNd Dot Mv")
    | _names("SelectBackward SliceBackward")
    | _names("SoftmaxBackwardData LogSoftmaxBackwardData NativeLayerNormBackward MseLossBackward")
)
