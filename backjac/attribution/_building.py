"""Filling an index's folder: begin it or find it begun with the same recipe, and write the shards that it lacks."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import filelock
import torch
from torch import Tensor

from backjac._fingerprint import digest
from backjac._trees import tensors_in
from backjac.attribution import _files
from backjac.attribution._batches import Losses
from backjac.attribution._files import CURVATURE, MANIFEST, SKETCH, Manifest, Shard, as_hex, hashed
from backjac.attribution._inverse import BlockInverse
from backjac.attribution._order import Share, in_fixed_order, peeked
from backjac.attribution._sketch import Sketch, default_damping
from backjac.engine import without_autocast
from backjac.errors import BatchError, NonFiniteError
from backjac.model import Data, collated
from backjac.operators._arguments import Damping, dampings_of
from backjac.operators.stored import Stored

Curvature = Stored | Literal["auto"] | None

_SHARD_BYTES = 8 << 20
_SHARD_NAMES = "*-" + "[0-9]" * 6 + ".safetensors"
_GROWTH = 8  #: a shard is written once it has this part of the samples before it, so a killed build loses little
_FITTED_SAMPLES, _FITTED_TOKENS = 512, 8192  #: the default curvature is measured on about so many, whichever is less
_PATIENCE = 10  #: seconds to wait for the lock, which the workers of a killed build's loader hold until they notice


def build(folder: Path, losses: Losses, train: Data, curvature: Curvature, damping: Damping | None, size: int) -> None:
    """Write the index of ``train`` into ``folder``, or finish one that was begun. All ranks must call it."""
    with losses.ranks.together():
        first, batches = peeked(in_fixed_order(train, "train", losses))
        samples = 0 if first is None else _samples_in(first, losses)
    if not any(losses.ranks.gather(samples)):
        raise BatchError("train holds no sample. Pass at least one.")
    share = Share.of(train, losses.ranks)
    if share.step == 1:
        batches = _own_part(batches, first, losses)
    recipe = _recipe(losses, curvature, damping, size)
    with _locked(folder, losses):
        if not any(losses.ranks.gather((folder / MANIFEST).exists())):
            if isinstance(curvature, str):
                sample, batches = _spread(batches, losses)
                curvature = losses.kronecker(sample)
                curvature._decompose(is_damped=damping is None)
            _begin(folder, losses, recipe, curvature, damping, share.step)
        with losses.ranks.together():
            manifest = _files.read_manifest(folder)
            _require_same(folder, manifest, recipe | {"step": share.step})
            shards = list(_Writer(folder, manifest, losses, share).shards(losses.shown(batches, "Indexing")))
        starts, listed = share.starts(sum(shard["samples"] for shard in shards)), []
        for start, own in zip(starts, losses.ranks.gather(shards)):
            for shard in own:
                listed.append({**shard, "start": start})
                start += share.step * shard["samples"]
        with losses.ranks.together():
            if losses.ranks.rank == 0 and listed != manifest["shards"]:
                _files.write_manifest(folder, manifest | {"shards": listed})


def weights_of(losses: Losses) -> str:
    """A digest of the model's whole state, frozen or not. A function shows its modules only once it has run."""
    modules = losses.model.modules() if losses.model.module is None else [losses.model.module]
    state = [tensor for module in modules for tensor in tensors_in(module.state_dict(keep_vars=True))]
    return digest(dict.fromkeys([*losses.tensors, *state]))


def _samples_in(data: Any, losses: Losses) -> int:
    """The number of samples in a batch. This runs the model, so refusals come before anything is written."""
    with losses.on(data) as batch:
        return batch.samples


def _own_part(batches: Iterable[Any], first: Any, losses: Losses) -> Iterable[Any]:
    """This rank's batches: a contiguous part if all ranks were given the same data, and otherwise all that it has."""
    ranks = losses.ranks

    def is_common(value: Any) -> bool:
        return len(set(ranks.gather(value))) == 1

    if ranks.size == 1 or not is_common(as_hex(hashed([first]))):
        return batches
    if any(ranks.gather(isinstance(batches, Iterator))):
        raise ValueError("All ranks start with the same batch. Give each an iterator over its own part, or all a list.")
    counter = itertools.count()
    if not is_common(as_hex(hashed(batch for batch, _ in zip(losses.shown(batches, "Reading the data"), counter)))):
        return batches
    count = next(counter)
    return itertools.islice(batches, count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)


def _spread(batches: Iterable[Any], losses: Losses) -> tuple[list[Any], Iterable[Any]]:
    """Return batches for the default curvature, spread over the data if its length is known, and all the batches."""

    def load(batch: Any) -> float:
        tensors = [tensor for tensor in tensors_in(collated(batch, losses.model)) if tensor.dim()]
        tokens = max((each.numel() for each in tensors if each.dtype in (torch.int32, torch.int64)), default=0)
        return max((tensors[0].size(0) if tensors else 1) / _FITTED_SAMPLES, tokens / _FITTED_TOKENS)

    is_stream = isinstance(batches, Iterator) or not operator.length_hint(batches)
    kept, loads, step = list[Any](), list[float](), 1
    for number, batch in enumerate(batches if is_stream else losses.shown(batches, "Reading the data")):
        if number % step == 0:
            kept, loads = [*kept, batch], [*loads, load(batch)]
            if sum(loads) * losses.ranks.size > 1.5:
                if is_stream:
                    break
                if len(kept) > 1:
                    kept, loads, step = kept[::2], loads[::2], 2 * step
    return kept, itertools.chain(iter(kept), batches) if isinstance(batches, Iterator) else batches


def _recipe(losses: Losses, curvature: Curvature, damping: Damping | None, size: int) -> dict[str, Any]:
    """What a build must be given again to go on, beside its data and its loss."""
    kind: Any = curvature
    if isinstance(curvature, Stored):
        kind = digest(tensors_in(_files.curvature_tensors(curvature._decomposed())))
    return {
        "weights": weights_of(losses),
        "parameters": [[name, list(parameter.shape)] for name, parameter in losses.parameters.items()],
        "size": size,
        "curvature": kind,
        "damping": None if damping is None else dampings_of(damping, len(losses.tensors)),
        "ranks": losses.ranks.size,
    }


def _require_same(folder: Path, manifest: Manifest, recipe: dict[str, Any]) -> None:
    stored = manifest["recipe"] | {"step": manifest["step"]}
    if manifest["shards"] is None and recipe["curvature"] == "auto" and stored["curvature"]:
        stored["curvature"] = "auto"  # One that was drawn at random may be gone, but the folder has it.
    causes = {
        "parameters": "other parameters",
        "weights": "other weights",
        "size": f"size={stored['size']}",
        "curvature": "another curvature (to go on with the one that an unfinished index has stored, leave it out)",
        "damping": "another damping",
        "ranks": f"{stored['ranks']} rank(s)",
        "step": "another sampler",
    }
    if cause := next((cause for key, cause in causes.items() if stored[key] != recipe[key]), None):
        raise _mismatch(folder, cause)


def _mismatch(folder: Path, cause: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} holds an index that was built with {cause}, and build never overwrites one. Pass the same as "
        "before to go on with it, use GradientIndex.open if it is finished, or choose another folder."
    )


@contextlib.contextmanager
def _locked(folder: Path, losses: Losses) -> Iterator[None]:
    """Lock the folder against other builds for the block. The lock ends with the process, however that ends.

    An index that lacks nothing is only read, so it needs no lock, and its folder may be read-only.
    """
    with contextlib.ExitStack() as stack:
        with losses.ranks.together():
            names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
            others = sorted(name for name in names - {SKETCH, CURVATURE, "lost+found"} if not name.startswith("."))
            shards = _files.read_manifest(folder)["shards"] if MANIFEST in names else None
            if MANIFEST not in names and (others or folder.is_file()):
                found = f"holds {others[0]}, and no {MANIFEST}" if others else "is a file"
                raise FileExistsError(f"{folder} {found}. Choose a folder that is new or empty.")
            is_complete = shards and all(shard["file"] in names for shard in shards)
            if losses.ranks.rank == 0 and not is_complete:
                lock = filelock.FileLock(folder / ".lock")
                with _files.writing(folder), contextlib.suppress(filelock.Timeout):
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(lock.acquire(_PATIENCE))
                if not lock.is_locked:
                    raise FileExistsError(
                        f"Another process is building in {folder}. Wait for it. Ranks that should build together "
                        "must call torch.distributed.init_process_group first."
                    )
        yield


def _begin(
    folder: Path, losses: Losses, recipe: dict[str, Any], curvature: Stored | None, damping: Damping | None, step: int
) -> None:
    """Write the sketch, the curvature and then the manifest. Until that exists, the others may be written again."""
    if curvature is not None and damping is None:
        damping = default_damping(curvature, recipe["size"])
    inverse = BlockInverse(curvature, damping, losses)
    tensors = _files.curvature_tensors(inverse.products.values())
    with losses.ranks.together():
        if losses.ranks.rank == 0:
            sketch = Sketch.drawn(inverse, recipe["size"])
            files = {SKETCH: _files.write_sketch(folder, sketch)}
            if curvature is not None:
                files[CURVATURE] = _files.write_tensors(folder / CURVATURE, tensors)
            found = {"size": sketch.size, "dampings": list(inverse.dampings.values()), "step": step, "files": files}
            _files.write_manifest(folder, {"recipe": recipe, **found, "shards": None})


class _Writer:
    """Writes one rank's shards."""

    def __init__(self, folder: Path, manifest: Manifest, losses: Losses, share: Share) -> None:
        self._folder, self._manifest, self._losses, self._limit = folder, manifest, losses, share.limit
        self._sketch, self._prefix = _files.read_sketch(folder, manifest), f"{losses.ranks.rank:05}-"
        self._listed = {shard["file"]: shard for shard in manifest["shards"] or ()}
        self._done, self._knows_the_loss = 0, not losses.checks

    def shards(self, source: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Write the missing shards, and yield each shard's manifest entry. Existing ones are compared with the data."""
        batches = iter(source)
        for number in itertools.count():
            path = self._folder / f"{self._prefix}{number:06}.safetensors"
            if (first := next(batches, None)) is None:
                names = *self._listed, *(other.name for other in self._folder.glob(_SHARD_NAMES))
                if any(name.startswith(self._prefix) and name >= path.name for name in names):
                    raise _mismatch(self._folder, "more data")
                return
            remaining = itertools.chain([first], batches)
            shard = self._found(path, first, remaining) if path.exists() else self._made(path, remaining)
            self._done += len(shard.norms)
            hashes = {"data": as_hex(shard.data), "seal": as_hex(shard.seal)}
            yield {"file": path.name, "samples": len(shard.norms), **hashes}

    def _found(self, path: Path, first: Any, batches: Iterator[Any]) -> Shard:
        shard = Shard.read(path, self._manifest, self._listed.get(path.name, {}).get("seal"))
        is_same = torch.equal(hashed(itertools.islice(batches, int(shard.batches))), shard.data)
        if not is_same and (self._losses.checks or self._listed):
            raise _mismatch(self._folder, f"other data, another order or other batches, from sample {self._done} on")
        if not self._knows_the_loss:
            vectors = self._vectors(first, self._done)
            if not are_alike(vectors, shard.vectors(slice(len(vectors))), self._losses):
                raise _mismatch(self._folder, "another loss, or a model that computes something else")
            self._knows_the_loss = bool(vectors.any())
        return shard

    def _made(self, path: Path, batches: Iterator[Any]) -> Shard:
        parts: list[tuple[Tensor, Tensor]] = []

        def taken() -> Iterator[Any]:
            count = 0
            for data in batches:
                yield data
                parts.append(self._packed(self._vectors(data, self._done + count)))
                count += len(parts[-1][1])
                if count * _GROWTH >= self._done or count * self._sketch.size * parts[-1][0].itemsize >= _SHARD_BYTES:
                    return

        data = hashed(taken())  # in one pass, so that no batch is kept
        if self._listed and self._listed.get(path.name, {}).get("data") != as_hex(data):
            raise _mismatch(self._folder, "other data")
        with without_autocast():
            return Shard.written(path, self._manifest, *map(torch.cat, zip(*parts)), torch.tensor(len(parts)), data)

    def _vectors(self, data: Any, start: int) -> Tensor:
        with self._losses.on(data) as batch:
            vectors = self._sketch.of(batch, self._losses.tensors)[: self._limit - start].cpu()
        if not (is_finite := vectors.norm(dim=1).isfinite()).all():
            raise NonFiniteError(
                f"The gradient of sample {start + int(is_finite.int().argmin())} in this process's data is NaN or "
                "infinite. Mend or remove that sample, and call build again: it goes on where it stopped."
            )
        return vectors

    def _packed(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Split vectors into directions and norms. Projected directions are noisy anyway, so they take float16."""
        norms = vectors.norm(dim=1, dtype=torch.float64)  # the squares of a well fitted sample underflow
        directions = vectors / norms.masked_fill(norms == 0, 1)[:, None]
        is_exact = self._sketch.size == sum(parameter.numel() for parameter in self._losses.tensors)
        return directions.to(vectors.dtype if is_exact else torch.float16), norms.to(vectors.dtype)


def are_alike(found: Tensor, stored: Tensor, losses: Losses) -> bool:
    """Whether vectors are those of the same samples, up to the rounding of another device or other batches."""
    with losses.precision():
        is_half = torch.is_autocast_enabled(losses.device.type) or any(p.itemsize < 4 for p in losses.tensors)
    tolerance = 0.25 if is_half else 0.01
    return found.shape == stored.shape and bool((found.to(stored) - stored).norm() <= tolerance * stored.norm())
