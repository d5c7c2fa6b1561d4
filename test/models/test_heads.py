"""Losses that never hold all the logits give the results of the plain cross-entropy, and keep the memory they save."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import backjac
from backjac import errors, operators
from backjac import extensions as ext
from backjac._trees import tensors_in
from test.checks import assert_same

HAS_FUSED = hasattr(F, "linear_cross_entropy")


def in_chunks(piece, hidden, labels, dim=0, size=7):
    pieces = zip(hidden.split(size, dim), labels.split(size, dim))
    return sum(checkpoint(piece, *each, use_reentrant=False) for each in pieces)


def fused(hidden, head, labels, reduction="sum"):
    options = {"linear_bias": head.bias, "options": nn.LinearCrossEntropyOptions(batch_chunk_size=7)}
    return F.linear_cross_entropy(hidden.flatten(0, 1), head.weight, labels.flatten(), reduction=reduction, **options)


def labelled_tokens(hidden, head, labels):
    def piece(rows, labels):
        return F.cross_entropy(F.linear(rows, head.weight, head.bias), labels, reduction="sum")

    return in_chunks(piece, hidden[labels != -100], labels[labels != -100])


def by_module(hidden, head, labels):
    return in_chunks(lambda h, y: F.cross_entropy(head(h), y, reduction="sum"), hidden.flatten(0, 1), labels.flatten())


def along_time(hidden, head, labels):
    def piece(rows, labels):
        return F.cross_entropy(F.linear(rows, head.weight, head.bias).mT, labels, reduction="sum")

    return in_chunks(piece, hidden, labels, dim=1, size=2)


def by_logsumexp(hidden, head, labels):
    def piece(rows, labels):
        logits = F.linear(rows, head.weight, head.bias)
        return ((logits.logsumexp(1) - logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * (labels >= 0)).sum()

    return in_chunks(piece, hidden.flatten(0, 1), labels.flatten())


LOSSES = [labelled_tokens, by_module, along_time, by_logsumexp, *[fused] * HAS_FUSED]
SOME = [
    (labelled_tokens, "frozen"),
    (labelled_tokens, "tied"),
    (by_module, "trainable"),
    *[(fused, "tied")] * HAS_FUSED,
]


class LanguageModel(nn.Module):
    """Returns its loss if it gets labels, and otherwise the hidden states."""

    def __init__(self, loss, head, classes=11):
        super().__init__()
        self.embed, self.mix = nn.Embedding(classes, 3), nn.Linear(3, 3)
        self.head, self.loss = nn.Linear(3, classes, bias=head != "tied"), loss
        self.double().head.requires_grad_(head != "frozen")
        if head == "tied":
            self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        hidden = self.mix(self.embed(ids).cumsum(1)).tanh()
        return hidden if labels is None else self.loss(hidden, self.head, labels)


def batch(classes=11, samples=4, length=4):
    ids, labels = torch.randint(classes, (2, samples, length))
    labels[1, :2] = labels[2] = -100
    return ids, labels


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def flat(tensors, axes=0):
    return torch.cat([tensor.flatten(axes) for tensor in tensors], axes)


def gradients(model, ids, labels):
    """``[N, P]``, for the plain loss."""
    losses = F.cross_entropy(model.head(model(ids)).mT, labels, reduction="none").sum(1)
    return torch.stack([flat(torch.autograd.grad(each, trainable(model), retain_graph=True)) for each in losses])


def oracle(model, ids, labels):
    """The `gradients`, and the GGN ``[P, P]``."""
    logits = model.head(model(ids))
    rows = [flat(torch.autograd.grad(each, trainable(model), retain_graph=True)) for each in logits.flatten()]
    jacobian, p = torch.stack(rows).view(*logits.shape, -1), logits.detach().softmax(2) * (labels >= 0)[..., None]
    hessians = p.diag_embed() - p[..., None] * p[..., None, :]
    return gradients(model, ids, labels), (jacobian.mT @ hessians @ jacobian).sum((0, 1))


def extracted(model, data, *extensions, inside=True):
    model.zero_grad()
    with backjac.extract(*extensions):
        backjac.extend(model)
        (model(*data) if inside else model.loss(model(data[0]), model.head, data[1])).backward()
    return [[getattr(p, extension.attribute) for p in trainable(model)] for extension in extensions]


@pytest.mark.parametrize(
    ("head", "inside"), [("trainable", True), ("frozen", True), ("tied", False), ("frozen", False)]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_and_curvature(loss, head, inside):
    model, data = LanguageModel(loss, head), batch()
    grads, ggn = oracle(model, *data)
    vectors = {p: torch.randn(2, *p.shape).double() for p in trainable(model)}
    quantities = ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.GradDot(vectors), ext.DiagGGNExact()
    each, norms, squares, dots, diagonal = extracted(model, data, *quantities, inside=inside)
    assert_same(flat(each, 1), grads)
    assert_same(sum(norms), grads.square().sum(1))
    assert_same(flat(squares), grads.square().sum(0))
    assert_same(sum(dots), grads @ flat(vectors.values(), 1).T)
    assert_same(flat(diagonal), ggn.diagonal())
    (clipped,) = extracted(model, data, ext.ClippedGradSum(1.0), inside=inside)
    assert_same(flat(clipped), (1 / grads.norm(dim=1)).clamp(max=1) @ grads, 1e-5)
    assert_same(flat(p.grad for p in trainable(model)), grads.sum(0))


@pytest.mark.parametrize(("loss", "head"), SOME)
def test_projections_factors_and_operators(loss, head):
    model, data = LanguageModel(loss, head), batch()
    grads, ggn = oracle(model, *data)
    (projected,) = extracted(model, data, ext.ProjectedGrad(64))
    assert_same(flat(projected, 1), grads)  # none has more than 64 entries

    def lossfunc(hidden, labels):
        return loss(hidden, model.head, labels)

    assert_same(operators.GGN(model, lambda loss, _: loss, (data, None)) @ torch.eye(len(ggn)).double(), ggn)
    assert_same(operators.Kronecker(model, lossfunc, data, kind="ggn", ekfac=True).trace(), ggn.trace())
    assert_same(backjac.self_influence(model, lossfunc, data, reduction="sum"), grads.square().sum(1))


@pytest.mark.parametrize(("loss", "head"), SOME)
def test_kfac_trains(loss, head):
    model, data = LanguageModel(loss, head), batch()
    optimizer, first = backjac.optim.KFAC(model), model(*data).item()
    for _ in range(6):
        optimizer.zero_grad()
        model(*data).backward()
        optimizer.step()
    assert optimizer.steps == 6 and model(*data) < 0.95 * first


@pytest.mark.parametrize(("loss", "head"), SOME)
def test_a_draw_is_the_gradient_for_one_label_in_the_head_and_below_it(loss, head):
    model, ids = LanguageModel(loss, head), torch.randint(11, (9, 2))
    labels = torch.tensor([-100, 0]).expand(9, 2)
    by_label = torch.stack([gradients(model, ids, labels + (labels >= 0) * label) for label in range(11)])
    draws = flat(extracted(model, (ids, labels), ext.SqrtGGNMC(4))[0], 2) * 2
    gaps, drawn = (draws[:, None] - by_label).norm(dim=3).min(1)
    assert gaps.max() < 1e-10 and len(drawn.unique()) > 5


class LiveLogits(TorchDispatchMode):
    """The most entries that tensors with the vocabulary as their last axis have held at one time."""

    def __init__(self, classes):
        super().__init__()
        self.classes, self.live, self.most = classes, weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if tensor.shape[-1:] == (self.classes,):
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.most = max(self.most, sum(self.live.values()))
        return result


@pytest.mark.parametrize(("loss", "head"), [SOME[0], SOME[-1]])
def test_the_logits_are_never_held_together(loss, head):
    model, data = LanguageModel(loss, head, classes=101), batch(101, samples=24, length=6)
    quantities = ext.BatchL2Grad(), ext.ClippedGradSum(1.0), ext.DiagGGNMC(), ext.KFAC(max_size=50)
    with LiveLogits(101) as watch:
        extracted(model, data, *quantities)
    assert 0 < watch.most < 0.8 * 24 * 6 * 101


@pytest.mark.skipif(not HAS_FUSED, reason="new in torch 2.13")
@pytest.mark.parametrize("class_weights", [False, True])
def test_a_fused_mean_as_a_module(class_weights):
    weights, original = torch.rand(11).double() if class_weights else None, F.linear_cross_entropy
    loss = nn.LinearCrossEntropyLoss(3, 11, weight=weights, options=nn.LinearCrossEntropyOptions(batch_chunk_size=7))
    model, (ids, labels) = LanguageModel(lambda h, head, y: head(h.flatten(0, 1), y.flatten()), "trainable"), batch()
    model.head = loss.double()
    each = F.cross_entropy(loss.linear(model(ids)).mT, labels, weights, reduction="none").sum(1)
    each = each / ((labels >= 0).sum() if weights is None else weights[labels[labels >= 0]].sum())
    expected = [flat(torch.autograd.grad(own, trainable(model), retain_graph=True)) for own in each]
    assert_same(flat(extracted(model, (ids, labels), ext.BatchGrad())[0], 1), torch.stack(expected))
    with pytest.raises(errors.CoupledSamplesError):
        extracted(model, (ids, labels), ext.ClippedGradSum(1.0))
    assert F.linear_cross_entropy is original


class OwnBackward(torch.autograd.Function):
    """As Liger's loss does, it finds the gradients in the forward pass."""

    @staticmethod
    def forward(ctx, rows, weight, labels):
        log_p = (rows @ weight.T).log_softmax(1)
        slopes = log_p.exp() - F.one_hot(labels, len(weight))
        ctx.save_for_backward(slopes @ weight, slopes.T @ rows)
        return F.nll_loss(log_p, labels, reduction="sum")

    @staticmethod
    def backward(ctx, grad):
        return *(grad * each for each in ctx.saved_tensors), None


@pytest.mark.parametrize(
    ("head", "extension"), [("tied", ext.BatchL2Grad()), ("tied", ext.DiagGGNMC()), ("frozen", ext.DiagGGNMC())]
)
def test_a_backward_of_its_own_is_refused_by_name(head, extension):
    model = LanguageModel(lambda h, head, y: OwnBackward.apply(h.flatten(0, 1), head.weight, y.flatten()), head)
    with pytest.raises(errors.BackjacError, match="OwnBackward.*linear_cross_entropy"):
        extracted(model, torch.randint(11, (2, 4, 5)), extension)


def test_chunks_in_order_need_no_values():
    model, (ids, labels) = (
        LanguageModel(by_module, "trainable").to("meta"),
        torch.zeros(2, 4, 5, dtype=int, device="meta"),
    )
    assert [norms.shape for norms in extracted(model, (ids, labels), ext.BatchL2Grad())[0]] == [(4,)] * 5


def test_rows_that_mix_samples_are_refused():
    model = LanguageModel(lambda hidden, *rest: labelled_tokens(hidden + hidden.roll(1, 0), *rest), "trainable")
    with pytest.raises(errors.CoupledSamplesError):
        extracted(model, batch(), ext.BatchL2Grad())
