"""Restricting an extension to some of the samples."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from backjac._messages import shown
from backjac.blocks import Block, Moment
from backjac.engine import Objective
from backjac.errors import SubsamplingError, UnsupportedError
from backjac.extensions.base import Extension


class Subsampled(Extension):
    """An extension that ``subsampling`` can restrict to some samples: by indices, in the order wanted, or by a mask."""

    subsampling: list[int] | None = None
    _mask_length: int | None = None

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        if subsampling is None:
            return
        given = _plain(subsampling)
        entries: list[Any] = [_plain(each) for each in given] if isinstance(given, Iterable) else [None]
        if all(isinstance(each, bool) for each in entries):
            self.subsampling = [index for index, each in enumerate(entries) if each]
            self._mask_length = len(entries)
        elif all(hasattr(each, "__index__") and not isinstance(each, bool) for each in entries):
            self.subsampling = [operator.index(each) for each in entries]
        else:
            raise TypeError(
                f"subsampling must be a list of indices or a mask of booleans, but got {shown(subsampling)}."
            )
        if not self.subsampling:
            raise SubsamplingError("subsampling is empty: it selects no sample. Pass None for all samples.")
        self.separates_samples = True
        self.moments = Moment.NONE  # they would be those of all samples

    @property
    def _pure_settings(self) -> Hashable:
        return tuple(self.subsampling or ())

    def get_subsampling(self) -> list[int] | None:
        """``subsampling``, under BackPACK's name."""
        return self.subsampling

    def check(self, objective: Objective, columns: int) -> None:
        self._count_selected(objective)

    def check_accumulation(self) -> None:
        if self.subsampling is not None:
            raise UnsupportedError(
                f"With accumulate=True it is unclear which micro-batch the subsampling of {type(self).__name__} refers "
                "to. Leave out either accumulate=True or subsampling=."
            )

    def _count_selected(self, objective: Objective) -> int:
        """The number of samples that are selected. Raises if ``subsampling`` does not fit the batch."""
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

    def _selected(self, block: Block) -> Block:
        if self.subsampling is None:
            return block
        return block.select(torch.tensor(self.subsampling, device=block.device) % block.samples)


def _plain(value: Any) -> Any:
    """A tensor or an array as Python numbers. A column, as ``mask.nonzero()`` gives, counts as a vector."""
    if not hasattr(value, "tolist"):
        return value
    return (value[:, 0] if getattr(value, "shape", ())[1:] == (1,) else value).tolist()
