"""The linear map from a gradient to the few numbers that an index keeps of it.

Each parameter's gradient g, as a matrix, is whitened by the curvature and shortened by random signs on both sides. The
results are laid end to end, and entry i is added to place ``i % size``, as in a count sketch (Charikar et al., 2002).
Inner products of two such vectors are unbiased estimates of those of the whitened gradients.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._trees import map_tensors
from backjac.attribution._batches import Batch
from backjac.attribution._inverse import BlockInverse
from backjac.blocks import Block, linear_maps
from backjac.blocks.algebra import wide_dtype
from backjac.blocks.low_rank import Basis
from backjac.engine import without_autocast
from backjac.operators.stored import Stored

_LEAST_SHARE = 64  #: of the numbers in a vector: a small parameter may hold much of a gradient
_DIRECTIONS_IN_A_PLACE = 4
_BALANCING_ROUNDS = 5


class Map(NamedTuple):
    """``g -> weights * (leftᵀ g right)``, flattened. None is the identity."""

    left: Tensor | None
    right: Tensor | None
    weights: Tensor

    def to(self, device: torch.device) -> Map:
        return Map(*map_tensors(lambda tensor: tensor.to(device), tuple(self)))


class Sketch:
    """A `Map` for each parameter, and the ``size`` that they are folded to.

    Attributes:
        dtype: The dtype of the resulting vectors.
    """

    def __init__(self, maps: list[Map], size: int) -> None:
        self.maps, self.size = maps, min(size, sum(len(each.weights) for each in maps))
        self.dtype = torch.float64 if any(each.weights.dtype == torch.float64 for each in maps) else torch.float32

    @classmethod
    @torch.no_grad()
    @without_autocast()
    def drawn(cls, inverse: BlockInverse, size: int) -> Sketch:
        """Draw a sketch from a fixed seed. It is exact if all parameters together have at most ``size`` entries."""
        generator, total = torch.Generator().manual_seed(0), sum(p.numel() for p in inverse.dampings)
        shares = {p: max(_LEAST_SHARE, size * p.numel() / total) for p in inverse.dampings}
        return cls([_drawn(inverse, parameter, share, generator) for parameter, share in shares.items()], size)

    def of(self, batch: Batch, parameters: list[Tensor]) -> Tensor:
        """The sketches of the samples' own gradients, ``[N, size]``."""
        total = parameters[0].new_zeros(batch.samples, self.size, dtype=self.dtype)
        self.maps = [each.to(parameter.device) for each, parameter in zip(self.maps, parameters)]
        starts = itertools.accumulate((len(each.weights) for each in self.maps), initial=0)
        places = {parameter: (each, start % self.size) for parameter, each, start in zip(parameters, self.maps, starts)}

        def add(parameter: Tensor, block: Block) -> Tensor:
            (left, right, weights), start = places[parameter]
            values = linear_maps.mapped_values(block, left, right)[0].to(weights).mul_(weights)
            padded = F.pad(values, (start, -(start + len(weights)) % self.size))
            return total.add_(padded.view(len(total), -1, self.size).sum(1).to(total))

        batch.each(add)
        return batch.scaled(total, 0)


def default_damping(curvature: Stored, size: int) -> Tensor:
    """The curvature's default damping, raised until whitened gradients spread over a few times ``size`` directions.

    The noise of a projection grows with their number, ``Σ λ / (λ + damping)``. Whitening all the millions that a large
    model has would drown the inner products. So would the part of a query in the null space of a block of low rank,
    which is why a block's damping is at least a tenth of the mean of its eigenvalues that are not zero.
    """
    damping, spectra = curvature.relative_damping(), curvature._spectra("build")
    if curvature.shape[0] <= size:  # nothing is projected
        return damping
    least = damping / damping.new_tensor([float((spectrum > 0).float().mean()) or 1.0 for spectrum in spectra])
    while True:
        directions = sum(float((spectrum / (spectrum + d)).sum()) for spectrum, d in zip(spectra, damping.tolist()))
        if not directions > _DIRECTIONS_IN_A_PLACE * size:
            return damping.maximum(least)
        damping = damping * 1.1 * directions / (_DIRECTIONS_IN_A_PLACE * size)


def _drawn(inverse: BlockInverse, parameter: Tensor, share: float, generator: torch.Generator) -> Map:
    """The map for a parameter that has about ``share`` of the vector's places to itself."""
    damping, bases = inverse.dampings[parameter], list[Basis | None]((None, None))
    shape = (parameter.shape[:1].numel(), parameter.shape[1:].numel())
    if (product := inverse.products.get(parameter)) is None:
        spectrum = parameter.new_ones((), dtype=wide_dtype(parameter.dtype)).expand(shape)
    elif len(product.sizes) == 1 and product.bases[0] is None:
        spectrum = product.eigenvalues().view(shape)
    else:
        spectrum, bases = torch.atleast_2d(product.eigenvalues()), [None, *product.bases][-2:]
    if (spectrum + damping <= 0).any():
        raise ValueError("The damped curvature is indefinite, so it cannot whiten gradients. Pass a larger damping.")

    def signs(*shape: int) -> Tensor:
        return (2 * torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu") - 1).to(spectrum)

    # A thin matrix needs more of its long side, and unless that has to be rotated, folding alone is cheaper.
    thin = share / max(1, min(spectrum.shape))
    width = math.ceil(linear_maps.OVERSAMPLING * max(share**0.5, thin))
    keeps = [size <= width or (basis is None and thin > share**0.5) for size, basis in zip(spectrum.shape, bases)]
    sides = [None if basis is None or not keep else basis.to_dense() for basis, keep in zip(bases, keeps)]
    if all(keeps):
        return Map(sides[0], sides[1], (spectrum + damping).rsqrt().flatten() * signs(spectrum.numel()))
    scales = _whitening(spectrum, damping)
    for axis, basis in enumerate(bases):
        if not keeps[axis]:
            side = scales[axis][:, None] * signs(len(scales[axis]), width)
            sides[axis] = side if basis is None else basis @ side
            scales[axis] = side.new_full((width,), width**-0.5)
    weights = torch.outer(*scales).flatten()
    return Map(sides[0], sides[1], weights * signs(len(weights)))


def _whitening(spectrum: Tensor, damping: float) -> list[Tensor]:
    """Two vectors whose outer product stands in for ``(spectrum + damping)^(-1/2)``, so that each side has its own.

    They leave each row and each column of a gradient the variance that exact whitening would (Sinkhorn, 1964).
    """
    scale = spectrum.abs().mean() + damping
    variances = (spectrum / scale).clamp_(min=0).add_(1e-6)  # rows of zeros get the weight of the damping
    whitened = variances / (variances + damping / scale)
    targets, columns = (whitened.sum(1), whitened.sum(0)), variances.new_ones(variances.shape[1])
    for _ in range(_BALANCING_ROUNDS):
        rows = targets[0] / (variances @ columns)
        columns = targets[1] / (rows @ variances)
    return [(rows / scale).sqrt(), columns.sqrt()]
