"""Steps that are no operation of PyTorch's, nodes that it adds around a model, and nodes that are refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from backjac._torch import aligned_edges
from backjac.engine.ops.op import LINEAR, Op, StepLike
from backjac.engine.ops.stacks import Stacks, unbroadcast


class Identity(Op):
    """Output i is operand i."""

    identity, linear = True, LINEAR

    @classmethod
    def serving(cls, step: StepLike) -> type[Op]:
        return Identity

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {slot: unbroadcast(stacks[slot], self.inputs[slot]) for slot in slots if slot in stacks}

    def jvp(self, stacks: Stacks) -> Stacks:
        return {slot: unbroadcast(stack, self.outputs[slot]) for slot, stack in stacks.items()}


# The nodes that module hooks, DDP and FSDP insert. That of FSDP must not be called.
Identity.also("BackwardHookFunction.apply _DDPSink.apply RegisterPostBackwardFunction.apply", edges=aligned_edges)


class Target(Identity):
    """Stands for a tensor that derivatives are wanted for."""


class Rebuilt(Identity):
    """Stands for a `Fused` operation that was written out."""


class Missing(Op, names="NotImplemented"):
    """Stands where PyTorch has no derivative, and raises only when it is called."""


class Refused(Op):
    """No graph with this node can be differentiated."""

    reason: ClassVar[str] = ""  #: the error's text, in which ``{}`` stands for the operation and its module


class ReentrantCheckpoint(Refused, names="CheckpointFunction.apply"):
    reason = (
        "Reentrant checkpointing ({}) hides its layers from the autograd graph. "
        "Pass use_reentrant=False to torch.utils.checkpoint.checkpoint."
    )


Refused.also(
    "CompiledFunction.apply",
    reason="torch.compile has fused a part of this forward pass ({}), which hides its layers from the autograd graph. "
    "Make the forward pass inside the extract block, where compiled code runs eagerly, or else under "
    'torch.compiler.set_stance("force_eager").',
)
Refused.also(
    "Error",
    reason="This needs the derivative of a backward pass, but a custom autograd Function in the graph is marked "
    "once_differentiable. Write its backward in differentiable operations, or use a quantity that needs only a "
    'reverse pass (mode="reverse").',
)
