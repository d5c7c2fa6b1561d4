"""The models, the data and the check of a step that the tests of private training share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from backjac.privacy import PrivateTraining
from test.reference.private import flat, mean_clipped_gradient, trainable


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).double()


def points(count=12):
    x = torch.randn(count, 4, dtype=torch.float64)
    x[-1] *= 30
    return TensorDataset(x, torch.randint(3, (count,)))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def texts(lengths=(3, 9, 5, 2, 9, 7)):
    return [{"input_ids": torch.randint(1, 23, (length,))} for length in lengths]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "vocab_size": 23,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    return LlamaForCausalLM(LlamaConfig(use_cache=False, tie_word_embeddings=True, **sizes | options))


def own_loss(model, batch):
    return model(**batch).loss


def private(model, loss, dataset, lr=1.0, **options):
    """By default one noiseless step that draws every sample."""
    seeded = torch.Generator().manual_seed(0)
    settings = {
        "batch_size": len(dataset),
        "steps": 1,
        "max_norm": 1.0,
        "noise_multiplier": 0.0,
        "generator": seeded,
    } | options
    return PrivateTraining(model, torch.optim.SGD(trainable(model), lr), dataset, lambda b: loss(model, b), **settings)


def assert_right(model, loss, dataset, bound=1.0, collate_fn=default_collate, tol=1e-9, **options):
    """Each step moves the parameters by the mean clipped gradient."""
    training = private(model, loss, dataset, max_norm=bound, collate_fn=collate_fn, **options)
    steps = iter(training)
    for _ in range(len(training)):
        before, expected = flat(trainable(model)), mean_clipped_gradient(model, loss, dataset, bound, collate_fn)
        next(steps)
        assert (before - flat(trainable(model)) - expected).norm() <= tol * expected.norm() > 0
