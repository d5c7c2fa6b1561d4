"""Operations that act entry by entry: arithmetic and activations."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac import _torch, derivatives
from backjac._torch import Node, can_save, operands_of, option, saved
from backjac.blocks import Block
from backjac.engine.ops.layer import INPUT, Binding, Layered
from backjac.engine.ops.losses import ClosedForm
from backjac.engine.ops.op import BILINEAR, EVERY, LINEAR, Fused, Op, StepLike, op_of
from backjac.engine.ops.stacks import Stacks, aligned
from backjac.losses import DiagonalHessian, LossHessian


class Entrywise(Op):
    """The Jacobian by each operand is diagonal, so the node's own Jᵀ is J."""

    elementwise, broadcasts, vmap = True, EVERY, True

    def jvp(self, stacks: Stacks) -> Stacks | None:
        output, total = self.outputs[0], None
        # A mask goes through the node, since zero times NaN is NaN. So does half precision, where slopes may overflow.
        is_kept = EVERY not in self.step.op.linear and output.dtype.itemsize >= 4 and not torch.is_grad_enabled()
        for slot, stack in stacks.items():
            stack = aligned(stack, len(output.shape))
            term = self._slopes[slot] if is_kept else self._by_node(stack, [slot])[0]
            if term is None:
                continue
            if term.shape[1:] != output.shape:  # the node has summed over a broadcast operand
                return None
            term = term * stack.to(term.device) if is_kept else term
            total = term if total is None else total + term
        return {} if total is None else self._as_output(total)

    @functools.cached_property
    def _slopes(self) -> dict[int, Tensor | None]:
        return dict(zip(self.inputs, self._by_node(torch.ones([1] * (len(self.outputs[0].shape) + 1)), [*self.inputs])))

    def _by_node(self, stack: Tensor, slots: list[int]) -> list[Tensor | None]:
        output, *others = self.outputs
        grad = stack.to(output.device, output.dtype).expand(len(stack), *output.shape)
        return _torch.call_stacked(self.step.node, [grad, *[None] * len(others)], slots, self.step.op.vmap)


Entrywise.also(
    """Acos Addcdiv Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Digamma Erf Erfc Exp2 Expm1 Floor Lerp Lgamma
    Log10 Log1P Log2 Logaddexp NanToNum Reciprocal Round Rsqrt Sgn Sign Sin Sinh Sqrt Tan Xlogy
    EluBackward GeluBackward SigmoidBackward SoftplusBackward TanhBackward ThresholdBackward
    LeakyReluBackward HardtanhBackward NativeDropoutBackward"""
)
Entrywise.also("Celu Logit", vmap=False)
Entrywise.also("NativeDropout Tril Triu", linear=LINEAR)
Entrywise.also("conj neg_view fill bernoulli rrelu_with_noise log_sigmoid_forward", linear=LINEAR)
Entrywise.also("Addcmul", linear=({0, 1}, {0, 2}))
Entrywise.also("Abs Clamp ClampMax ClampMin Maximum Minimum Threshold", linear=LINEAR, kinked=True)
Entrywise.also("Hardshrink Softshrink", linear=LINEAR, kinked=True, vmap=False)


class Exp(Entrywise, names="Exp"):
    """A part of a softmax that is written by hand."""


class Log(Entrywise, names="Log"):
    """A part of a log-softmax that is written by hand."""


class Power(Entrywise, ClosedForm, names="Pow"):
    @staticmethod
    def has_hessian(node: Node) -> bool:
        is_number = not can_save(node, "exponent")  # in ``2 ** x``, the exponent is the operand
        return is_number and bool(option(node, "exponent") == 2)

    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        return DiagonalHessian(2 * weight)


def is_square(node: Node) -> bool:
    """Whether this is ``x ** 2`` or ``x * x``."""
    op, operands = op_of(node), operands_of(node)
    return Power.has_hessian(node) if op is Power else op is Product and len(operands) == 2 and len({*operands}) == 1


class Expand(Entrywise, names="Expand"):
    repeats, linear = True, LINEAR

    def jvp(self, stacks: Stacks) -> Stacks:
        return self._as_output(aligned(stacks[0], len(self.outputs[0].shape)))


class Copy(Entrywise, names="CopyBackwards copy"):
    """``buffer.copy_(x)``. Autocast so copies the weights of a recurrent layer into a new buffer."""

    linear, vmap = LINEAR, False

    def vjp_block(self, block: Block) -> Block | None:
        is_plain = [*self.inputs] == [1] and self.inputs[1][::2] == self.outputs[0][::2]  # shape and device
        return block if is_plain else None


class Masking(Entrywise, names="MaskedFill"):
    """Takes some entries from its operand, and the others from elsewhere."""

    linear = LINEAR

    @staticmethod
    def kept(node: Node) -> Tensor:
        """True where the output takes the entry of the first operand that requires grad."""
        mask: Tensor = saved(node, "mask")
        return ~mask


class Where(Masking, names="Where"):
    @staticmethod
    def kept(node: Node) -> Tensor:
        condition: Tensor = saved(node, "condition")
        return condition if node.next_functions[0][0] else ~condition


class Negation(Entrywise, names="Neg"):
    linear = LINEAR


class SignedSum(Entrywise, names="Sub"):
    """Adds up its operands, each with a sign or a factor ``alpha``."""

    linear = LINEAR

    @staticmethod
    def coefficients(alpha: float) -> list[float]:
        return [1.0, -alpha]


class ReversedDifference(SignedSum, names="Rsub"):
    @staticmethod
    def coefficients(alpha: float) -> list[float]:
        return [-alpha, 1.0]


class Add(SignedSum, names="Add"):
    """``a + b``, as in a residual connection. Passing the stack on keeps its memory layout."""

    settings = ("alpha",)

    @staticmethod
    def coefficients(alpha: float) -> list[float]:
        return [1.0, alpha]

    @classmethod
    def serving(cls, step: StepLike) -> type[Op]:
        return super().serving(step) if option(step.node, "alpha", 1) == 1 else SignedSum.serving(step)

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return dict.fromkeys(slots, stacks[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        terms = [aligned(stack, len(self.outputs[0].shape)) for stack in stacks.values()]
        return self._as_output(functools.reduce(torch.add, terms))


class Quotient(Entrywise, names="Div"):
    linear = ({0},)


class Product(Entrywise, names="Mul"):
    """``a * b``, as in a gate or a handwritten norm. The node would compute both gradients where one is asked for."""

    linear = BILINEAR

    def __init__(self, step: StepLike) -> None:
        super().__init__(step)
        self._others: dict[int, Tensor | float] = {}

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {slot: stacks[0] * self._other(slot) for slot in slots}

    def jvp(self, stacks: Stacks) -> Stacks:
        terms = [aligned(stack, len(self.outputs[0].shape)) * self._other(slot) for slot, stack in stacks.items()]
        return self._as_output(functools.reduce(torch.add, terms))

    def _other(self, slot: int) -> Tensor | float:
        if slot not in self._others:
            node = self.step.node
            other = saved(node, ("other", "self")[slot]) if len(node.next_functions) > 1 else option(node, "other")
            is_sparse = isinstance(other, Tensor) and other.layout != torch.strided  # to_dense may fail on a number
            self._others[slot] = other.to_dense() if is_sparse else other
        return self._others[slot]


class Activation(Entrywise, Layered):
    """A function of one tensor, with a derivative class."""


class ReadsInput(Activation):
    """An activation whose derivative class needs the input. Its in-place form saves none, and is left to the node."""

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        return super().binding(step) if can_save(step.node, "self") else None


Activation.also("Relu", derivatives=derivatives.ReLUDerivatives, linear=LINEAR, kinked=True)
Activation.also("Hardtanh", derivatives=derivatives.HardtanhDerivatives, linear=LINEAR, kinked=True)
Activation.also("Sigmoid", derivatives=derivatives.SigmoidDerivatives)
Activation.also("Tanh", derivatives=derivatives.TanhDerivatives)
Activation.also("Hardswish", derivatives=derivatives.HardswishDerivatives)
Activation.also("Gelu", derivatives=derivatives.GELUDerivatives)
Activation.also("Softplus", derivatives=derivatives.SoftplusDerivatives)
Activation.also("Silu", derivatives=derivatives.SiLUDerivatives)
Activation.also("Mish", derivatives=derivatives.MishDerivatives, vmap=False)
Activation.also("LogSigmoid", derivatives=derivatives.LogSigmoidDerivatives, vmap=False)
ReadsInput.also("LeakyRelu", derivatives=derivatives.LeakyReLUDerivatives, linear=LINEAR, kinked=True)
ReadsInput.also("Elu", derivatives=derivatives.ELUDerivatives)
Activation.also(
    "PreluKernel", derivatives=derivatives.PReLUDerivatives, roles={0: INPUT, 1: "weight"}, linear=BILINEAR, kinked=True
)


class Hardsigmoid(Entrywise, Fused, names="Hardsigmoid"):
    linear, kinked, vmap, hides_weights = LINEAR, True, False, False

    @staticmethod
    def write_out(node: Node) -> list[Tensor]:
        return [F.hardtanh(saved(node, "self"), -3, 3) / 6 + 0.5]
