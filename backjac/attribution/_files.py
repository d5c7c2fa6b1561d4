"""The folder of an index, in format 1; the manual describes it. A file appears whole, or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from backjac._fingerprint import checksums, digest
from backjac._torch import flat_copy
from backjac._trees import instances_in
from backjac.attribution._sketch import Map, Sketch
from backjac.blocks import KroneckerProduct
from backjac.blocks.low_rank import Reflections
from backjac.operators.stored import Stored

FORMAT, VERSION = "backjac.GradientIndex", 1
MANIFEST, SKETCH, CURVATURE = "manifest.json", "sketch.safetensors", "curvature.safetensors"
Manifest = dict[str, Any]
_MEND = "Restore it, or delete it and call build again, which makes what is missing."


def read_manifest(folder: Path) -> Manifest:
    """Read and verify an index's manifest. Its ``shards`` are None if the index is unfinished."""
    if not (path := folder / MANIFEST).is_file():
        if not folder.is_dir():
            raise FileNotFoundError(f"There is no folder {folder}. Make an index with GradientIndex.build.")
        raise ValueError(
            f"{folder} has no {MANIFEST}. If the index is unfinished, call build again. If the file was lost, "
            "restore it, or build the index in an empty folder."
        )
    try:
        manifest = json.loads(path.read_bytes(), object_hook=_with_float_dampings)
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: it is no JSON ({error}). Restore it.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is foreign: it is not the manifest of a {FORMAT}. Pass the folder that build made.")
    if (version := manifest.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version}, and this backjac reads {VERSION}. Upgrade backjac.")
    if manifest.pop("checksum", None) != _checksum_of(manifest):
        raise ValueError(f"{path} is damaged: it does not match its checksum, as after an edit. Restore it.")
    return manifest


def _with_float_dampings(entries: dict[str, Any]) -> dict[str, Any]:
    """Make integer dampings floats again. Many JSON tools save 1.0 as 1, which the checksum must not notice."""
    for key in "damping", "dampings":
        if isinstance(entries.get(key), list):
            entries[key] = [float(each) if isinstance(each, int) else each for each in entries[key]]
    return entries


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **manifest}
    text = json.dumps({**manifest, "checksum": _checksum_of(manifest)})
    _write(folder / MANIFEST, text.encode() + b"\n")


def _checksum_of(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:32]


class Shard(NamedTuple):
    """The vectors of some consecutive batches of one rank.

    Attributes:
        directions: ``[N, size]``, of length 1 or 0.
        norms: ``[N]``.
        batches: How many batches they came from.
        data: The `hashed` batches.
        seal: A hash of all this, of the file's name and of the index's sketch.
    """

    directions: Tensor
    norms: Tensor
    batches: Tensor
    data: Tensor
    seal: Tensor

    @classmethod
    def written(cls, path: Path, manifest: Manifest, *contents: Tensor) -> Shard:
        shard = cls(*contents, seal=torch.empty(0))  # type: ignore[misc]
        shard = shard._replace(seal=shard._seal(path, manifest))
        write_tensors(path, shard._asdict())
        return shard

    @classmethod
    def read(cls, path: Path, manifest: Manifest, seal: str | None = None, whole: bool = True) -> Shard:
        """Map a shard into memory. Checks its seal against ``seal`` if given, and against its values if ``whole``."""
        tensors = _read_tensors(path, _MEND)
        if tensors.keys() != set(cls._fields) or seal not in (None, as_hex(tensors["seal"])):
            raise ValueError(f"{path} is foreign: it is not the shard that this index wrote. {_MEND}")
        shard = cls(**tensors)
        if whole and not torch.equal(shard.seal, shard._seal(path, manifest)):
            raise ValueError(f"{path} is damaged or foreign: its values are not those that this index wrote. {_MEND}")
        return shard

    def vectors(self, rows: slice | Tensor) -> Tensor:
        return self.directions[rows] * self.norms[rows, None]

    def _seal(self, path: Path, manifest: Manifest) -> Tensor:
        sums = [*self.directions.shape, *checksums([self.directions])]  # a real hash would take longer than a search
        return hashed([[manifest["files"][SKETCH], path.name, sums, self.norms, self.batches, self.data]])


def hashed(batches: Iterable[Any]) -> Tensor:
    """A hash, as ``[16]`` bytes, of the tensors, arrays, numbers and strings in the batches."""
    state = hashlib.sha256()
    for batch in batches:
        for item in instances_in([batch], (Tensor, np.ndarray, np.generic, str, bytes, int, float)):
            if isinstance(item, Tensor):
                for part in item.unbind() if item.is_nested else [item.to_dense()]:
                    state.update(repr(list(part.shape)).encode())
                    state.update(flat_copy([part.detach().cpu()]).view(torch.uint8).numpy().data)
            else:
                state.update(repr(item.tolist() if isinstance(item, np.ndarray | np.generic) else item).encode() + b",")
    return torch.tensor(list(state.digest()[:16]), dtype=torch.uint8, device="cpu")


def as_hex(hash_: Tensor) -> str:
    return hash_.numpy().tobytes().hex()


def write_sketch(folder: Path, sketch: Sketch) -> str:
    """Write the sketch's maps into the folder, and return their digest."""
    parts = {f"{index}.{key}": part for index, each in enumerate(sketch.maps) for key, part in each._asdict().items()}
    return write_tensors(folder / SKETCH, parts)


def read_sketch(folder: Path, manifest: Manifest) -> Sketch:
    tensors, count = _read_checked(folder / SKETCH, manifest), len(manifest["dampings"])
    maps = [Map(tensors.get(f"{i}.left"), tensors.get(f"{i}.right"), tensors[f"{i}.weights"]) for i in range(count)]
    return Sketch(maps, manifest["size"])


def curvature_tensors(products: Iterable[KroneckerProduct]) -> dict[str, Tensor | None]:
    """The products' eigenvalues and eigenvectors, by file key. A shared basis is stored once, and then referred to."""
    tensors: dict[str, Tensor | None] = {}
    places: dict[int, Tensor] = {}
    for index, product in enumerate(products):
        tensors[f"{index}.spectrum"] = product.eigenvalues()
        for axis, basis in enumerate(product.bases):
            if basis is not None and id(basis) in places:
                tensors[f"{index}.{axis}.as"] = places[id(basis)].clone()
            elif basis is not None:
                places[id(basis)] = torch.tensor([index, axis], device="cpu")
                parts = {"basis": basis} if isinstance(basis, Tensor) else vars(basis)
                tensors |= {f"{index}.{axis}.{key}": part for key, part in parts.items()}
    return tensors


def read_curvature(folder: Path, manifest: Manifest, parameters: Mapping[str, Tensor]) -> Stored:
    tensors = _read_checked(folder / CURVATURE, manifest)

    def basis(index: int, axis: int, device: torch.device) -> Tensor | Reflections | None:
        key = "{}.{}.".format(*map(int, tensors.get(f"{index}.{axis}.as", (index, axis))))
        if key + "rows" in tensors:
            return Reflections(tensors[key + "rows"], tensors[key + "mixing"]).to(device)
        return tensors[key + "basis"].to(device) if key + "basis" in tensors else None

    products = []
    for index, device in enumerate(parameter.device for parameter in parameters.values()):
        spectrum = tensors[f"{index}.spectrum"].to(device)
        sizes, bases = map(spectrum.new_ones, spectrum.shape), [basis(index, a, device) for a in range(spectrum.dim())]
        products.append(KroneckerProduct(list(sizes), bases=bases, spectrum=spectrum, corrected=True))
    return Stored._of({name: parameter.shape for name, parameter in parameters.items()}, products)


def write_tensors(path: Path, tensors: Mapping[str, Tensor | None]) -> str:
    """Write the tensors that are not None to a safetensors file, and return their digest."""
    own: dict[str, Tensor] = {}
    storages = set()
    for key, tensor in sorted(tensors.items()):
        if tensor is not None:  # safetensors takes no two tensors that share memory
            tensor = tensor.detach().cpu().contiguous()
            own[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
            storages.add(tensor.untyped_storage().data_ptr())
    _write(path, safetensors.torch.save(own))
    return digest(own.values())


def _read_checked(path: Path, manifest: Manifest) -> dict[str, Tensor]:
    remedy = "Restore it, or build the index anew in another folder."
    tensors = {key: tensor.clone() for key, tensor in _read_tensors(path, remedy).items()}  # not tied to the file
    if digest(tensors[key] for key in sorted(tensors)) != manifest["files"][path.name]:
        raise ValueError(f"{path} is damaged or foreign: its values are not those that this index wrote. {remedy}")
    return tensors


def _read_tensors(path: Path, remedy: str) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the index. {remedy.replace('delete it and ', '')}")
    path.open("rb").close()  # safetensors reports a file that it may not read as missing
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or no safetensors file ({error}). {remedy}") from error


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add the path and a remedy to an `OSError` from the block."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"Could not write {path}: {error.strerror or error}. If the disk is full, free some space or move the "
            "folder. What was written is kept, and the same call of build goes on from there.",
        ) from error
