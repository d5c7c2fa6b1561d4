"""An extension is a quantity that `extract` stores on each parameter."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from backjac._memory import require_entries
from backjac.blocks import ZeroBlock
from backjac.blocks.algebra import widened
from backjac.engine import Objective, Quantity, Results, SampledRoot
from backjac.errors import UnsupportedError
from backjac.extensions.precision import narrows_range


class Result(NamedTuple):
    """One parameter's value for ``samples`` samples, and whatever else `Extension.merge` needs."""

    value: Any
    samples: int
    extra: Any = None


class Pool:
    """Combines the parts of a batch of ``samples`` samples. In this base class, they are all in this process."""

    def __init__(self, samples: int) -> None:
        self.samples = samples

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of ``tensor`` over all processes, laid out as results are stored: whole, or as a shard."""
        return tensor

    def whole(self, total: Tensor) -> Tensor:
        """The whole tensor of a `sum`, gathered if that gave a shard."""
        return total

    def each(self, parts: Sequence[Result]) -> Iterable[Result]:
        """The parts of all processes, given those of this one."""
        return parts


class Extension(Quantity):
    """The base class of all extensions. A new one sets ``attribute`` and ``seed``, and defines ``reduce``.

    Attributes:
        attribute: The name under which each parameter gets its value.
        degree: If the loss is multiplied by c > 0, the value is multiplied by ``c ** degree``. None if there is no
            such power. A subclass may compute anything, so it does not inherit this.
    """

    attribute: str
    degree: float | None = None
    _counts_samples = False  #: whether a sample whose gradient is zero still changes the value
    _concatenates = False  #: whether `merge` puts values side by side, and so adds nothing up
    _is_pooled = False  #: whether the value describes the batch as a whole, so that ranks can join theirs
    _stays_wide = False  #: whether the value is stored in at least float32

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.degree = vars(cls).get("degree")

    @property
    def savefield(self) -> str:
        """BackPACK's name for `attribute`."""
        return self.attribute

    def result(self, parameter: Tensor, value: Any, samples: int) -> Result:
        """The `Result` to store for a parameter, given the ``value`` that ``finish`` returned for it."""
        return Result(value, samples)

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
            "one: remove this call. To give a layer a faster path for all quantities at once, use backjac.register."
        )

    def _join(self, parts: Sequence[Result], pool: Pool) -> Result:
        """`merge` for any number of parts, wherever they are: micro-batches, ranks or shards."""
        return functools.reduce(self.merge, pool.each(parts))

    def _scaled(self, result: Result, factor: float) -> Result:
        """The result for ``factor`` times the loss."""
        assert self.degree is not None
        return result._replace(value=result.value * factor**self.degree)

    def _for_pass(self, objective: Objective) -> Quantity:
        """The quantity that `extract` computes for this extension in a backward pass without ``create_graph``."""
        return self

    def _zeros(self, parameters: Sequence[Tensor], samples: int, objective: Objective) -> Results:
        """The results, as from ``finish``, for ``samples`` samples that do not depend on these parameters."""
        return self.finish({p: self.reduce(p, ZeroBlock(1, samples, p), None) for p in parameters}, objective)


class Pooled(Extension):
    """An extension with values of the parameter's shape, whose parts are joined by sums over processes alone."""

    _is_pooled = True

    def merge(self, old: Result, new: Result) -> Result:
        return self._join([old, new], Pool(old.samples + new.samples))


class Summed(Pooled):
    """An extension whose value is a sum over samples."""

    def _join(self, parts: Sequence[Result], pool: Pool) -> Result:
        return Result(pool.sum(functools.reduce(torch.add, [widened(part.value) for part in parts])), pool.samples)


class PerSample(Extension):
    """An extension with one value for each sample, on axis 0."""

    separates_samples = _counts_samples = _concatenates = True

    def merge(self, old: Result, new: Result) -> Result:
        # The earlier rows are rounded already. Widening them all again is worth it only to check the range.
        rows = new.value if narrows_range(new.value.dtype, old.value.dtype) else new.value.to(old.value.dtype)
        return Result(torch.cat([old.value, rows]), old.samples + new.samples)


class Sampled(Extension):
    """An extension that estimates its value from random draws."""

    _draws: SampledRoot

    def get_num_mc_samples(self) -> int:
        """``mc_samples``, under BackPACK's name."""
        return self._draws.mc_samples


def plus(previous: Tensor | None, value: Tensor) -> Tensor:
    """``previous + value``, or ``value`` if ``previous`` is None."""
    return value if previous is None else previous + value


def require_copies(extension: Extension, objective: Objective, copies: int, cheaper: str) -> None:
    """Refuse a result that holds ``copies`` tensors of each parameter's size, if it cannot fit."""
    what = f"{type(extension).__name__}, with {copies:,} values for each entry of the parameters,"
    entries = {parameter: copies * parameter.numel() for parameter in objective.parameters.values()}
    require_entries(entries, what, f"Ask for {cheaper} instead, or use a smaller batch.")
