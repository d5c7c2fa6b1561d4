"""K-FAC's one way to damp: each factor gets a multiple of its own mean eigenvalue added.

Those multiples are the factor's ``dampings``, which `cross_validate` adapts, unless the user has given one damping for
all layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from backjac.optim._base import State
from backjac.optim._sketches import is_sketch
from backjac.optim._tensors import joined


def multiples(state: State, damping: float | None = None) -> list[float]:
    """The damping of each of a layer's factors, as a multiple of that factor's mean eigenvalue.

    Args:
        state: The layer's state. Until its dampings have adapted, the coarser forms of a factor get more.
        damping: If given, a multiple of the whole product's mean eigenvalue. Each factor gets its root: the factored
            damping of Martens and Grosse (2015). A lone factor counts as a product with the number 1.
    """
    if damping is None:
        return state.get("dampings") or [
            0.3 if is_sketch(factor) else 0.1 if factor.dim() == 2 else 1.0 for factor in state["factors"]
        ]
    root = math.sqrt(damping)
    return [root, root] if len(state["factors"]) == 2 else [root + root**2]


def cross_validate(states: Sequence[State], batches: Sequence[Sequence[Tensor]], widening: float) -> None:
    """Adapt each dense factor's damping to how well it predicted the factors of a new batch.

    With P the damped inverse, ``tr(P new) / tr(P old)`` is about 1 if the old factor was right, once both have the same
    trace. It is large if the batch has weight in directions that the old factor took to be flat. The damping seeks a
    ratio of 1.3. It exceeds 0.1 only where a batch has few rows for the factor's size, since it does not help against
    the other cause, a model that has changed.

    Args:
        states: The states of the measured parameters.
        batches: Each one's `Factors.summands` on the new batch.
        widening: How far the bounds have widened. Damping mostly holds back noise, and wide bounds show little of it.
    """
    places, terms, least = [], [], 0.03 / min(widening, 4.0) ** 2
    for state, (counts, *batch) in zip(states, batches):
        if len(state.get("inverses", ())) != 2 or [f.shape for f in state["factors"]] != [f.shape for f in batch]:
            continue
        rows = counts.max()
        for axis, (inverse, old, new) in enumerate(zip(state["inverses"], state["factors"], batch)):
            if inverse.dim() == 2 and not is_sketch(inverse):
                places.append((state, axis))
                terms += [rows, new.trace(), old.trace(), *(inverse.flatten() @ each.flatten() for each in (new, old))]
    for (state, axis), figures in zip(places, joined(terms).view(-1, 5).tolist() if terms else []):
        rows, new_trace, old_trace, new_weight, old_weight = figures
        if all(0 < figure < math.inf for figure in figures):
            ratio = new_weight / old_weight * old_trace / new_trace
            most = min(max(0.3 * len(state["factors"][axis]) / rows, 0.1), 1.0)
            dampings = state["dampings"] = multiples(state)
            dampings[axis] = min(max(dampings[axis] * min(max(ratio / 1.3, 0.5), 2) ** 2, least), most)
