"""Measuring owners across a linear map that no rule describes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from backjac._torch import Layout
from backjac.engine.ops import Stacks
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, compressed, measured
from backjac.errors import NonFiniteError


@torch.no_grad()
def probe(
    linear: Callable[[Stacks], Stacks], known: Mapping[int, tuple[SampleIndex, Layout]], where: Callable[[], str]
) -> dict[int, SampleIndex | None]:
    """The owners of each result of ``linear``, given those of its arguments; None if an entry has several.

    For each bit of the sample index, two random columns go through the map: one for the samples that have the bit,
    one for the others. Which of them reaches an entry spells its owner, and both reaching it means several owners.
    Only zero is told from non-zero, so no tolerance enters. The answer holds for this forward pass alone.
    """
    samples = next(iter(known.values()))[0].samples
    generator = torch.Generator().manual_seed(0)
    arguments = {
        key: (owners.each(layout.shape, layout.device), layout.noise(generator))
        for key, (owners, layout) in known.items()
    }
    owner: Stacks = {}
    reached: Stacks = {}
    several: Stacks = {}
    spoilt: Stacks = {}
    for bit in range((samples - 1).bit_length()):
        columns = {
            key: noise * torch.stack([(ids >> bit & 1 == side) & (ids != NOBODY) for side in (0, 1)])
            for key, (ids, noise) in arguments.items()
        }
        for key, stack in linear(columns).items():
            finite = stack.isfinite().all(0)
            without, with_bit = (stack != 0) & finite
            owner[key] = owner.get(key, 0) + (with_bit.long() << bit)
            reached[key] = reached.get(key, False) | without | with_bit
            several[key] = several.get(key, False) | (without & with_bit).any()
            spoilt[key] = spoilt.get(key, False) | ~finite
    results: dict[int, SampleIndex | None] = {}
    for key in owner:
        ids = owner[key].masked_fill(~reached[key] | spoilt[key], NOBODY)
        results[key] = None if several[key] else measured(ids, samples)
        if not several[key] and spoilt[key].any():
            # Zero times NaN is NaN in both columns. Such entries have an owner only as part of a regular pattern.
            results[key] = pattern = compressed(ids, samples)
            if pattern.ids is not None or not reached[key].any():
                raise non_finite(where())
    return results


def non_finite(where: str) -> NonFiniteError:
    return NonFiniteError(
        f"A NaN or an infinity has reached {where}. There it cannot be kept from spreading to the other samples. Drop "
        "or repair the samples that are not finite."
    )
