"""Which backward passes count as one batch under ``accumulate=True``, and what earlier batches leave behind."""

import contextlib
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import extensions as ext
from backjac.engine import without_listeners
from backjac.errors import BatchError, UnsupportedError
from test.checks import mlp, stored
from test.reference import loop
from test.zoo import Net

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


def test_an_optimizer_of_one_inner_layer_starts_a_new_batch(device):
    model, x, y = mlp(device, *(nn.Linear(6, 6) for _ in range(4)))
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        with backjac.extract(ext.BatchL2Grad(), accumulate=True):
            losses(model(x), y).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert len(model[0].weight.batch_l2) == 5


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


def overwrite(model):
    for p in model.parameters():
        p.grad = p.clipped_grad_sum + 0.1 * torch.randn_like(p)


def descend(model):
    for p in model.parameters():
        p.data.sub_(0.1 * p.clipped_grad_sum)


#: Ways to drop or replace ``.grad``, and ways to step. Those through ``.data`` and the fused one change no version.
ON_GRAD = {
    "zero_grad": nn.Module.zero_grad,
    "zeros": lambda model: model.zero_grad(set_to_none=False),
    "zeros through data": lambda model: [p.grad.data.zero_() for p in model.parameters()],
    "overwritten": overwrite,
    "overwritten through data": lambda model: [p.grad.data.copy_(p.clipped_grad_sum) for p in model.parameters()],
}
STEPS = {
    "plain": lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(),
    "through data": descend,
}


def two_passes(model, x, y, between, one_block):
    """Returns the second pass's per-sample gradients."""
    block = backjac.extract(*first_order(), accumulate=True)
    with block if one_block else contextlib.nullcontext():
        for rows in slice(2), slice(2, None):
            with without_listeners():
                grads = loop(losses(model(x[rows]), y[rows]), model)
            with contextlib.nullcontext() if one_block else block:
                losses(model(x[rows]), y[rows]).sum().backward()
            for action in between if rows.start is None else ():
                action(model)
    return grads


@pytest.mark.parametrize("one_block", [True, False])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("on_grad", ON_GRAD)
def test_a_step_ends_the_batch(on_grad, step, one_block, device):
    model, x, y = mlp(device)
    assert_first_order(model, two_passes(model, x, y, [STEPS[step], ON_GRAD[on_grad]], one_block))


@pytest.mark.parametrize("on_grad", list(ON_GRAD)[:3])
def test_without_a_step_zero_grad_ends_the_batch_only_between_blocks(on_grad, device):
    model, x, y = mlp(device)
    assert_first_order(model, two_passes(model, x, y, [ON_GRAD[on_grad]], one_block=False))
    model.zero_grad()
    with pytest.raises(UnsupportedError, match="cleared.*open a new extract block"):
        two_passes(model, x, y, [ON_GRAD[on_grad]], one_block=True)
    assert len(model[0].weight.batch_l2) == 2


@pytest.mark.parametrize("one_block", [True, False])
@pytest.mark.parametrize("action", [overwrite, *STEPS.values()], ids=["overwritten", *STEPS])
def test_half_a_step_is_refused(action, one_block, device):
    model, x, y = mlp(device)
    with pytest.raises(UnsupportedError, match="cannot tell"):
        two_passes(model, x, y, [action], one_block)


@pytest.mark.parametrize("step", ["plain", "fused"])
def test_results_that_are_logged_every_few_steps(step, device):
    model, x, y = mlp(device)
    for _ in range(3):
        grads = loop(losses(model(x), y), model)
        with backjac.extract(*first_order(), accumulate=True):
            for inputs, labels in zip(x.split(3), y.split(3)):
                losses(model(inputs), labels).sum().backward()
        assert_first_order(model, grads)
        for _ in range(2):
            model.zero_grad()
            losses(model(x), y).sum().backward()
            STEPS[step](model)


def test_a_step_through_data_is_seen_in_a_large_weight_with_idle_inputs(device):
    model, x = backjac.extend(nn.Linear(784, 64, bias=False).to(device)), F.pad(torch.randn(3, 20, 20), [4] * 4)
    for _ in range(2):
        with backjac.extract(ext.ClippedGradSum(1.0), ext.BatchL2Grad(), accumulate=True):
            model(x.flatten(1).to(device)).sum().backward()
        assert len(model.weight.batch_l2) == 3
        descend(model)
        ON_GRAD["zeros through data"](model)


@pytest.mark.parametrize("one_block", [True, False])
@pytest.mark.parametrize("on_grad", ["zero_grad", "zeros through data", None])
@pytest.mark.parametrize("step", ["fused", "through data"])
def test_a_step_of_any_one_layer_is_seen_without_versions(step, on_grad, one_block, device):
    _, x, y = mlp(device)
    layers = nn.Linear(3, 4), *(nn.Linear(4, 4) for _ in range(5))
    model = backjac.extend(nn.Sequential(*layers).to(device, torch.float64))
    between = [lambda _: STEPS[step](layers[1]), *([lambda _: ON_GRAD[on_grad](layers[1])] if on_grad else [])]
    if on_grad:
        assert_first_order(model, two_passes(model, x, y, between, one_block))
    else:
        with pytest.raises(UnsupportedError, match="parameters were changed"):
            two_passes(model, x, y, between, one_block)


def test_a_step_through_data_is_seen_in_a_few_rows_of_a_table(device):
    model = backjac.extend(nn.Embedding(5000, 8).to(device))
    for _ in range(2):
        with backjac.extract(ext.ClippedGradSum(1.0), ext.BatchL2Grad(), accumulate=True):
            model(torch.tensor([1, 2, 3], device=device)).square().sum().backward()
        assert len(model.weight.batch_l2) == 3
        descend(model)
        ON_GRAD["zeros through data"](model)


def test_steps_that_never_write_grad(device):
    model, x, y = mlp(device)
    for _ in range(2):
        grads = loop(losses(model(x), y), model)
        with backjac.extract(*first_order(), accumulate=True):
            for inputs, labels in zip(x.split(3), y.split(3)):
                torch.autograd.grad(losses(model(inputs), labels).sum(), list(model.parameters()))
        assert_first_order(model, grads)
        descend(model)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_scaler_skips_ends_the_batch(fused, device):
    model, x, y = mlp(device)
    model, x, scaler = model.float(), x.float(), torch.amp.GradScaler(device.type, 2.0**24, backoff_factor=2.0**-8)
    optimizer, finite = torch.optim.AdamW(model.parameters(), fused=fused), []
    with backjac.extract(ext.BatchL2Grad(), accumulate=True):
        for _ in range(4):
            for _ in range(2):
                with torch.autocast(device.type, torch.float16):
                    loss = losses(model(x).float(), y).sum()
                scaler.scale(loss).backward()
            assert len(model[0].weight.batch_l2) == 10
            finite.append(all(p.grad.isfinite().all() for p in model.parameters()))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert not finite[0] and finite[-1]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_that_renormalises_itself_makes_no_step(sparse, device):
    model = backjac.extend(nn.Embedding(5, 3, max_norm=0.1, sparse=sparse).to(device))
    for index in range(3):
        with backjac.extract(ext.BatchL2Grad(), accumulate=True):
            model(torch.tensor([index], device=device)).sum().backward()
    assert model.weight.batch_l2.tolist() == pytest.approx([3, 3, 3])


@pytest.mark.parametrize("step", STEPS)
def test_results_of_other_extensions_last_until_the_next_step(step, device):
    model, x, y = mlp(device)
    for extension in ext.DiagGGNExact(), ext.Variance(), ext.ClippedGradSum(1.0), ext.ClippedGradSum(1.0):
        model.zero_grad()
        with backjac.extract(extension):
            losses(model(x), y).sum().backward()
    assert set(vars(model[0].weight)) == {"diag_ggn_exact", "variance", "clipped_grad_sum"}
    STEPS[step](model)
    with backjac.extract(ext.BatchL2Grad()):
        losses(model(x), y).sum().backward()
    assert all(list(vars(p)) == ["batch_l2"] for p in model.parameters())


@pytest.mark.parametrize("separately", [False, True])
def test_a_head_that_was_not_called_loses_its_results(separately, device):
    model, x, y = heads(device)
    for part in backjac.unextend(model).values() if separately else ():
        backjac.extend(part)
    for head in model.a, model.b:
        with backjac.extract(ext.ClippedGradSum(1.0)):
            losses(head(model.trunk(x)), y).sum().backward()
    assert not vars(model.a.weight) and vars(model.b.weight)


def test_parts_with_passes_of_their_own_keep_their_results_until_a_step(device):
    model, _, y = heads(device)

    def backward(head):
        with backjac.extract(ext.ClippedGradSum(1.0)):
            losses(head(torch.randn(5, 6).to(head.weight)), y).sum().backward()

    backward(model.a)
    backward(model.b)
    assert vars(model.a.weight)
    STEPS["fused"](model)
    backward(model.b)
    assert not vars(model.a.weight)


@pytest.mark.parametrize("step", ["fused", "through data"])
def test_a_step_of_an_inner_layer_removes_the_results_of_other_extensions(step, device):
    model, x, _ = mlp(device, nn.Linear(6, 6))
    with backjac.extract(ext.ClippedGradSum(1.0)):
        model(x).square().sum().backward()
    STEPS[step](model[1])
    with backjac.extract(ext.BatchL2Grad()):
        model(x).square().sum().backward()
    assert all(list(vars(p)) == ["batch_l2"] for p in model.parameters())


def test_threads_with_a_model_and_a_block_each(device):
    def work(case):
        model, x, y, grads = case
        for _ in range(40):
            model.zero_grad()
            with backjac.extract(ext.BatchGrad(), accumulate=True):
                for inputs, labels in zip(x.split(3), y.split(3)):
                    losses(model(inputs), labels).sum().backward()
            close(stored(model), grads)
            backjac.extend(nn.Linear(1, 1))

    cases = [(model, x, y, loop(losses(model(x), y), model)) for model, x, y in (mlp(device) for _ in range(4))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, cases))
    finally:
        sys.setswitchinterval(interval)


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


def test_heads_on_one_trunk_with_a_backward_pass_each_are_the_same_samples(device):
    model, x, y = heads(device)
    grads = loop(sum(losses(head(model.trunk(x).tanh()), y) for head in (model.a, model.b)), model)
    with backjac.extract(*first_order(), accumulate=True):
        for inputs, labels in zip(x.split(3), y.split(3)):
            hidden = model.trunk(inputs).tanh()
            for head in (model.a, model.b):
                losses(head(hidden), labels).sum().backward(retain_graph=head is model.a)
    assert_first_order(model, grads)


@pytest.mark.parametrize("stated", [False, True])
def test_heads_on_different_rows_of_one_trunk_are_all_samples_or_refused(stated, device):
    model, x, y = heads(device)[0], torch.randn(6, 3, device=device).double(), torch.randint(4, (6,), device=device)
    parts, ids = [(model.a, slice(3)), (model.b, slice(3, 6))], torch.arange(6, device=device)
    hidden = model.trunk(x).tanh()
    grads = loop(torch.cat([losses(head(hidden[rows]), y[rows]) for head, rows in parts]), model)
    with backjac.extract(*first_order(), accumulate=True):
        hidden = model.trunk(x).tanh()
        outputs = [head(hidden[rows]) for head, rows in parts]
        if stated:
            outputs = [backjac.per_sample(output, ids[rows]) for output, (_, rows) in zip(outputs, parts)]
        first, second = (losses(output, y[rows]).sum() for output, (_, rows) in zip(outputs, parts))
        first.backward(retain_graph=True)
        try:
            second.backward()
        except BatchError:
            assert not stated and model.b.weight.grad is None
            return
    assert_first_order(model, grads)


def test_micro_batches_that_share_a_computed_weight_are_different_samples(device):
    class Product(nn.Module):
        def forward(self, x, weight):
            return x @ weight

    parts = {"maker": Net(lambda m, _: m.w.tanh(), w=nn.Parameter(torch.randn(3, 4))), "user": Product()}
    model, (_, x, y) = backjac.extend(nn.ModuleDict(parts).to(device, torch.float64)), mlp(device)
    weight = model.maker(None)
    grads = loop(losses(model.user(x, weight), y), model)
    with backjac.extract(*first_order(), accumulate=True):
        for inputs, labels in zip(x.split(4), y.split(4)):
            losses(model.user(inputs, weight), labels).sum().backward(retain_graph=True)
    assert_first_order(model, grads)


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
