"""Noticing a hook of the user's that changes an activation's gradient, as one that reverses or clips it does.

Per-sample gradients follow such a hook if they are taken from the user's own pass. A sweep runs no hooks.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Node
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.objective import Objective
from backjac.engine.graph.trace import describe
from backjac.engine.marks import OUTPUTS, Statement
from backjac.errors import UnsupportedError

_CHANGED = "backjac.gradient_changed"  # in a node's metadata, where a later pass of the same graph finds it


class HookWatch:
    """Marks each node that gets another gradient than the sum of those that were sent to it.

    No call shows a tensor's hooks from its node, and most hooks only look. So their effect is what counts.
    """

    def __init__(self, backward: Backward) -> None:
        self._backward, self._registered = backward, _torch.hooks_registered()
        self._nodes: dict[Node, None] = {}
        self._sent: dict[Edge, Tensor] = {}
        self.may_refuse = False

    def choose(self, objectives: Sequence[Objective], swept: Sequence[Objective]) -> None:
        """Choose the nodes to watch: of the ``swept`` objectives or, if the graph is kept for a later pass, of all."""
        hooked = filter(self._may_have_hooks, objectives if self._backward.retain_graph else swept)
        self._nodes = dict.fromkeys(node for each in hooked for node in each.nodes if node.next_functions)
        self.may_refuse = bool(swept and self._nodes)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the backward pass that the block makes. Raises at its end if a sweep has missed a hook's change."""
        with contextlib.ExitStack() as handles:
            if self._nodes:
                self._send([_torch.edge_of(root) for root in self._backward.roots], self._backward.grads)
            for node in self._nodes:
                send = functools.partial(self._send, node.next_functions)
                handles.enter_context(node.register_prehook(functools.partial(self._receive, node)))
                handles.enter_context(_torch.register_first_hook(node, send))
            yield
        if self.may_refuse and (node := next((node for node in self._nodes if _CHANGED in node.metadata), None)):
            raise UnsupportedError(
                f"A hook changes the gradient of {describe(node, _torch.kind_of(node))}. Per-sample results cannot "
                "follow it where they take a pass of their own, as under create_graph=True, with a chunked head, or "
                "with several backward passes of one forward pass. Move the change into the backward of a "
                "torch.autograd.Function that the model applies at that place."
            )

    def _may_have_hooks(self, objective: Objective) -> bool:
        """Whether a hook of any kind may have been registered since the forward pass began."""
        calls = (mark.call for node in objective.nodes for mark in node.metadata.get(OUTPUTS, ()))
        counts = (call.hooks_before for call in calls if not isinstance(call, Statement))
        return min(counts, default=None) != self._registered

    def _send(self, edges: Sequence[Edge], grads: Sequence[Tensor | None], *_: object) -> None:
        for edge, grad in zip(edges, grads):
            if grad is not None and edge[0] in self._nodes and not grad.is_meta:
                # The sum is a copy, since a hook may write in place.
                self._sent[edge] = grad.detach().to_dense() + self._sent.get(edge, 0)

    def _receive(self, node: Node, grads: Sequence[Tensor | None]) -> None:
        for output, grad in enumerate(grads):
            if (sent := self._sent.pop((node, output), None)) is None:
                continue
            if grad is None or not grad.to_dense().allclose(sent.to(grad), rtol=0, atol=0, equal_nan=True):
                node.metadata[_CHANGED] = True
