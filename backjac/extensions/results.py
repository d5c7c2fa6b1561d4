"""The results of a batch, as one value."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac.engine import ForwardPass, Objective, Results, forward_pass
from backjac.extensions.base import Extension, Pool, Result


class BatchResults(NamedTuple):
    """The results of some extensions for one batch of samples.

    Attributes:
        parameters: The parameters that the batch's loss was differentiated by.
        samples: The number of samples in this process.
        values: The results by attribute and parameter. They are unrounded, unless they were read back from a parameter.
        forward_passes: Where the samples came from, with one entry for each backward pass.
        counted: The `count_of_mean`, for joining a batch of one pass with those of other ranks.
    """

    extensions: Sequence[Extension]
    parameters: Collection[Tensor]
    samples: int
    values: dict[str, dict[Tensor, Result]]
    forward_passes: Sequence[ForwardPass]
    counted: float | Tensor = math.nan

    @classmethod
    def of_pass(
        cls, objective: Objective, samples: int, extensions: Sequence[Extension], found: Sequence[Results]
    ) -> BatchResults:
        """The results of one backward pass, from what each extension's ``finish`` returned."""
        values = {e.attribute: _results(e, each, samples) for e, each in zip(extensions, found)}
        return cls(extensions, objective.parameters.values(), samples, values, [forward_pass(objective)])

    def scaled(self, factor: float) -> BatchResults:
        """The results for ``factor`` times the loss. Every extension must have a ``degree``."""
        values = {
            e.attribute: {p: e._scaled(result, factor) for p, result in self.values[e.attribute].items()}
            for e in self.extensions
        }
        return self._replace(values=values)

    def pooled(self, pool: Pool) -> BatchResults:
        """The results for the batches of all processes as one batch."""
        values = {
            e.attribute: {p: e._join([result], pool) for p, result in self.values[e.attribute].items()}
            for e in self.extensions
        }
        return self._replace(values=values)

    def joined(self, later: BatchResults, objective: Objective) -> BatchResults:
        """The results for both batches as one. It has the extensions of ``later``, whose loss is ``objective``."""
        parameters = dict.fromkeys([*later.parameters, *self.parameters])
        values = {}
        for extension in later.extensions:
            old, new = (each._completed(extension, parameters, objective) for each in (self, later))
            values[extension.attribute] = old | {
                p: extension.merge(old[p], r) if p in old else r for p, r in new.items()
            }
        passes = [*self.forward_passes, *later.forward_passes]
        return BatchResults(later.extensions, parameters, self.samples + later.samples, values, passes)

    def _completed(
        self, extension: Extension, parameters: Collection[Tensor], objective: Objective
    ) -> dict[Tensor, Result]:
        """The extension's results. If it counts samples, ``parameters`` that this batch did not use get zeros."""
        own = self.values.get(extension.attribute, {})
        if not (own and extension._counts_samples) or len(parameters) == len(self.parameters):
            return own
        present = set(self.parameters)
        zeros = extension._zeros([p for p in parameters if p not in present], self.samples, objective)
        return own | _results(extension, zeros, self.samples)


def _results(extension: Extension, found: Results, samples: int) -> dict[Tensor, Result]:
    return {p: value if type(value) is Result else extension.result(p, value, samples) for p, value in found.items()}
