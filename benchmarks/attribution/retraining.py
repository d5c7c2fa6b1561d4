"""A GPT-2 that is small enough to be fine-tuned hundreds of times, and its losses after each.

The text is the Python Language Reference, which comes with Python. The model is pretrained on one part of it, and then
fine-tuned on another, whole or on a random half. The queries are held out from both.
"""

import collections
import copy
import hashlib
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

VOCABULARY, LENGTH, WIDTH, LAYERS = 512, 16, 48, 2
TRAIN, QUERIES, BATCH = 1024, 128, 32
HALVES, ORDERS = 100, 2  # each half's outcome is a mean over that many orders of its samples


class Study(NamedTuple):
    model: GPT2LMHeadModel  # fine-tuned on all of train
    train: torch.Tensor  # [TRAIN, LENGTH]
    queries: torch.Tensor  # [QUERIES, LENGTH]
    halves: torch.Tensor  # [HALVES, TRAIN / 2]: positions in train
    outcomes: torch.Tensor  # [HALVES, QUERIES]: the loss after fine-tuning on each half


def passages(text):
    """``[M, LENGTH]``: words and signs, in a random order of passages. Rare words all have the id 0."""
    words = re.findall(r"\w+|[^\w\s*=+|-]", " ".join(dict.fromkeys(text.lower().split("\n\n"))))
    ids = {word: index for index, (word, _) in enumerate(collections.Counter(words).most_common(VOCABULARY - 1), 1)}
    found = torch.tensor([ids.get(word, 0) for word in words]).unfold(0, LENGTH, LENGTH).unique(dim=0)
    return found[torch.randperm(len(found))]


def new_model():
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 2}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "gelu", "use_cache": False}
    return GPT2LMHeadModel(GPT2Config(**sizes, **plain, bos_token_id=0, eos_token_id=0)).eval()


def token_losses(output, tokens):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


def loss(output, tokens):
    return token_losses(output, tokens).sum()


def trained(model, tokens, epochs, lr):
    model = copy.deepcopy(model)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(tokens)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        token_losses(model(tokens[rows]), tokens[rows]).mean().backward()
        optimizer.step()
        schedule.step()
    return model


def study(folder, text=None):
    """It takes some minutes, so it is kept in ``folder`` for as long as this file and the text stay the same."""
    text = text or "\n\n".join(topics.values())
    key = hashlib.sha256(Path(__file__).read_bytes() + text.encode()).hexdigest()[:12]
    if not (path := folder / f"retraining-{key}.pt").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(_retrained(text), path)
    weights, *rest = torch.load(path)
    model = new_model()
    model.load_state_dict(weights)
    return Study(model, *rest)


def _retrained(text):
    torch.manual_seed(0)
    train, queries, others = passages(text).tensor_split([TRAIN, TRAIN + QUERIES])
    pretrained = trained(new_model(), others, epochs=4, lr=5e-3)

    def outcome(tokens):
        model = trained(pretrained, tokens, epochs=3, lr=2e-3)
        return token_losses(model(queries), queries).detach().view(QUERIES, -1).sum(1)

    halves = torch.stack([torch.randperm(TRAIN)[: TRAIN // 2] for _ in range(HALVES)])
    outcomes = torch.stack([sum(outcome(train[half]) for _ in range(ORDERS)) / ORDERS for half in halves])
    return trained(pretrained, train, epochs=3, lr=2e-3).state_dict(), train, queries, halves, outcomes
