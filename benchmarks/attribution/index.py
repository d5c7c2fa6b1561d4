"""What an index costs: building it for distilgpt2 beside bergson, searching it, and ten times the samples."""

import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2LMHeadModel

from backjac import GradientIndex
from backjac.operators import Diagonal
from benchmarks import report
from benchmarks.attribution import peers
from benchmarks.attribution.retraining import loss

BATCHES, BATCH, LENGTH = 2, 4, 128
SAMPLES = 100_000


def _seconds(clock, work, *arguments):
    start = clock()
    work(*arguments)
    return clock() - start


def building(folder, clock, repeats):
    """Seconds for each batch, writing included. Any curvature goes into the projection, and costs nothing more here."""
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()
    frozen, size = peers.for_bergson(model), peers.bergson_bytes(model) // 2
    tokens = torch.randint(50257, ((1 + BATCHES * repeats) * BATCH, LENGTH))
    curvature = Diagonal(model, loss, (tokens[:1, :8], tokens[:1, :8]), kind="empirical", check_deterministic=False)
    times = {"Plain gradient": [], "bergson": [], "backjac": []}

    def gradients(part):
        for batch in part.split(BATCH):
            torch.autograd.grad(loss(model(batch), batch), list(model.parameters()))

    def taking_turns():  # the others run while the build waits for its next batch
        yield tokens[:BATCH], tokens[:BATCH]
        for turn, part in enumerate(tokens[BATCH:].split(BATCHES * BATCH)):
            times["Plain gradient"].append(_seconds(clock, gradients, part))
            times["bergson"].append(_seconds(clock, peers.bergson_pass, folder / str(turn), frozen, part, BATCH))
            start = clock()
            yield from ((batch, batch) for batch in part.split(BATCH))
            times["backjac"].append(clock() - start)

    peers.bergson_pass(folder / "warm", frozen, tokens[:1, :8], BATCH)
    GradientIndex.build(folder / "ours", model, loss, taking_turns(), curvature=curvature, size=size)
    medians = {name: statistics.median(each) / BATCHES for name, each in times.items()}
    print(f"\ndistilgpt2, batches of {BATCH} x {LENGTH} tokens, {2 * size:,} bytes for each sample")
    report.print_header("Building", "Seconds for each batch", "In plain gradients")
    for name, seconds in medians.items():
        report.print_row(name, report.figure(seconds), report.figure(seconds / medians["Plain gradient"]))
    met = medians["backjac"] < min(medians["bergson"], 1.5 * medians["Plain gradient"])
    print(f"\nFaster than bergson, and at most 1.5 plain gradients: {report.verdict(met)}")
    return medians


def _from_the_disk(paths, work):
    """Seconds on the wall, once these files have left the page cache. That takes Linux."""
    for path in paths if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return _seconds(time.perf_counter, work)


def _at_scale(folder, samples, clock):
    """In a process of its own, for its peak memory. The model is small, but its vectors have the default size."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    train = ((torch.randn(250, 64), torch.randint(10, (250,))) for _ in range(samples // 250))
    query = model, F.cross_entropy, (torch.randn(1, 64), torch.randint(10, (1,)))
    build = _seconds(clock, lambda: GradientIndex.build(folder, model, F.cross_entropy, train))
    index, shards = GradientIndex.open(folder), sorted(folder.glob("0*.safetensors"))
    buffer = bytearray(max(path.stat().st_size for path in shards))

    def read():
        for path in shards:
            with path.open("rb", buffering=0) as file:
                file.readinto(buffer)

    works = {"gradient": lambda: index.project(*query), "search": lambda: index.top(*query), "read": read}
    rounds = [{name: _seconds(clock, work) for name, work in works.items()} for _ in range(5)]
    found = {name: statistics.median(each[name] for each in rounds) for name in works}
    for name in "search", "read":
        found[f"cold {name}"] = statistics.median(_from_the_disk(shards, works[name]) for _ in range(3))
    found |= {"build": build, "disk": sum(path.stat().st_size for path in folder.iterdir()) / 1e6}
    shutil.rmtree(folder)
    return found | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def scaling(folder, clock):
    titles = "One query beside its gradient / reading the shards, s", "The same from the disk"
    report.print_header("Samples", "Building, s", "Disk, MB", "Peak memory, MB", *titles)
    results = {}
    for samples in SAMPLES // 10, SAMPLES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[samples] = found = process.submit(_at_scale, folder / "scale", samples, clock).result()
        times = [(found[f"{kind}search"] - found["gradient"], found[f"{kind}read"]) for kind in ("", "cold ")]
        sizes = (report.figure(found[key]) for key in ("build", "disk", "memory"))
        report.print_row(f"{samples:,}", *sizes, *(f"{search:.3f} / {read:.3f}" for search, read in times))
    for source, (search, read) in zip(("page cache", "disk"), times):
        verdicts = report.verdict(search < 1), report.verdict(search <= 1.5 * read)
        print("\nFrom the {}, under a second: {}. Within 1.5 times the reading: {}".format(source, *verdicts))
    return results


def measure(args):
    clock = time.process_time if args.cpu_time else time.perf_counter
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return {"scaling": scaling(Path(folder), clock), "building": building(Path(folder), clock, args.repeats)}
