"""A Laplace posterior over LoRA's parameters makes a fine-tuned language model less overconfident.

As in Yang et al. (2024), "Bayesian Low-rank Adaptation for Large Language Models". distilgpt2 learns from a few
sentences which part of Python's standard library documents them (copyright Python Software Foundation, under the PSF
License). --quick uses a tiny model with random weights, and downloads nothing.
"""

import argparse
import importlib
import inspect
import random
import re

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification

from backjac.operators import Kronecker

CLASSES = [("decimal", "statistics"), ("logging", "unittest"), ("asyncio", "threading"), ("tarfile", "os")]
NAME, LENGTH = "distilbert/distilgpt2", 14


def sentences_of(modules):
    parts = [part for name in modules for _, part in inspect.getmembers(importlib.import_module(name))]
    parts += [member for part in parts if inspect.isclass(part) for member in vars(part).values()]
    texts = (" ".join((inspect.getdoc(part) or "").split()) for part in parts if callable(part))
    return {found for text in texts for found in re.findall(r"[A-Z][a-z][\w ,'-]{50,200}\.", text)}


def problem(quick, sizes):
    """The model, and a set of ``(ids, labels)`` for each size, with that many sentences of each class."""
    if quick:
        config = GPT2Config(vocab_size=256, n_embd=16, n_layer=2, n_head=2, num_labels=len(CLASSES), pad_token_id=0)
        config.bos_token_id = config.eos_token_id = 0
        model, encode = GPT2ForSequenceClassification(config), lambda text: list(text.encode())
    else:
        model = GPT2ForSequenceClassification.from_pretrained(NAME, num_labels=len(CLASSES), pad_token_id=0)
        encode = AutoTokenizer.from_pretrained(NAME).encode
    found = list(map(sentences_of, CLASSES))
    own = [sorted(text for text in texts if sum(text in other for other in found) == 1) for texts in found]
    chosen = [random.Random(0).sample(texts, sum(sizes)) for texts in own]
    ids = torch.tensor([[(encode(text) + [0] * LENGTH)[:LENGTH] for text in texts] for texts in chosen]).transpose(0, 1)
    sets = [(part.flatten(0, 1), torch.arange(len(CLASSES)).repeat(len(part))) for part in ids.split(sizes)]
    last = [model.config.n_layer - 2, model.config.n_layer - 1]
    lora = LoraConfig(task_type="SEQ_CLS", r=4, fan_in_fan_out=True, layers_to_transform=last)
    return get_peft_model(model, lora).eval(), *sets


def loss(output, labels):
    return F.cross_entropy(output.logits, labels)


@torch.no_grad()
def predict(model, x, variance):
    """The mean of the softmax over logits that are drawn with this covariance, ``[N, C, C]``."""
    logits, (values, vectors) = model(x).logits, torch.linalg.eigh(variance)
    noise = values.clamp(min=0).sqrt() * torch.randn(1000, *logits.shape)
    return (logits + (vectors @ noise[..., None])[..., 0]).softmax(2).mean(0)


def report(title, probabilities, labels):
    """The expected calibration error compares confidence with accuracy in ten bins."""
    confidence, predicted = probabilities.max(1)
    is_right = (predicted == labels).float()
    error = torch.zeros(10).index_add(0, (10 * confidence).long().clamp(max=9), confidence - is_right).abs().sum()
    figures = is_right.mean(), confidence.mean(), error / len(labels), F.nll_loss(probabilities.log(), labels)
    print(f"{title:<28}" + "".join(f"{figure:12.2f}" for figure in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use a tiny random model")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    model, (x, y), (x_held, y_held), (x_test, y_test) = problem(quick, [4, 2, 4] if quick else [16, 8, 32])
    batches, weights = list(zip(x.split(16), y.split(16))), [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, 3e-3)
    for ids, labels in 12 * batches:
        optimizer.zero_grad()
        loss(model(ids), labels).backward()
        optimizer.step()

    curvature = Kronecker(model, loss, batches, kind="ggn", summed=True)
    prior = curvature.likeliest_prior()

    def laplace(x, multiple):
        return predict(model, x, curvature.predictive_variance(model, x, multiple * prior))

    # The weights were trained without a prior until they fit, so held-out data may ask for a narrower one.
    best = min((1, 10, 100, 1000), key=lambda multiple: F.nll_loss(laplace(x_held, multiple).log(), y_held))
    print(" " * 28 + "".join(f"{title:>12}" for title in ("accuracy", "confidence", "cal. error", "loss")))
    report("Fine-tuned", model(x_test).logits.detach().softmax(1), y_test)
    report("Laplace, likeliest prior", laplace(x_test, 1), y_test)
    report(f"Laplace, {best} times that", laplace(x_test, best), y_test)


if __name__ == "__main__":
    main()
