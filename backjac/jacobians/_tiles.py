"""A batch whose forward pass runs one tile of samples at a time, as often as needed, and the same each time."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac._memory import working_bytes
from backjac._random import RandomState
from backjac._trees import tensors_in
from backjac.blocks import Block
from backjac.engine import SampleJacobian
from backjac.errors import BatchError, CoupledSamplesError
from backjac.jacobians._checks import require_batch
from backjac.jacobians._columns import Entries, Outputs, Sweeps
from backjac.jacobians._forward import ModelCall
from backjac.model import Rows, with_rows

_SMALL_BATCH = 64  #: up to this many small samples run at once even before their needs are known


class Tile(NamedTuple):
    """The forward pass of some samples."""

    rows: slice
    output: Tensor
    chosen: Entries
    jacobian: SampleJacobian

    def blocks(self, columns: slice) -> Iterator[tuple[str, Block]]:
        return self.jacobian.blocks([self.chosen.basis(columns)])


class Tiles:
    """Runs ``call`` on tiles of its samples, and caches the last tile that ran.

    Attributes:
        samples: The number of rows of the first tensor in x, or of the output once `pilot` has set `is_whole`.
        is_regrouped: Whether the samples have proved to be other than those rows, as graphs and bags are.
        is_whole: Whether the batch must run in one piece, since its samples may be other than those rows.
    """

    def __init__(self, call: ModelCall, parameters: Mapping[str, Tensor], outputs: Outputs, sweeps: Sweeps) -> None:
        self.call, self._parameters, self._outputs, self._sweeps = call, parameters, outputs, sweeps
        self._axis, self._tensors = call.axes[0], with_rows(call.x) or tensors_in(call.x)
        self.samples, self.is_whole, self.is_regrouped = 0, not self._tensors, False
        if self._tensors:
            require_batch(self._tensors[0], "The input", self._axis)
            self.samples = self._tensors[0].shape[self._axis]
            self._tensors += tensors_in((call.args, call.kwargs))
        self._last: Tile | None = None
        self._shape: torch.Size | None = None
        self._states: dict[tuple[int, int], RandomState] = {}
        self._is_random = False

    @property
    def rows(self) -> Rows:
        return Rows(self.samples, self._axis)

    def cut(self, size: int) -> list[slice]:
        """Slices of about ``size`` samples, and at least two, since one alone would hide that samples are coupled."""
        count = 1 if self.is_whole else max(1, min(-(-self.samples // size), self.samples // 2))
        return [slice(*ends) for ends in itertools.pairwise(self.samples * i // count for i in range(count + 1))]

    def pilot(self, size: int | None) -> Tile:
        """Run a first tile, to learn the sizes and set `is_whole`. If possible, it is one that is needed anyway."""
        rows = everything = slice(0, self.samples)
        self.is_whole = self.is_whole or any(map(self._may_group_rows, self._tensors[1:]))
        if not self.is_whole:
            x = self._tensors[0]
            is_small = x.is_floating_point() and 16 * x.numel() * x.element_size() <= working_bytes(x.device)
            rows = self.cut(size or (_SMALL_BATCH if is_small and self.samples <= _SMALL_BATCH else 2))[0]
        tile, is_stated = self._made(rows)
        if self.is_whole or is_stated or len(tile.output) < rows.stop:
            tile = tile if rows == everything else self._made(everything)[0]
            self.is_whole = True
            self.is_regrouped = len(tile.output) != self.samples
            self.samples = len(tile.output)
            tile = tile._replace(rows=slice(0, self.samples))
        return self._kept(tile)

    def run(self, rows: slice) -> Tile:
        if self._last is not None and self._last.rows == rows:
            return self._last
        self._last = None
        return self._kept(self._made(rows)[0])

    def _may_group_rows(self, tensor: Tensor) -> bool:
        """Whether an argument looks like edges, offsets or each node's graph index, which a cut would spoil."""
        x, is_integer = self._tensors[0], not (tensor.is_floating_point() or tensor.dtype == torch.bool)
        if x.dim() > 2 or tensor.is_meta or not tensor.dim() or not tensor.numel():
            return False
        if not is_integer or tensor.layout != torch.strided:
            return tensor.layout != torch.strided
        if self.rows.axis_of(tensor) is None:
            return not (x.dim() == 2 and tensor.shape[-1] == tensor.numel() == x.shape[1 - self._axis % 2])  # positions
        return tensor.dim() == 1 and bool(tensor[0] == 0) and bool((tensor.diff() >= 0).all())

    def _made(self, rows: slice) -> tuple[Tile, bool]:
        """Run the model on ``rows``. Returns the tile, and whether `per_sample` stated its samples."""
        call = self.call if rows == slice(0, self.samples) else self._part(range(rows.start, rows.stop))
        with self._in_tile(rows), call.made(call.x) as forward, self._sweeps.running():
            jacobian = forward.jacobian(self._parameters, self._sweeps)
            return Tile(rows, forward.output, Entries(forward.output, True, self._outputs), jacobian), forward.is_stated

    def _kept(self, tile: Tile) -> Tile:
        self._check_shape(tile.output, tile.rows.stop - tile.rows.start)
        self._last = tile
        return tile

    def check_cut(self, rows: slice) -> None:
        """Raise if a sample's output changes with its company or its place, even by a path that autograd cannot see.

        Both ends of the tile are tried, since a recurrence over the batch would spare one of them. The samples keep
        their order, which a model for sequences sorted by length insists on.
        """
        outputs = self.run(rows).output.detach()
        first = self._output_of([rows.start] + [self.samples - 1] * (len(outputs) - 1), rows)[0]
        last = self._output_of([rows.stop - 1] * len(outputs), rows)
        places = last[-1:] if self._is_random else last  # each place has its own dropout mask
        if _differs(first, outputs[0]) or any(_differs(found, outputs[-1]) for found in places):
            raise CoupledSamplesError(
                "A sample's output changes with the other samples in its tile, with its place there, or from run to "
                "run, so the tiles would not add up to one kernel. Run all samples at once, with "
                f"tile_size={self.samples}. To keep tiles, remove operations across the batch, name the samples' axis "
                "with batch_dim=, pass what belongs to the samples as an argument, bind what they share with "
                "functools.partial, and draw from PyTorch's default generator."
            )

    def _check_shape(self, output: Tensor, count: int) -> None:
        if len(output) != count:
            raise BatchError(
                f"{count} samples went into the model, but {len(output)} came out. Say on which axes the input and "
                "the output have them, with batch_dim=."
            )
        self._shape = output.shape[1:] if self._shape is None else self._shape
        if output.shape[1:] != self._shape:
            raise BatchError(
                f"A sample's output has the shape {list(self._shape)} in one tile, but {list(output.shape[1:])} in "
                f"another. Pad it to a fixed size, or run all samples at once, with tile_size={self.samples}."
            )

    def _output_of(self, samples: list[int], rows: slice) -> Tensor:
        """The model's output for ``samples``, run with the random state of the tile ``rows``."""
        with self._in_tile(rows):
            return self._part(samples).output().detach()

    def _part(self, samples: Sequence[int]) -> ModelCall:
        call = self.call
        take = functools.partial(self.rows.take, rows=samples, whole=set(self._parameters.values()))

        def each_of(arguments: Any) -> Any:
            if isinstance(arguments, dict):
                return {key: take(argument) for key, argument in arguments.items()}
            return type(arguments)(map(take, arguments))

        with torch.inference_mode(False), torch.enable_grad():  # a view under no_grad would hide its rows
            x = each_of(call.x) if type(call.x) in (tuple, list, dict) else take(call.x)
            return replace(call, x=x, args=each_of(call.args), kwargs=each_of(call.kwargs))

    @contextlib.contextmanager
    def _in_tile(self, rows: slice) -> Iterator[None]:
        """A context for running the tile ``rows``, which draws the same random numbers, as for dropout, each time."""
        now = RandomState(parameter.device for parameter in self._parameters.values())
        first = self._states.setdefault((rows.start, rows.stop), now)
        now.restore()
        with contextlib.nullcontext() if first is now else first.borrowed():
            try:
                yield
            except (RuntimeError, IndexError) as error:
                is_cut = rows != slice(0, self.samples) and len(self._tensors) > 1
                if not is_cut or type(error) not in (RuntimeError, IndexError):
                    raise
                raise BatchError(
                    f"The model fails on a part of the batch, for which each argument with {self.samples} rows was "
                    "cut; its error is shown above. If all samples share one of those arguments, bind it to the model "
                    f"with functools.partial, or run all samples at once, with tile_size={self.samples}."
                ) from error
            self._is_random |= not first.is_current()


def _differs(found: Tensor, expected: Tensor) -> bool:
    """Whether the tensors differ in shape, or by more than rounding. Any model may round to float32 inside."""
    if found.shape != expected.shape or not expected.numel() or expected.is_meta:
        return found.shape != expected.shape
    slack = max(torch.finfo(expected.dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
    return bool((found - expected).abs().max() > slack * expected.abs().max())
