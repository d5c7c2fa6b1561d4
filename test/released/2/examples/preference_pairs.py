"""Find mislabelled preference pairs by the size of their gradients, while training a language model with DPO.

The loss of direct preference optimisation (Rafailov et al., 2023) compares two rows of the batch, a chosen and a
rejected sequence. `backjac.per_sample` makes each pair one sample. The data are synthetic: chosen sequences use the
lower half of the vocabulary more often, and in one pair out of ten the two are swapped.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM

import backjac
from backjac.extensions import BatchL2Grad

VOCABULARY, LENGTH, PAIRS, BATCH, BETA = 32, 12, 320, 32, 0.2


def make_pairs():
    """``[PAIRS, 2, LENGTH]`` tokens, the chosen sequence first, and which pairs are swapped."""
    upper_half = torch.rand(PAIRS, 2, LENGTH) < torch.tensor([[0.2], [0.8]])
    tokens = torch.randint(VOCABULARY // 2, (PAIRS, 2, LENGTH)) + upper_half * VOCABULARY // 2
    swapped = torch.arange(PAIRS) % 10 == 0
    return torch.where(swapped[:, None, None], tokens.flip(1), tokens), swapped


def log_likelihood(model, tokens):
    return -F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").sum(1)


def pair_losses(model, reference, pairs):
    tokens = pairs.flatten(0, 1)  # two rows for each pair
    rewards = BETA * (log_likelihood(model, tokens) - log_likelihood(reference, tokens))
    margins = backjac.per_sample(rewards[0::2] - rewards[1::2])  # one row for each pair
    return -F.logsigmoid(margins)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for two epochs")
    epochs = 2 if parser.parse_args().quick else 4

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))
    reference = copy.deepcopy(model).requires_grad_(False)
    backjac.extend(model)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    (pairs, swapped), norms = make_pairs(), torch.zeros(PAIRS)

    for _ in trange(epochs):
        for batch in torch.randperm(PAIRS).split(BATCH):
            optimizer.zero_grad()
            with backjac.extract(BatchL2Grad()):
                pair_losses(model, reference, pairs[batch]).mean().backward()
            norms[batch] = len(batch) * sum(p.batch_l2 for p in model.parameters()).sqrt()  # undo the mean
            optimizer.step()

    suspects = norms.topk(int(swapped.sum())).indices
    print(
        f"Median norm of a pair's gradient: {norms[~swapped].median():.2f}; if swapped: {norms[swapped].median():.2f}"
    )
    print(f"Of the {len(suspects)} pairs with the largest gradients, {int(swapped[suspects].sum())} are swapped.")

    with backjac.extract(BatchL2Grad()):
        pair_losses(model, reference, pairs[:4]).sum().backward()
    alone = torch.autograd.grad(pair_losses(model, reference, pairs[:1]).sum(), list(model.parameters()))
    found, expected = sum(p.batch_l2[0] for p in model.parameters()), sum(g.square().sum() for g in alone)
    print(f"The first pair's norm: {found.sqrt():.4f} in a batch, {expected.sqrt():.4f} from autograd on it alone.")


if __name__ == "__main__":
    main()
