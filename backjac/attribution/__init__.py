"""Training data attribution: which samples a model's loss on a query goes back to."""

from backjac.attribution.index import GradientIndex
from backjac.attribution.scores import influence, self_influence

__all__ = ["GradientIndex", "influence", "self_influence"]
