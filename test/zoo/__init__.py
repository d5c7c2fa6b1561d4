"""A zoo of small, ordinary models on which per-sample quantities are well defined.

``CASES["group/what"]()`` builds a fresh, seeded, float64, eval-mode ``Case`` and leaves
the global RNG untouched. ``model(x)`` is one tensor with the batch on axis 0, samples
are independent, and the objective is ``loss(model(x), y)``.
"""

from test.zoo import awkward, axes, functional, graphs, huggingface, layers, losses, parameters, sequences  # noqa: F401 (each adds its cases)
from test.zoo.build import CASES, FLOAT32_INSIDE, Case, Net

#: Further cases, kept apart because PyTorch has no second derivative for some of them.
AWKWARD = {name: CASES.pop(name) for name in list(CASES) if name.startswith("awkward/")}

__all__ = ["AWKWARD", "CASES", "FLOAT32_INSIDE", "Case", "Net"]
