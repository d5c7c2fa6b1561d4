"""The results of a batch, as one value."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac.engine import ForwardPass, Objective, Results, forward_pass
from backjac.extensions.base import Extension, Pool, Result


class BatchResults(NamedTuple):
    """What some extensions found for the same samples.

    Attributes:
        parameters: Those that the batch was differentiated by.
        samples: How many this process has seen.
        values: By attribute and parameter. They are not rounded yet, unless they were read back from a parameter.
        forward_passes: Where the samples came from, with one entry for each backward pass.
    """

    extensions: Sequence[Extension]
    parameters: Collection[Tensor]
    samples: int
    values: dict[str, dict[Tensor, Result]]
    forward_passes: Sequence[ForwardPass]

    @classmethod
    def of_pass(
        cls, objective: Objective, samples: int, extensions: Sequence[Extension], found: Sequence[Results]
    ) -> BatchResults:
        """From what each extension's ``finish`` returned."""
        values = {e.attribute: _results(e, each, samples) for e, each in zip(extensions, found)}
        return cls(extensions, objective.parameters.values(), samples, values, [forward_pass(objective)])

    def scaled(self, factor: float) -> BatchResults:
        """Those of ``factor`` times the loss. Every extension must have a ``degree``."""
        values = {
            e.attribute: {p: e._scaled(result, factor) for p, result in self.values[e.attribute].items()}
            for e in self.extensions
        }
        return self._replace(values=values)

    def pooled(self, pool: Pool) -> BatchResults:
        """Those of all processes' batches as one."""
        values = {
            e.attribute: {p: e._join([result], pool) for p, result in self.values[e.attribute].items()}
            for e in self.extensions
        }
        return self._replace(values=values)

    def joined(self, later: BatchResults, objective: Objective) -> BatchResults:
        """Those of both batches as one, for the extensions of the ``later``, whose loss is ``objective``."""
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
        """The extension's results, with zeros for those of ``parameters`` that sat this batch out, if they count."""
        own = self.values.get(extension.attribute, {})
        if not (own and extension._counts_samples) or len(parameters) == len(self.parameters):
            return own
        present = set(self.parameters)
        zeros = extension._zeros([p for p in parameters if p not in present], self.samples, objective)
        return own | _results(extension, zeros, self.samples)


def _results(extension: Extension, found: Results, samples: int) -> dict[Tensor, Result]:
    return {p: value if type(value) is Result else extension.result(p, value, samples) for p, value in found.items()}
