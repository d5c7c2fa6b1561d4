"""An extension is a quantity that `extract` stores on each parameter."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from backjac._memory import require_room
from backjac.blocks import Block, Moment, ZeroBlock
from backjac.engine import Objective, Quantity, Results, SampledRoot
from backjac.engine.second_order.diagonal import MANY_PASSES
from backjac.errors import SlowPathWarning, SubsamplingError, UnsupportedError


class Result(NamedTuple):
    """One parameter's value for ``samples`` samples, and whatever else `Extension.merge` needs."""

    value: Any
    samples: int
    extra: Any = None
    is_unrounded: bool = False  #: whether `extract` is to cast the value to the dtype of its results


class Extension(Quantity):
    """The base class of all extensions. A new one sets ``attribute`` and ``seed``, and defines ``reduce``.

    Attributes:
        attribute: The name under which each parameter gets its value.
    """

    attribute: str
    _counts_samples = False  #: whether a sample whose gradient is zero still changes the value
    _concatenates = False  #: whether `merge` puts values side by side, and so adds nothing up

    @property
    def savefield(self) -> str:
        """BackPACK's name for `attribute`."""
        return self.attribute

    def result(self, parameter: Tensor, value: Any, samples: int) -> Result:
        """What to store for a parameter, given what ``finish`` returned for it."""
        return Result(value, samples, None, isinstance(value, Tensor))

    def merge(self, old: Result, new: Result) -> Result:
        """The result for two micro-batches as one batch. Leave it undefined to refuse ``accumulate=True``."""
        raise NotImplementedError

    def check_accumulation(self) -> None:
        """Raise if micro-batches cannot be merged."""
        if type(self).merge is Extension.merge:
            raise UnsupportedError(
                f"{type(self).__name__} of a whole batch does not follow from its values on micro-batches. "
                "Leave out accumulate=True, and pass the batch in one piece."
            )

    def set_module_extension(self, module: Any, extension: Any, overwrite: bool = False) -> NoReturn:
        """BackPACK's way to support a layer, which backjac does not need. Raises, and says what to do."""
        raise UnsupportedError(
            f"backjac has no extensions for single modules, and {getattr(module, '__name__', module)} works without "
            "one: remove this call. To give a layer a faster path for all quantities at once, use backjac.register; "
            "see the manual's page on extending, docs/extending.md."
        )

    def _for_pass(self, objective: Objective) -> Quantity:
        """What `extract` computes for this extension in a backward pass that builds no graph."""
        return self

    def _zeros(self, parameters: Sequence[Tensor], samples: int, objective: Objective) -> Results:
        """What ``finish`` returns for samples that do not depend on these parameters."""
        return self.finish({p: self.reduce(p, ZeroBlock(1, samples, p), None) for p in parameters}, objective)


class Summed(Extension):
    """A sum over samples, in the parameter's shape."""

    def merge(self, old: Result, new: Result) -> Result:
        return Result(old.value + new.value, old.samples + new.samples)


class PerSample(Extension):
    """One value for each sample, on axis 0."""

    _counts_samples = _concatenates = True

    def merge(self, old: Result, new: Result) -> Result:
        return Result(torch.cat([old.value, new.value]), old.samples + new.samples)


class Sampled(Extension):
    """An estimate from random draws."""

    _draws: SampledRoot

    def get_num_mc_samples(self) -> int:
        """``mc_samples``, under BackPACK's name."""
        return self._draws.mc_samples


class Subsampled(Extension):
    """Can be restricted to some samples: ``subsampling`` holds their indices, in the order wanted, or is a mask."""

    subsampling: list[int] | None = None
    _mask_length: int | None = None

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        if subsampling is None:
            return
        given = _plain(subsampling)
        entries: list[Any] = [_plain(each) for each in given] if isinstance(given, Iterable) else [None]
        if all(isinstance(each, bool) for each in entries):
            self.subsampling, self._mask_length = [index for index, each in enumerate(entries) if each], len(entries)
        elif all(hasattr(each, "__index__") and not isinstance(each, bool) for each in entries):
            self.subsampling = [operator.index(each) for each in entries]
        else:
            raise TypeError(f"subsampling must be a list of indices or a mask of booleans, but got {subsampling!r}.")
        if not self.subsampling:
            raise SubsamplingError("subsampling is empty: it selects no sample. Pass None for all samples.")
        self.moments = Moment.NONE  # they would be those of all samples

    def get_subsampling(self) -> list[int] | None:
        """``subsampling``, under BackPACK's name."""
        return self.subsampling

    def check_accumulation(self) -> None:
        if self.subsampling is not None:
            raise UnsupportedError(
                "With accumulate=True it is unclear which batch the subsampling indices count in. Use only one."
            )

    def _count(self, objective: Objective) -> int:
        """How many samples are kept."""
        if self._mask_length not in (None, objective.samples):
            raise SubsamplingError(
                f"{type(self).__name__} got a subsampling mask of length {self._mask_length}, but the batch has "
                f"{objective.samples} samples. Pass one boolean for each sample."
            )
        for index in self.subsampling or ():
            if not -objective.samples <= index < objective.samples:
                raise SubsamplingError(
                    f"{type(self).__name__} got the subsampling index {index}, but the batch has {objective.samples} "
                    f"samples. Use indices from 0 to {objective.samples - 1}."
                )
        return len(self.subsampling or range(objective.samples))

    def _kept(self, block: Block) -> Block:
        if self.subsampling is None:
            return block
        return block.select(torch.tensor(self.subsampling, device=block.device) % block.samples)


def _plain(value: Any) -> Any:
    """A tensor or an array as Python numbers. A column, as ``mask.nonzero()`` gives, counts as a vector."""
    if not hasattr(value, "tolist"):
        return value
    return (value[:, 0] if getattr(value, "shape", ())[1:] == (1,) else value).tolist()


def warn_of_passes(extension: Extension, columns: int, cheaper: str) -> None:
    """Warn if an exact root of the loss Hessian has absurdly many columns."""
    if columns > MANY_PASSES:
        warnings.warn(
            f"{type(extension).__name__} takes {columns:,} backward passes here, about one for each output of a "
            f"sample. That is right but slow. {cheaper} estimates it from one.",
            SlowPathWarning,
            stacklevel=2,
        )


def plus(previous: Tensor | None, value: Tensor) -> Tensor:
    return value if previous is None else previous + value


def require_copies(extension: Extension, objective: Objective, copies: int, cheaper: str) -> None:
    """Refuse a result that holds ``copies`` tensors of each parameter's size, if it cannot fit."""
    sizes: dict[torch.device, int] = {}
    for parameter in objective.parameters.values():
        sizes[parameter.device] = sizes.get(parameter.device, 0) + parameter.numel() * max(4, parameter.element_size())
    for device, size in sizes.items():
        what = f"{type(extension).__name__}, with {copies:,} values for each entry of the parameters,"
        require_room(copies * size, device, what, f"Ask for {cheaper} instead, or use a smaller batch.")
