"""Language models at their real size: ``python -m benchmarks.language [factors] [chunks] [kronfluence]``.

Each figure comes from its own process, on one thread: seconds of CPU time, and the peak of the resident set, which
includes the libraries and the model. The model is distilgpt2, and the text is the Python Language Reference.
kronfluence takes minutes, so it runs only if it is named.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoTokenizer, GPT2LMHeadModel

import backjac
from backjac.extensions import BatchL2Grad
from backjac.operators import Kronecker
from benchmarks.attribution.peers import kronfluence_factors

NAME, CHUNK = "distilbert/distilgpt2", 128


def problem(texts, length):
    ids = AutoTokenizer.from_pretrained(NAME).encode(" ".join(" ".join(topics.values()).split())[:20000], verbose=False)
    ids = torch.tensor(ids[: texts * (length + 1)]).view(texts, -1)
    return GPT2LMHeadModel.from_pretrained(NAME, use_cache=False).eval(), ids[:, :-1], ids[:, 1:]


def factors():
    model, x, y = problem(32, 16)
    return lambda: Kronecker(
        model, lambda f, y: F.cross_entropy(f.logits.flatten(0, 1), y.flatten()), (x, y), ekfac=True
    )


def kronfluence():
    """It has no rule for embeddings and norms, and the head's factor would take 10 GB. It draws its own labels."""
    model, x, _ = problem(32, 16)

    def run():
        with tempfile.TemporaryDirectory() as folder:
            kronfluence_factors(folder, model, None, x, head=False)

    return run


class Chunked(nn.Module):
    def __init__(self, model, fused):
        super().__init__()
        self.model, self.fused = model, fused

    def forward(self, x, y):
        rows, weight, y = (
            self.model.transformer(x).last_hidden_state.flatten(0, 1),
            self.model.lm_head.weight,
            y.flatten(),
        )
        if self.fused:
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK)
            return F.linear_cross_entropy(rows, weight, y, reduction="sum", options=options)

        def piece(rows, labels):
            return F.cross_entropy(rows @ weight.T, labels, reduction="sum")

        return sum(checkpoint(piece, *each, use_reentrant=False) for each in zip(rows.split(CHUNK), y.split(CHUNK)))


def chunks(fused, norms):
    model, x, y = problem(16, 64)
    model = Chunked(model, fused)
    if not norms:
        return lambda: model(x, y).backward()

    def run():
        with backjac.extract(BatchL2Grad()):
            backjac.extend(model)(x, y).backward()

    return run


ROWS = {
    "factors": {"Kronecker(ekfac=True), 32 texts of 16 tokens": (factors,)},
    "chunks": {
        f"{'Norms' if norms else 'Gradient'}, {loss}, 16 texts of 64 tokens": (chunks, fused, norms)
        for fused, loss in enumerate(["checkpointed chunks", "F.linear_cross_entropy"])
        for norms in (False, True)
    },
    "kronfluence": {"kronfluence's EKFAC of the same texts, without the embeddings, norms and head": (kronfluence,)},
}


def measure(prepare, *arguments):
    torch.set_num_threads(1)
    run, start = prepare(*arguments), time.process_time()
    run()
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of {', '.join(ROWS)}")
    print("| Work | Seconds | GB |\n|---|--:|--:|")
    for table in parser.parse_args().tables or ("factors", "chunks"):
        for title, job in ROWS[table].items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, size = pool.submit(measure, *job).result()
            print(f"| {title} | {seconds:.1f} | {size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
