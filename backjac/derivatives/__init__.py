"""Products with the Jacobians of single layers: one class per layer family, bound to one call."""

from backjac.derivatives.activations import (
    ElementwiseDerivatives,
    ELUDerivatives,
    GELUDerivatives,
    HardswishDerivatives,
    HardtanhDerivatives,
    LeakyReLUDerivatives,
    LogSigmoidDerivatives,
    MishDerivatives,
    PReLUDerivatives,
    ReLUDerivatives,
    SELUDerivatives,
    SigmoidDerivatives,
    SiLUDerivatives,
    SoftplusDerivatives,
    TanhDerivatives,
)
from backjac.derivatives.base import Derivatives
from backjac.derivatives.binding import derivatives_of
from backjac.derivatives.check import check_derivatives
from backjac.derivatives.convolution import ConvDerivatives, ConvTransposeDerivatives, convolution_method
from backjac.derivatives.dropout import ChannelDropoutDerivatives, DropoutDerivatives
from backjac.derivatives.embedding import EmbeddingDerivatives
from backjac.derivatives.linear import LinearDerivatives
from backjac.derivatives.normalization import (
    BatchNormDerivatives,
    GroupNormDerivatives,
    InstanceNormDerivatives,
    LayerNormDerivatives,
    RMSNormDerivatives,
)
from backjac.derivatives.padding import (
    CircularPadDerivatives,
    ConstantPadDerivatives,
    ReflectionPadDerivatives,
    ReplicationPadDerivatives,
)
from backjac.derivatives.pooling import (
    AdaptiveAvgPoolDerivatives,
    AdaptiveMaxPoolDerivatives,
    AvgPoolDerivatives,
    MaxPoolDerivatives,
)
from backjac.derivatives.registry import register
from backjac.derivatives.shape import ReshapeDerivatives
from backjac.derivatives.softmax import LogSoftmaxDerivatives, SoftmaxDerivatives

__all__ = [
    "AdaptiveAvgPoolDerivatives",
    "AdaptiveMaxPoolDerivatives",
    "AvgPoolDerivatives",
    "BatchNormDerivatives",
    "ChannelDropoutDerivatives",
    "CircularPadDerivatives",
    "ConstantPadDerivatives",
    "ConvDerivatives",
    "ConvTransposeDerivatives",
    "Derivatives",
    "DropoutDerivatives",
    "ELUDerivatives",
    "ElementwiseDerivatives",
    "EmbeddingDerivatives",
    "GELUDerivatives",
    "GroupNormDerivatives",
    "HardswishDerivatives",
    "HardtanhDerivatives",
    "InstanceNormDerivatives",
    "LayerNormDerivatives",
    "LeakyReLUDerivatives",
    "LinearDerivatives",
    "LogSigmoidDerivatives",
    "LogSoftmaxDerivatives",
    "MaxPoolDerivatives",
    "MishDerivatives",
    "PReLUDerivatives",
    "RMSNormDerivatives",
    "ReLUDerivatives",
    "ReflectionPadDerivatives",
    "ReplicationPadDerivatives",
    "ReshapeDerivatives",
    "SELUDerivatives",
    "SiLUDerivatives",
    "SigmoidDerivatives",
    "SoftmaxDerivatives",
    "SoftplusDerivatives",
    "TanhDerivatives",
    "check_derivatives",
    "convolution_method",
    "derivatives_of",
    "register",
]
