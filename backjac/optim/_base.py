"""What the optimizers share: checkpoints, checks of hyperparameters, and the damping rule."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from backjac.errors import UnsupportedError


class SkippedStepWarning(UserWarning):
    """An optimizer left out a step, or part of one, to keep its parameters and state finite."""


class SecondOrderOptimizer(torch.optim.Optimizer):
    """An optimizer with state beyond that of each parameter, and a versioned `state_dict`.

    All state consists of tensors, numbers, strings, None, lists and dicts, so it loads with ``weights_only=True``.
    """

    _FORMAT: ClassVar[tuple[str, int]]
    """The name and the version written into checkpoints."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any], shared: dict[str, Any]) -> None:
        self._check_group(defaults)
        self._shared: dict[str, Any] = _copy(shared)  # the state that belongs to no one parameter
        super().__init__(params, _copy(defaults))

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raise a ValueError if the options of a parameter group are invalid."""

    def _check_parameter(self, parameter: Tensor) -> None:
        """Raise if this optimizer cannot train the parameter."""
        if {"DTensor", "FlatParameter"} & {kind.__name__ for kind in type(parameter).__mro__}:
            raise UnsupportedError(
                f"{type(self).__name__} needs parameters that are whole on each rank, but got a sharded one. "
                "Use DistributedDataParallel."
            )

    def _parameters(self) -> list[Tensor]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, after checking them and its options."""
        self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for parameter in group["params"]:
            self._check_parameter(parameter)
        group.update({name: _plain(group[name]) for name in self.defaults})
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of everything that is needed to resume the run. Later steps do not change it."""
        name, version = self._FORMAT
        shapes = [list(parameter.shape) for parameter in self._parameters()]
        defaults = {key: value for key, value in self.defaults.items() if key != "differentiable"}  # PyTorch's own
        saved = {**super().state_dict(), "shared": self._shared, "defaults": defaults}
        saved.update(shapes=shapes, format=name, version=version)
        return _copy(saved)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a `state_dict`. Tensors move to the parameters' devices and keep their dtypes.

        Raises:
            ValueError: If it was written by another optimizer, in another version, or for other parameters.
        """
        parameters = self._parameters()
        found = (state_dict.get("format"), state_dict.get("version"))
        if found != self._FORMAT:
            raise ValueError(
                f"This state has (format, version) {found}, but {self._FORMAT} is needed. "
                "Load it into the optimizer, and with the release of backjac, that wrote it."
            )
        if state_dict["shapes"] != [list(parameter.shape) for parameter in parameters]:
            raise ValueError("This state is for parameters of other shapes. Build the optimizer as it was when saved.")
        # PyTorch would cast all state to the parameter's dtype, and so round float32 curvature to half precision.
        super().load_state_dict({**state_dict, "state": {}})
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, parameters):
            if key in state_dict["state"]:
                self.state[parameter] = _copy(state_dict["state"][key], parameter.device)
        self._shared = _copy(state_dict["shared"], parameters[0].device)
        self.defaults.update(state_dict.get("defaults", {}))  # an optional entry

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shared": self._shared}


def _copy(value: Any, device: torch.device | None = None) -> Any:
    """A copy of nested containers and the tensors in them, optionally on another device."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_copy(item, device) for item in value)
    return _plain(value)


def _plain(value: Any) -> Any:
    """A NumPy scalar, as a sweep or a schedule may give, as Python's own, which loads with ``weights_only=True``."""
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value


def check_range(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, closed: str = "left") -> None:
    """Require a number in an interval whose ``"left"``, ``"right"``, ``"both"`` or ``"neither"`` ends belong to it."""
    left, right = closed in ("left", "both"), closed in ("right", "both")
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (low < value < high or (left and value == low) or (right and value == high))):
        interval = f"{'[' if left else '('}{low:g}, {high:g}{']' if right else ')'}"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")


def check_count(name: str, value: Any, low: int = 1) -> None:
    """Require an integer of at least ``low``."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Require one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no entry is NaN or infinite. Waits for the device once."""
    # The extremes show any such entry, and need no mask as large as the tensor.
    extremes = [extreme for tensor in tensors if tensor.numel() for extreme in torch.aminmax(tensor.detach())]
    return not extremes or bool(torch.stack([value.to(extremes[0].device) for value in extremes]).isfinite().all())


def reduction_ratio(actual: float, predicted: float) -> float:
    """The decrease of the loss over the decrease that its model predicted; ``-inf`` if that has no meaning."""
    return actual / predicted if math.isfinite(actual) and 0 < predicted < math.inf else -math.inf


def adapt_damping(damping: float, ratio: float, factor: float, low: float = 0.0, high: float = math.inf) -> float:
    """Marquardt's rule: divide by ``factor`` above a reduction ratio of 3/4, multiply by it below 1/4."""
    if ratio > 0.75:
        damping /= factor
    elif ratio < 0.25:
        damping *= factor
    return min(max(damping, low), high)
