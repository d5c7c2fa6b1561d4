"""Plain networks, convolutions, pooling, padding and activations."""

from torch import nn

from test.zoo.build import L, N, Seq, add, chain, dense, randn, spatial

# Controls: every library should pass these
dense("basic/mlp", nn.Sigmoid)
spatial("basic/cnn", (6, 6), lambda: Seq(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(2)))
add("basic/linear_extra_axes", lambda: chain(randn(N, 2, 5, 4), L(4, 3), nn.Tanh(), L(3, 2)))

# Convolutions
spatial("conv/1d_groups_dilation_stride", (13,), lambda: nn.Conv1d(4, 6, 3, 3, 1, 2, 2), 4)
spatial("conv/2d_groups_dilation_stride", (8, 7), lambda: nn.Conv2d(4, 2, (3, 2), (2, 3), (1, 0), (2, 1), 2), 4)
spatial("conv/3d_groups_dilation_stride", (5, 4, 6), lambda: nn.Conv3d(2, 4, 2, (2, 1, 3), (0, 1, 0), (1, 2, 1), 2))
spatial("conv/same_even_kernel", (4, 5), lambda: nn.Conv2d(2, 2, (2, 4), padding="same"))
spatial("conv/circular", (4, 5), lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"))
spatial("conv/reflect", (7,), lambda: nn.Conv1d(2, 2, 3, padding=2, padding_mode="reflect"))
spatial("conv/replicate", (3, 3, 3), lambda: nn.Conv3d(2, 1, 3, padding=1, padding_mode="replicate"))
spatial("convT/1d_output_padding", (5,), lambda: nn.ConvTranspose1d(2, 3, 3, 2, 1, 1))
spatial("convT/2d_groups_dilation", (3, 3), lambda: nn.ConvTranspose2d(4, 2, 2, 2, 1, groups=2, dilation=2), 4)
spatial("convT/3d_groups_output_padding", (2, 2, 2), lambda: nn.ConvTranspose3d(2, 2, 2, 2, 1, (1, 0, 1), 2))

# Pooling and padding
spatial("pool/max_overlap_ceil", (6, 6), lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True))
spatial("pool/avg_overlap", (7,), lambda: nn.AvgPool1d(3, 2, 1))
spatial("pool/avg_ceil", (5, 5), lambda: nn.AvgPool2d(2, ceil_mode=True))
spatial("pool/avg_no_count_pad", (5, 5), lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False))
spatial("pool/avg_divisor_override", (4, 4), lambda: nn.AvgPool2d(2, divisor_override=3))
spatial("pool/adaptive_avg_nondivisible", (5, 7), lambda: nn.AdaptiveAvgPool2d((3, 2)))
spatial("pool/adaptive_max_nondivisible", (3, 4, 5), lambda: nn.AdaptiveMaxPool3d(2))
spatial("pool/lp", (5, 5), lambda: nn.LPPool2d(2, 3, 2))
spatial("pad/constant_nonzero", (3, 3), lambda: nn.ConstantPad2d((1, 0, 2, 1), 0.7))
spatial("pad/negative", (4, 4), lambda: nn.ZeroPad2d((-1, 1, 0, -1)))
spatial(
    "pad/reflect_replicate_circular",
    (3,),
    lambda: Seq(nn.ReflectionPad1d((2, 1)), nn.ReplicationPad1d((0, 2)), nn.CircularPad1d(1)),
)

# Activations
dense("act/relu_inplace", lambda: nn.ReLU(inplace=True))
dense("act/elu_selu_leaky_logsigmoid", lambda: Seq(nn.ELU(0.5), nn.SELU(), nn.LeakyReLU(0.2), nn.LogSigmoid()))
dense("act/silu_hardswish_inplace", lambda: Seq(nn.SiLU(inplace=True), L(6, 6), nn.Hardswish(inplace=True)))
dense("act/gelu_mish_softplus", lambda: Seq(nn.GELU(), nn.Mish(), nn.Softplus(2.0), nn.GELU("tanh")))
dense("act/prelu", lambda: nn.PReLU(6))
dense("act/softmax", lambda: nn.Softmax(1))
dense("act/glu", nn.GLU)
