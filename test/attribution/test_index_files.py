"""An index loses nothing: builds that stop, disks that fill, and files that are not its own."""

import errno
import json
import os
import shutil

import filelock
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from backjac import GradientIndex, errors, operators
from backjac.attribution import _building
from test.attribution.dense import batched, classifier

LOSS = F.cross_entropy
SHARD = "00000-000001.safetensors"


class Killed(BaseException):
    pass


@pytest.fixture
def built(tmp_path):
    """The model, its four batches, and their index."""
    model, x, y = classifier()
    return model, batched(x, y, 2), GradientIndex.build(tmp_path / "whole", model, LOSS, batched(x, y, 2), size=16)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def failing(function, call, error):
    calls = iter(range(99))

    def wrapped(*arguments):
        if next(calls) == call:
            raise error
        return function(*arguments)

    return wrapped


def stopped(folder, model, batches, monkeypatch, files, error=Killed, **options):
    """Build until so many files are written."""
    with monkeypatch.context() as patch, pytest.raises(OSError if isinstance(error, OSError) else error) as caught:
        patch.setattr(os, "fsync", failing(os.fsync, files, error))
        GradientIndex.build(folder, model, LOSS, batches, size=16, **options)
    return caught.value


@pytest.mark.parametrize("files", range(8))
def test_a_killed_build_ends_with_the_same_index(files, built, tmp_path, monkeypatch):
    (model, batches, whole), folder, runs = built, tmp_path / "killed", []
    stopped(folder, model, batches, monkeypatch, files)
    (folder / ".manifest.json.partial").write_text("{")
    with pytest.raises(ValueError, match="unfinished"):
        GradientIndex.open(folder)
    model.register_forward_pre_hook(lambda _, x: runs.append(x[0].clone()))
    GradientIndex.build(folder, model, LOSS, iter(batches), size=16)
    assert contents(folder) == contents(whole.path)
    assert any(torch.equal(x, batches[1][0]) for x in runs) == (files < 5)


def test_a_full_disk_keeps_what_was_written(built, tmp_path, monkeypatch):
    (model, batches, whole), folder = built, tmp_path / "full"
    error = stopped(folder, model, batches, monkeypatch, 5, OSError(errno.ENOSPC, "No space left on device"))
    assert error.errno == errno.ENOSPC and "free some space" in str(error)
    kept, expected = contents(folder), contents(whole.path)
    assert len(kept) == 5 and [name for name in kept if kept[name] != expected[name]] == ["manifest.json"]


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_index_is_never_overwritten(is_finished, built, tmp_path, monkeypatch):
    model, batches, whole = built
    folder = whole.path if is_finished else tmp_path / "begun"
    if not is_finished:
        stopped(folder, model, batches, monkeypatch, 7)
    before, relabelled = contents(folder), (batches[2][0], (batches[2][1] + 1) % 3)
    others = [
        ("other weights", {"model": classifier()[0]}),
        ("other parameters", {"params": "0.weight"}),
        ("another loss", {"loss": lambda output, y: LOSS(output, y, label_smoothing=0.1)}),
        ("other data.*sample 4", {"train": [*batches[:2], relabelled, batches[3]]}),
        ("other data.*sample 0", {"train": batches[::-1]}),
        ("more data", {"train": batches[:3]}),
        ("size=16", {"size": 8}),
        ("another curvature", {"curvature": None}),
        ("another damping", {"damping": 1.0}),
        *[("other data", {"train": 2 * batches})] * is_finished,
    ]
    for cause, changes in others:
        with pytest.raises(FileExistsError, match=cause):
            GradientIndex.build(folder, **{"model": model, "loss": LOSS, "train": batches, "size": 16} | changes)
    assert contents(folder) == before
    GradientIndex.build(folder, model, LOSS, batches, size=16)
    assert contents(folder) == contents(whole.path)


def test_a_build_goes_on_with_its_stored_curvature(built, tmp_path, monkeypatch):
    model, batches, _ = built
    curvature = operators.Kronecker(model, LOSS, batches)
    stopped(tmp_path / "begun", model, batches, monkeypatch, 4, curvature=curvature)
    whole = GradientIndex.build(tmp_path / "given", model, LOSS, batches, size=16, curvature=curvature)
    assert contents(GradientIndex.build(tmp_path / "begun", model, LOSS, batches, size=16).path) == contents(whole.path)


def test_a_bad_sample_is_named_and_can_be_mended(built, tmp_path):
    model, batches, _ = built
    bad = batches[2][0] * torch.tensor([[1], [torch.nan]]), batches[2][1]
    with pytest.raises(errors.NonFiniteError, match="sample 5"):
        GradientIndex.build(tmp_path / "nan", model, LOSS, [*batches[:2], bad], curvature=None)
    assert len(GradientIndex.build(tmp_path / "nan", model, LOSS, batches, curvature=None)) == 7


def test_folders_that_are_in_use(built, tmp_path, monkeypatch):
    model, batches, whole = built
    for path, cause in (tmp_path, "holds whole"), (whole.path / SHARD, "is a file"):
        with pytest.raises(FileExistsError, match=cause):
            GradientIndex.build(path, model, LOSS, batches)
    with pytest.raises(FileNotFoundError, match="no folder"):
        GradientIndex.open(tmp_path / "absent")
    monkeypatch.setattr(_building, "_PATIENCE", 0)
    with filelock.FileLock(whole.path / ".lock"):
        assert len(GradientIndex.build(whole.path, model, LOSS, batches, size=16)) == len(whole)  # it only reads
        (whole.path / SHARD).unlink()
        with pytest.raises(FileExistsError, match="Another process"):
            GradientIndex.build(whole.path, model, LOSS, batches, size=16)


def edited(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def zeroed(path):
    tensors = safetensors.torch.load(path.read_bytes())
    next(tensor for tensor in tensors.values() if tensor.dim() == 2)[1] = 0
    safetensors.torch.save_file(tensors, path)


DAMAGES = [
    (SHARD, edited(lambda content: content[:-1]), "truncated"),
    (SHARD, edited(lambda content: b""), "truncated"),
    (SHARD, lambda path: torch.save({}, path), "no safetensors"),
    (SHARD, lambda path: safetensors.torch.save_file({"weight": torch.ones(2)}, path), "foreign"),
    (SHARD, lambda path: shutil.copy(path.with_name("00000-000000.safetensors"), path), "foreign"),
    (SHARD, zeroed, "damaged"),
    (SHARD, os.remove, "missing"),
    ("sketch.safetensors", zeroed, "damaged"),
    ("curvature.safetensors", zeroed, "damaged"),
    ("manifest.json", edited(lambda content: content[:-9]), "truncated"),
    ("manifest.json", edited(lambda content: b"[]"), "foreign"),
    ("manifest.json", edited(lambda content: content.replace(b'"version": 1', b'"version": 2')), "version 2"),
    ("manifest.json", edited(lambda content: content.replace(b'"start": 2', b'"start": 3')), "damaged"),
]


def test_damage_is_refused_by_cause(built, tmp_path):
    model, batches, whole = built
    for number, (name, damage, cause) in enumerate(DAMAGES):
        damage(shutil.copytree(whole.path, tmp_path / str(number)) / name)
        with pytest.raises((ValueError, FileNotFoundError), match=f"{name}.*{cause}"):
            GradientIndex.open(tmp_path / str(number)).rescore(model, LOSS, batches[0], batches, [[0], [1]])


def test_a_foreign_shard_is_refused_and_a_missing_one_made_again(built, tmp_path):
    model, batches, whole = built
    other, before = GradientIndex.build(tmp_path / "other", model, LOSS, batches[1:], size=16), contents(whole.path)
    shutil.copy(other.path / SHARD, whole.path)
    with pytest.raises(ValueError, match="foreign"):
        whole.top(model, LOSS, batches[0])
    with pytest.raises(ValueError, match="foreign"):
        GradientIndex.build(whole.path, model, LOSS, batches, size=16)
    (whole.path / SHARD).unlink()
    assert contents(GradientIndex.build(whole.path, model, LOSS, batches, size=16).path) == before


def test_files_that_were_saved_another_way(built, tmp_path):
    model, batches, whole = built
    folder = shutil.copytree(whole.path, tmp_path / "möved here")
    manifest = json.loads((folder / "manifest.json").read_bytes())
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2, sort_keys=True), "utf-16", newline="\r\n")
    for path in folder.glob("*.safetensors"):
        safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"format": "pt"})
    (folder / f"._{SHARD}").write_text("as a Mac leaves it")
    assert torch.equal(GradientIndex.open(folder).scores(model, LOSS, batches), whole.scores(model, LOSS, batches))


def test_a_copy_with_whole_numbers_and_stray_files_is_only_read(tmp_path):
    model, x, y = classifier()
    labels = torch.stack([y, y], 1)
    batches = [(x[:2], labels[:2, 0]), (x[2:3], labels[2:3, 0])]  # one entry of a column keeps its stride

    def scores():
        return GradientIndex.build(tmp_path, model, LOSS, batches, size=16, damping=1).scores(model, LOSS, batches)

    expected, manifest = scores(), tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("1.0", "1"))  # as JavaScript saves it
    shutil.copy(tmp_path / SHARD, tmp_path / "00000-000002.safetensors.bak")
    (tmp_path / ".lock").unlink(missing_ok=True)
    assert torch.equal(scores(), expected) and not (tmp_path / ".lock").exists()
