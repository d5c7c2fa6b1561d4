"""Sparing autograd a weight's gradient, where that is known already as the sum of the per-sample ones.

The node still runs, and its result takes the usual way through every hook into ``.grad``. Only its one large product
is answered in its place. A node that asks for it in a way that is not recognised here computes it as ever.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backjac._torch.runtime import DispatchMode

_aten = torch.ops.aten


class KnownGradient(DispatchMode):
    """While one node runs, answers its product for the weight's gradient with the ``known`` one.

    Args:
        grad: The gradient that the node is called with.
        known: The gradient of the right factor of a matrix product, or of the weight of a convolution.
    """

    def __init__(self, grad: Tensor, known: Tensor) -> None:
        super().__init__()
        self._grad, self._known = grad, known
        self._transposed: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # For x @ W, the gradient of W is the product that sums over the rows of grad: xᵀ grad or its transpose.
        if func is _aten.mm.default and args[1] is self._grad:
            return self._known.contiguous()
        if func is _aten.mm.default and args[0] is self._transposed:
            return self._known.T.contiguous()
        if func is _aten.convolution_backward.default and args[0] is self._grad and args[-1][1]:
            of_input, _, of_bias = args[-1]
            inputs = func(*args[:-1], [True, False, False])[0] if of_input else None
            # Asked for the bias, a CPU's kernel would compute the weight's gradient with it.
            return inputs, self._known, self._grad.sum((0, *range(2, self._grad.dim()))) if of_bias else None
        result = func(*args, **(kwargs or {}))
        if func is _aten.t.default and args[0] is self._grad:
            self._transposed = result
        return result
