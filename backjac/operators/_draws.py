"""The `kind` of an operator: what goes backward from the outputs, and the diagonal that this gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from backjac import extensions
from backjac._checks import check_choice
from backjac._messages import warn_of_passes
from backjac.engine import ExactRoot, Gradient, Likelihood, Objective, SampledRoot, Seed
from backjac.extensions.base import Extension


class ExactDiagonal(extensions.DiagGGNExact):
    """Its warning names what an operator offers instead."""

    def check(self, objective: Objective, columns: int) -> None:
        remedy = 'Diagonal(kind="sampled") estimates it from one, and trace(samples=) its sum from a few'
        warn_of_passes("The exact diagonal", columns, remedy)


class Draws:
    """The arguments that say what goes backward from the outputs. While it lives, forward passes keep what it needs."""

    def __init__(
        self,
        kind: str,
        kinds: Sequence[str],
        mc_samples: int,
        generator: torch.Generator | None,
        likelihood: Likelihood | None,
    ) -> None:
        check_choice("kind", kind, kinds)
        self.kind = kind
        self.mc_samples = mc_samples
        self._root = SampledRoot(mc_samples, generator, likelihood)
        if kind not in ("sampled", "hutchinson") and (mc_samples != 1 or generator is not None):
            raise ValueError(
                f'kind="{kind}" draws nothing, so mc_samples and generator have no effect. Pass kind="sampled".'
            )
        if kind not in ("sampled", "ggn") and likelihood is not None:
            raise ValueError(
                f'kind="{kind}" comes from the loss alone, so likelihood has no effect. Pass kind="sampled".'
            )

    def seed(self, generator: torch.Generator) -> Seed:
        """For one batch."""
        if self.kind == "sampled":
            return SampledRoot(self.mc_samples, generator, self._root.likelihood)
        return Gradient() if self.kind == "empirical" else ExactRoot(self._root.likelihood)

    def seeding(self, extension: Extension) -> Callable[[torch.Generator], Extension]:
        """Gives this extension, with one batch's `seed`."""

        def seeded(generator: torch.Generator) -> Extension:
            extension.seed = self.seed(generator)
            return extension

        return seeded

    def diagonal(self, generator: torch.Generator) -> Extension:
        """One batch's diagonal of this kind."""
        if self.kind == "hessian":
            return extensions.DiagHessian()
        if self.kind == "hutchinson":
            return extensions.DiagHessianMC(self.mc_samples, generator)
        if self.kind == "empirical":
            return extensions.SumGradSquared()
        return self.seeding(extensions.DiagGGNMC() if self.kind == "sampled" else ExactDiagonal())(generator)
