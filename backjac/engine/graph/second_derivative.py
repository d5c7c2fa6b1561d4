"""The one way to a product with a Hessian: sweep once with grad mode on, and sweep the graph that this leaves."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from backjac._torch import Edge
from backjac.engine.graph.linearization import Linearization, require_differentiable


class SecondDerivative:
    """The Hessian of ``Σ sum(output * seed)`` by ``inputs``. Raises if autograd cannot see all of it.

    Args:
        outputs: The tensors to differentiate.
        seeds: One for each, of its shape, or None for zeros. They may have a graph themselves.
        inputs: Leaves or intermediate tensors.
        stop, plain: As for `Linearization`.

    Attributes:
        first: The `Linearization` of the outputs by the inputs.
        gradients: One for each input, with a graph. None stands for zeros.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor | Edge],
        seeds: Sequence[Tensor | None],
        inputs: Sequence[Tensor | Edge],
        stop: Collection[Edge] = (),
        plain: bool = False,
    ) -> None:
        self._inputs, self._stop, self._plain = inputs, stop, plain
        # Autograd's own nodes leave the leaner graph, but the third derivatives of its normalisations are wrong.
        self.first = Linearization(outputs, inputs, stop, plain=True, rules=plain)
        require_differentiable(self.first.graph)
        self.seed(seeds)

    def seed(self, seeds: Sequence[Tensor | None]) -> None:
        """Compute `gradients` anew for other seeds, reusing the traced graph."""
        with torch.enable_grad():
            stacks = self.first.vjp([None if seed is None else seed[None] for seed in seeds])
            self.gradients = [None if stack is None else stack.squeeze(0) for stack in stacks]

    @property
    def whole(self) -> Linearization:
        """The linearization of `gradients`. Its ``vjp`` is H v, for one stack ``[V, *input.shape]`` per input."""
        return self.block(slice(None))

    def block(self, inputs: slice | int) -> Linearization:
        """Like `whole`, for the diagonal block of H that belongs to these inputs. It sweeps only what that needs."""
        part = inputs if isinstance(inputs, slice) else slice(inputs, inputs + 1)
        return Linearization(self.gradients[part], self._inputs[part], self._stop, self._plain)
