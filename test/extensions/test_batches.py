"""Which backward passes count as one batch under ``accumulate=True``, and what earlier batches leave behind."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import extensions as ext
from backjac.errors import UnsupportedError
from test.engine.helpers import loop, mlp, stored

close = torch.testing.assert_close
MAX_NORM = 0.3


def losses(output, y):
    return F.cross_entropy(output, y, reduction="none")


def first_order():
    return ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.ClippedGradSum(MAX_NORM)


def assert_first_order(model, grads):
    norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
    for p, g in zip(model.parameters(), grads.values()):
        clipped = torch.tensordot((MAX_NORM / norms).clamp(max=1), g, 1)
        expected = [g, g.flatten(1).square().sum(1), g.square().sum(0), g.var(0, correction=0), clipped]
        close([getattr(p, extension.attribute) for extension in first_order()], expected)


def heads(device):
    """A trunk and two heads, which are called one by one."""
    parts = {"trunk": nn.Linear(3, 6), "a": nn.Linear(6, 4), "b": nn.Linear(6, 4)}
    return backjac.extend(nn.ModuleDict(parts).to(device, torch.float64)), *mlp(device)[1:]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clips", [True, False])
def test_an_optimizer_of_a_part_of_the_model_starts_a_new_batch(clips, set_to_none, device):
    model, x, y = mlp(device)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad(set_to_none)
        grads = loop(losses(model(x), y), model)
        with backjac.extract(*first_order(), accumulate=True):
            for inputs, labels in zip(x.split(3), y.split(3)):
                losses(model(inputs), labels).sum().backward()
        assert_first_order(model, grads)
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def test_a_gradient_that_is_zero_by_itself_is_no_zero_grad(device):
    model, x, y = mlp(device)
    nn.init.zeros_(model[2].weight)  # as LoRA starts
    for _ in range(2):
        with backjac.extract(ext.BatchL2Grad(), accumulate=True):
            losses(model(x), y).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert len(model[0].weight.batch_l2) == 10


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_training_loop_inside_one_block(set_to_none, device):
    model, x, y = mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for_each_step = backjac.extract(ext.BatchL2Grad(), accumulate=True)
    with for_each_step:
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            for _ in range(2):
                losses(model(x), y).sum().backward()
            assert len(model[0].weight.batch_l2) == 10
            optimizer.step()


def test_zero_grad_without_a_step_does_not_end_the_batch_of_a_block(device):
    model, x, y = mlp(device)
    with pytest.warns(UserWarning, match="open a new block"), backjac.extract(ext.BatchL2Grad(), accumulate=True):
        for _ in range(2):
            model.zero_grad()
            losses(model(x), y).sum().backward()
    assert len(model[0].weight.batch_l2) == 10


@pytest.mark.parametrize("stated", [lambda shares: shares, backjac.per_sample], ids=["extended", "stated"])
def test_backward_passes_of_one_forward_pass_are_the_same_samples(stated, device):
    model, x, y = mlp(device)
    terms = [losses, lambda out, _: out.square().sum(1), lambda out, _: out[:, 0]]
    shares = sum(term(model(x), y) for term in terms)
    grads = loop(shares, model)
    with backjac.extract(*first_order(), accumulate=True):
        for inputs, labels in zip(x.split(2), y.split(2)):
            output = model(inputs)
            for term in terms:
                stated(term(output, labels)).sum().backward(retain_graph=term is not terms[-1])
    assert_first_order(model, grads)
    close(stored(model, "grad"), {name: g.sum(0) for name, g in grads.items()})


def test_terms_that_cannot_be_joined_are_refused_unless_the_quantity_adds_up(device):
    model, x, y = mlp(device)

    def twice(extension):
        model.zero_grad()
        loss = losses(model(x), y).sum()
        for _ in range(2):
            with backjac.extract(extension, accumulate=True):
                loss.backward(retain_graph=True)

    with pytest.raises(UnsupportedError, match="call backward once"):
        twice(ext.ClippedGradSum(1.0))
    twice(ext.DiagGGNExact())
    doubled = stored(model, "diag_ggn_exact")
    with backjac.extract(ext.DiagGGNExact()):
        (2 * losses(model(x), y).sum()).backward()
    close(doubled, stored(model, "diag_ggn_exact"))


def test_a_partly_shared_forward_pass_draws_a_warning(device):
    model, x, y = heads(device)
    hidden = model.trunk(x)
    with pytest.warns(UserWarning, match="call backward once"), backjac.extract(ext.BatchL2Grad(), accumulate=True):
        for head in (model.a, model.b):
            losses(head(hidden), y).sum().backward(retain_graph=True)


def test_a_head_that_sits_out_a_micro_batch_has_zeros_for_it(device):
    model, x, y = heads(device)
    routes = [(model.a, slice(2)), (model.b, slice(2, 3)), (model.a, slice(3, 5))]
    grads = loop(torch.cat([losses(head(model.trunk(x[rows])), y[rows]) for head, rows in routes]), model)
    others = ext.BatchDiagGGNExact(), ext.SqrtGGNExact(), ext.BatchDiagHessian()
    for _ in range(2):
        model.zero_grad()
        with warnings.catch_warnings(), backjac.extract(*first_order(), *others, accumulate=True):
            warnings.simplefilter("error")
            for head, rows in routes:
                losses(head(model.trunk(x[rows])), y[rows]).sum().backward()
        assert_first_order(model, grads)
        bias = model.b.bias
        assert bias.diag_ggn_exact_batch.any(1).tolist() == [False, False, True, False, False]
        close([bias.sqrt_ggn_exact.square().sum(0), bias.diag_h_batch], [bias.diag_ggn_exact_batch] * 2)
    model.zero_grad()
    with backjac.extract(*first_order(), accumulate=True):
        losses(model.a(model.trunk(x)), y).sum().backward()
    assert not hasattr(model.b.weight, "clipped_grad_sum")


@pytest.mark.parametrize("how", ["frozen", "not called"])
def test_no_parameter_keeps_the_result_of_an_earlier_batch(how, device):
    model, x, y = mlp(device)
    with backjac.extract(ext.BatchL2Grad()):
        losses(model(x), y).sum().backward()
        model[2].requires_grad_(how != "frozen")
        (model if how == "frozen" else model[0])(x[:2]).sum().backward()
    assert len(model[0].weight.batch_l2) == 2 and not vars(model[2].weight)


def test_another_model_and_parameters_left_out_by_inputs_keep_their_results(device):
    (critic, x, y), generator = mlp(device), backjac.extend(nn.Linear(3, 3).to(device, torch.float64))
    with backjac.extract(ext.BatchL2Grad()):
        losses(critic(generator(x)), y).sum().backward()
        generator.zero_grad()
        losses(critic(x[:2]), y[:2]).sum().backward(inputs=[critic[0].weight])
    assert [len(p.batch_l2) for p in (generator.weight, critic[0].weight, critic[2].weight)] == [5, 2, 5]
