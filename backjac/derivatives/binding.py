"""From a layer and an input to its derivative class, bound to that call."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from backjac._fingerprint import Fingerprint
from backjac._messages import shown
from backjac._torch.buffers import spare_buffers
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import rule_for
from backjac.errors import ModifiedValueError, UnsupportedError


def derivatives_of(
    module: nn.Module, x: Tensor, *args: Any, output: Tensor | None = None, **forward_kwargs: Any
) -> Derivatives:
    """The Jacobian products of the call ``module(x, *args, **forward_kwargs)``.

    Runs the layer's own ``forward``, without hooks, and changes neither ``x`` nor any running statistic.
    A Dropout draws what ``module(x)`` would have drawn; the result's ``output`` shows it.

    Args:
        module: A layer with a registered derivative class.
        x: The layer's input.
        *args: Further arguments of ``forward``.
        output: The result of a call that has been made already, to bind to in place of a new one.
        **forward_kwargs: Keyword arguments of ``forward``, such as ``output_size``.

    Raises:
        UnsupportedError: No class is registered for the layer, a parametrization has state, or a dtype is complex.
        CoupledSamplesError: The layer is a BatchNorm that uses the statistics of the batch.
        ModifiedValueError: The call that gave ``output`` overwrote an input that the rules need.
    """
    if not isinstance(module, nn.Module) or not isinstance(x, Tensor):
        raise TypeError(f"derivatives_of takes a layer and a tensor, but got {shown(module)} and {type(x).__name__}.")
    layer, rule = type(module).__name__, rule_for(module)
    if rule is None:
        raise UnsupportedError(
            f"No derivative class is registered for {layer} (a layer that replaces forward inherits none). "
            f"Write one and decorate it with @backjac.register({layer}), or use backjac.input_jacobian and "
            "backjac.param_jacobian, which take any model."
        )
    if any(tensor.is_complex() for tensor in (x, *module.parameters())):
        raise UnsupportedError(f"{layer} has a complex input or parameter. Use real dtypes: see torch.view_as_real.")
    if is_parametrized(module) and any(m.training and [*m.buffers(False)] for m in module.modules() if m is not module):
        raise UnsupportedError(
            f"{layer} has a parametrization with state, such as spectral_norm, which in training mode may give "
            "another weight each time it is read. Call .eval() on the layer."
        )

    in_place = getattr(module, "inplace", False)
    if output is None:
        saved = x.clone() if in_place else x  # the caller's own module(x) may yet overwrite x
        derivatives = rule.from_forward(module, saved, lambda x: run_forward(module, x, *args, **forward_kwargs))
    elif in_place and rule.reads_input and not x.is_meta and output.data_ptr() == x.data_ptr():
        raise ModifiedValueError(
            f"{layer} ran in place and overwrote the input that its derivatives need. "
            "Pass a copy of x made before the call, or leave out output=."
        )
    else:
        derivatives = rule(module, x, output)
    derivatives.validate()
    derivatives._fingerprint = Fingerprint([*module.parameters(), *[derivatives.input] * rule.reads_input])
    return derivatives


def run_forward(module: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The output of the layer's own ``forward``, which gets copies of ``x`` and of its buffers to write to."""
    with spare_buffers(module.modules()):
        output = module.forward(x.clone(), *args, **kwargs)
    if getattr(module, "return_indices", False):
        output = output[0]
    if not isinstance(output, Tensor):
        raise UnsupportedError(
            f"{type(module).__name__} returned a {type(output).__name__}, but a derivative class describes "
            "one output tensor. Register a layer that returns one."
        )
    return output
