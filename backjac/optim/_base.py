"""The base of all optimizers: their groups, their shared state, and saving and loading both."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from backjac._checks import check_range
from backjac._messages import differing, shown, warn
from backjac._torch.fsdp import is_sharded
from backjac.errors import UnsupportedError
from backjac.optim._checkpoints import VERSION, copied, first_non_finite, migrated, pack, unpack

State = dict[str, Any]  #: of one parameter, or shared by all
Groups = dict[Tensor, dict[str, Any]]  #: the group of each parameter
Vectors = dict[Tensor, Tensor]  #: a tensor of the same shape for each parameter

_UNBOUNDED = ("loss", "promise", "reduction_ratio")  # records of the latest step, which need not be finite


class SkippedStepWarning(UserWarning):
    """An optimizer left out a step, or part of one, to keep its parameters and state finite."""


class Skip(Exception):
    """Ends a step before it has moved a parameter. The user is warned of the cause, if one is given."""


class SecondOrderOptimizer(torch.optim.Optimizer):
    """An optimizer with state beyond that of each parameter, and a versioned `state_dict`.

    All state consists of tensors, numbers, strings, None, lists and dicts, so it loads with ``weights_only=True``.

    Args:
        params: Parameters or groups.
        defaults: The options that each group has.
        options: The options that hold for all parameters, and that no group may override.
        initial: The rest of the state that belongs to no one parameter.
    """

    _FORMAT: ClassVar[str]
    """The name that is written into checkpoints."""

    _PICKLED: ClassVar[tuple[str, ...]] = ("_shared", "_options", "_required")
    _options: tuple[str, ...] = ()  # the names of the options that hold for all parameters
    _required: tuple[str, ...] = ()  # the entries of the shared state without which a checkpoint is refused

    def __init__(self, params: Iterable[Any], defaults: State, options: State, initial: State) -> None:
        self._shared: State = copied({**options, **initial, "steps": 0, "accepted": False})
        self._options, self._required = tuple(options), tuple(self._shared)
        self._check_group(defaults)
        super().__init__(params, copied(defaults))

    @property
    def steps(self) -> int:
        """How many steps have been made. Skipped ones do not count."""
        return int(self._shared["steps"])

    @property
    def accepted(self) -> bool:
        """Whether the latest call of `step` moved the parameters."""
        return bool(self._shared["accepted"])

    @property
    def damping(self) -> float:
        """The damping of the next step, in the same unit as the constructor's ``damping``. It may be set."""
        return self._damping()

    @damping.setter
    def damping(self, value: float) -> None:
        check_range("damping", value, closed="neither")
        self._shared["damping"] = value

    def _damping(self) -> float:
        return float(self._shared["damping"])

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raise a ValueError if the options of a parameter group are invalid."""
        for name in self._options:
            if name in group:
                raise ValueError(f"{name} holds for all parameters. Pass it to {type(self).__name__}, not to a group.")

    def _check_parameter(self, parameter: Tensor) -> None:
        """Raise if this optimizer cannot train the parameter."""
        if is_sharded(parameter):
            raise UnsupportedError(
                f"{type(self).__name__} needs parameters that are whole on each rank, but got a sharded one of "
                f"shape {list(parameter.shape)}. Use DistributedDataParallel. KFAC and DiagonalNewton take the whole "
                "model after fully_shard."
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
        group.update({name: copied(group[name]) for name in self.defaults})
        self.param_groups.append(group)
        # With no state at all, torch.distributed.checkpoint would make a step on zero gradients to create some.
        self.state.update({parameter: {} for parameter in group["params"]})
        self._assemble()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot on the CPU of everything that is needed to resume the run. Later steps do not change it."""

        def complete(_: object, saved: dict[str, Any]) -> Any:
            defaults = {key: value for key, value in self.defaults.items() if key != "differentiable"}  # PyTorch's own
            own = {"format": self._FORMAT, "version": VERSION, "shared": self._shared, "defaults": defaults}
            keys = (key for group in saved["param_groups"] for key in group["params"])
            state = {key: _on_cpu(self._whole_state(p)) for key, p in zip(keys, self._parameters())}
            return pack(_on_cpu({**saved, **own, "shapes": self._shapes(), "state": {}}) | {"state": state})

        with self.register_state_dict_post_hook(complete, prepend=True):  # so that the user's hooks see all of it
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a `state_dict`, hyperparameters included. Its tensors follow the parameters' device and dtype.

        Raises:
            ValueError: If it is incomplete, not finite, or was written by another optimizer, by a later release or
                for other parameters. Nothing has changed then.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict takes the state itself, but got {shown(state_dict)}. Read a file with torch.load."
            )
        checked: dict[str, Any] = {}

        def check(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            checked.update(self._checked(unpack(saved)))
            return {**checked, "state": {}}  # PyTorch would round float32 curvature to a parameter's half precision

        def install(_: object) -> None:
            self.state.update(checked["state"])
            self._shared = checked["shared"]
            self.defaults.update(checked.get("defaults", {}))  # an optional entry
            self._assemble()

        # After the user's pre-hooks, and before the user's post-hooks.
        with self.register_load_state_dict_pre_hook(check), self.register_load_state_dict_post_hook(install, True):
            super().load_state_dict(dict(state_dict))

    def _assemble(self) -> None:
        """Build the helpers that refer to the parameters or the state. Called whenever either is replaced."""

    def _whole_state(self, parameter: Tensor) -> State:
        """A parameter's complete state for a checkpoint, fetched from the rank that owns it."""
        return self.state.get(parameter, {})  # type: ignore[no-any-return]

    def _own_state(self, parameter: Tensor, state: State) -> State:
        """The part of a parameter's loaded ``state`` that this rank keeps."""
        return state

    def _state_dtype(self, parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which a tensor that was saved in ``dtype`` is kept for this parameter."""
        return dtype

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Validate a saved state. Returns a copy on the parameters' devices, with ``state`` keyed by parameter."""
        parameters = self._parameters()
        _require(saved, ("state", "param_groups"))
        if saved.get("format") == self._FORMAT:
            _require(saved, ("version", "shared", "shapes"))
            saved = migrated(saved)
        if (found := (saved.get("format"), saved.get("version"))) != (self._FORMAT, VERSION):
            raise ValueError(
                f"This state has (format, version) {found}, but {(self._FORMAT, VERSION)} is needed. "
                "Load it into the optimizer, and with the release of backjac, that wrote it."
            )
        _require(saved["shared"], self._required)
        for group in saved["param_groups"]:
            _require(group, ["params", *(name for name in self.defaults if name != "differentiable")])
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        if saved["shapes"] != self._shapes():  # PyTorch checks the sizes of the groups
            cause = differing({f"#{index}": shape for index, shape in enumerate(saved["shapes"])}, self._shapes())
            raise ValueError(f"This state is for parameters of other shapes: {cause}. Build the optimizer as it was.")

        def copier_for(parameter: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda tensor: tensor.to(parameter.device, self._state_dtype(parameter, tensor.dtype), copy=True)

        owners = dict(zip(keys, parameters))
        state = {
            key: self._own_state(p, copied(saved["state"].get(key, {}), copier_for(p))) for key, p in owners.items()
        }
        shared = copied(saved["shared"], copier_for(parameters[0]))
        bounded = {name: value for name, value in shared.items() if name not in _UNBOUNDED}
        if place := first_non_finite({**saved, "state": state, "shared": bounded}):
            raise ValueError(f"The entry {place} of this state is NaN or infinite. Load an earlier checkpoint.")
        return {**saved, "state": {owners[key]: entries for key, entries in state.items()}, "shared": shared}

    def _shapes(self) -> list[list[int]]:
        return [list(parameter.shape) for parameter in self._parameters()]

    def _warn(self, cause: str, what: str = "a step") -> None:
        warn(f"{type(self).__name__} skipped {what}: {cause}", SkippedStepWarning)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._PICKLED}}


def _on_cpu(value: Any) -> Any:
    """A copy on the CPU. A distributed checkpoint would load each tensor onto the device of the rank that wrote it."""
    return copied(value, lambda tensor: tensor if tensor.is_meta else tensor.to("cpu", copy=True))


def _require(entries: Collection[str], names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in entries]:
        raise ValueError(f"This state lacks the entry {missing[0]!r}. Load all that state_dict() returned.")
