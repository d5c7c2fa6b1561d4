"""Fused attention, ``softmax(scale * q kᵀ + mask) v``, whose kernels have neither J v nor a second derivative."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._torch import call_stacked, can_save, kernels, option, saved
from backjac.blocks.algebra import widened
from backjac.engine.ops.op import Axis, NoAxis, Op
from backjac.engine.ops.stacks import Stacks, aligned
from backjac.errors import UnsupportedError

_QUERY, _KEY, _VALUE, _MASK = range(4)
_MASKS = "attn_mask", "attn_bias"
_KERNELS = """ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention
    ScaledDotProductCudnnAttention"""


class Attention(Op, names=_KERNELS):
    """Plain backward sweeps call the kernel. Other products are written out, from the weights P, ``[N, H, L, S]``."""

    mixes_other_axes = True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.slot < _MASK and at.number == 0)

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        if not torch.is_grad_enabled():
            return super().vjp_unsummed(stacks, slots)
        u, (query, key, value) = stacks[0], self._operands
        scores = self._through_softmax(self._dropped(u @ value.mT))
        formulas = {
            _QUERY: lambda: scores @ key * self._scale,
            _KEY: lambda: self._by_shared_head(scores.mT @ query, _KEY),
            _VALUE: lambda: self._by_shared_head(self._dropped(self._weights).mT @ u, _VALUE),
            _MASK: lambda: scores,
        }
        return {slot: formulas[slot]() for slot in slots}

    def jvp(self, stacks: Stacks) -> Stacks:
        query, key, value = self._operands
        scores = [aligned(stacks[_MASK], 4)] if _MASK in stacks else []
        terms = []
        if _QUERY in stacks:
            scores.append((stacks[_QUERY] * self._scale) @ key.mT)
        if _KEY in stacks:
            scores.append(query @ self._by_head(stacks[_KEY]).mT)
        if scores:
            terms.append(self._dropped(self._through_softmax(functools.reduce(torch.add, scores))) @ value)
        if _VALUE in stacks:
            terms.append(self._dropped(self._weights) @ self._by_head(stacks[_VALUE]))
        return self._as_output(functools.reduce(torch.add, terms))

    def _through_softmax(self, stack: Tensor) -> Tensor:
        weighted = stack * self._weights
        return torch.addcmul(weighted, self._weights, weighted.sum(-1, keepdim=True), value=-1)

    def _dropped(self, weights: Tensor) -> Tensor:
        return weights if self._dropout is None else weights * self._dropout

    def _by_head(self, shared: Tensor) -> Tensor:
        """Keys or values, repeated so that each head of the queries has its own, as in grouped-query attention."""
        group = self.outputs[0].shape[1] // shared.shape[-3]
        return shared if group == 1 else shared.repeat_interleave(group, -3)

    def _by_shared_head(self, stack: Tensor, slot: int) -> Tensor:
        """The transpose of `_by_head`: sums a stack over the heads of the queries that share keys or values."""
        heads = self.inputs[slot].shape[1]
        return stack if stack.shape[2] == heads else torch.unflatten(stack, 2, (heads, -1)).sum(3)

    @functools.cached_property
    def _scale(self) -> float:
        scale: float | None = option(self.step.node, "scale")
        return saved(self.step.node, "query").shape[-1] ** -0.5 if scale is None else scale

    @functools.cached_property
    def _operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled queries, and the keys and values of each head."""
        query, key, value = (saved(self.step.node, name) for name in ("query", "key", "value"))
        return (query * self._scale).contiguous(), self._by_head(key).contiguous(), self._by_head(value).contiguous()

    @functools.cached_property
    def _weights(self) -> Tensor:
        node, key = self.step.node, self._operands[1]
        scores = (widened(saved(node, "query")) * self._scale) @ widened(key).mT
        masks = [saved(node, name) for name in _MASKS if can_save(node, name)]
        if masks and masks[0] is not None:
            scores = scores + masks[0]
        if option(node, "is_causal"):
            # CUDA's flash kernel, the only one that takes no mask, aligns the last query with the last key.
            queries, keys = scores.shape[2:]
            scores = scores + scores.new_full((queries, keys), -torch.inf).triu(1 if masks else 1 + keys - queries)
        return kernels.safe_softmax(scores, -1).to(key.dtype)  # zeros for a row that is masked throughout

    @functools.cached_property
    @torch.no_grad()
    def _dropout(self) -> Tensor | None:
        """The scaled mask that the kernel drew, and which only its backward kernel knows.

        The gradient by the values is Wᵀ u, where W holds the weights after dropout. So unit vectors u read off W.
        """
        node, output, value = self.step.node, self.outputs[0], saved(self.step.node, "value")
        if not (rate := option(node, "dropout_p")):
            return None
        (_, heads, queries, width), group = output.shape, output.shape[1] // value.shape[1]
        kept = value.new_empty(len(value), heads, queries, value.shape[2])
        for head, start in itertools.product(range(group), range(0, queries, width)):
            units, rows = output.zeros(1), slice(start, start + width)
            units[0, :, head::group, rows].diagonal(0, 2, 3).fill_(1)
            (read,) = call_stacked(node, [units, *[None] * (len(self.outputs) - 1)], [_VALUE], False)
            if read is None:
                raise UnsupportedError(
                    f"This needs the dropout mask of {self.step.describe()}, which can be read only if its values "
                    "require grad. Call .eval(), or run the forward pass under sdpa_kernel(SDPBackend.MATH)."
                )
            kept[:, head::group, rows] = read[0].mT[:, :, : queries - start] != 0
        return kept / (1 - rate)  # type: ignore[no-any-return]
