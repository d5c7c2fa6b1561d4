"""``per_token``: entry ``[q, m, t]`` has the gradient of sample m's loss at position t in the place of g_m."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import errors, operators
from test import reference
from test.attribution.dense import LanguageModel, assert_close, classifier, gradients, inverse, text


def terms(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none")


def mean_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def by_position(model, losses):
    """``[N, T, P]``."""
    return reference.jacobian(losses, model).unflatten(0, losses.shape)


def test_every_parameter_counts_and_ragged_batches_are_padded(device):
    model, queries = LanguageModel().to(device), text(3, 4, device)
    train = [text(2, 3, device), text(6, 6, device)]  # as many positions as classes and samples
    curvature = operators.Kronecker(model, mean_loss, train, ekfac=True)
    vectors = gradients(model, mean_loss, *queries) @ inverse(curvature, 0.1)
    own = [F.pad(terms(model(x), y) / (y >= 0).sum(1, keepdim=True), (0, 6 - x.shape[1])) for x, y in train]
    found = backjac.influence(model, mean_loss, train, queries, curvature=curvature, damping=0.1, per_token=True)
    assert_close(found, torch.einsum("qp,mtp->qmt", vectors, by_position(model, torch.cat(own))))
    assert_close(found.sum(2), backjac.influence(model, mean_loss, train, queries, curvature=curvature, damping=0.1))


class Rearranged(nn.Module):
    def __init__(self, model, arrange):
        super().__init__()
        self.model, self.arrange = model, arrange

    def forward(self, ids):
        return self.arrange(self.model(ids))


@pytest.mark.parametrize("samples", [1, 6])
@pytest.mark.parametrize(
    ("arrange", "loss", "batch_dim"),
    [
        (lambda z: z.mT, lambda z, y: F.cross_entropy(z, y, reduction="sum"), 0),
        (lambda z: z.mT.log_softmax(1), lambda z, y: F.nll_loss(z, y, reduction="sum"), 0),
        (lambda z: z, lambda z, y: terms(z, y).sum(), 0),
        (lambda z: z.transpose(0, 1), lambda z, y: terms(z.transpose(0, 1), y).sum(), 1),
    ],
    ids=["classes first", "log-probabilities", "classes last", "time first"],
)
def test_layouts_of_the_output(arrange, loss, batch_dim, samples):
    model, (x, y) = LanguageModel(), text(samples, 6)
    grads = by_position(model, terms(model(x), y))
    wrapped = backjac.extend(Rearranged(model, arrange), batch_dim=batch_dim)
    found = backjac.influence(wrapped, loss, (x, y), (x, y), per_token=True, reduction="sum")
    assert_close(found, torch.einsum("qsp,mtp->qmt", grads, grads))


def test_a_classifier_has_no_positions():
    model, x, y = classifier()
    with pytest.raises(errors.UnsupportedError, match="no axis of positions"):
        backjac.influence(model, F.cross_entropy, (x, y), (x, y), per_token=True)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_stated_rows_are_the_positions_of_their_samples(reduction):
    model, (x, y) = LanguageModel(), text()
    mask = y >= 0
    grads = by_position(model, terms(model(x), y) / (mask.sum(1, keepdim=True) if reduction == "mean" else 1))

    def loss(logits, y):
        return F.cross_entropy(backjac.per_sample(logits[mask], mask.nonzero()[:, 0]), y[mask], reduction=reduction)

    score = functools.partial(backjac.influence, model, loss, (x, y), (x, y), reduction=reduction)
    assert_close(score(per_token=True), torch.einsum("qsp,mtp->qmt", grads, grads))
    assert_close(score(), torch.einsum("qsp,mtp->qm", grads, grads))
