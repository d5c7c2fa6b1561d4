"""What people do around a backward pass."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.engine import Observer
from backjac.extensions import BatchGrad, BatchL2Grad, DiagGGNExact, Variance
from test import reference
from test.checks import assert_batch_grad, mlp, shares_of, stored
from test.reference import loop
from test.zoo import CASES, Net

close = torch.testing.assert_close


def test_validation_forward_between_forward_and_backward(device):
    model, x, y = mlp(device)
    shares = shares_of(model(x), y)
    model(x[:2] + 1)
    with torch.no_grad():
        model(x[:3])
    assert_batch_grad(model, shares)


def test_scaled_and_summed_terms(device):
    model, x, y = mlp(device)
    out = model(x)
    loss = 3 * F.cross_entropy(out, y) + out.square().sum()
    assert_batch_grad(model, 3 * shares_of(out, y) + out.square().sum(1), loss)


def test_two_forward_passes_add_up_sample_by_sample(device):
    model, x, y = mlp(device)
    assert_batch_grad(model, shares_of(model(x), y) + (model(x + 1) * model(x - 1)).sum(1))


def test_a_loss_across_samples_is_attributed_through_the_outputs(device):
    model, x, _ = mlp(device)
    out = model(x)
    loss = (out @ out.T).logsumexp(1).sum()
    (seed,) = torch.autograd.grad(loss, out, retain_graph=True)
    assert_batch_grad(model, (seed * out).sum(1), loss)


def test_backward_from_a_tensor_with_a_gradient(device):
    model, x, _ = mlp(device)
    out = model(x)
    seed = torch.randn_like(out)
    expected = loop((out * seed).sum(1), model)
    with backjac.extract(BatchGrad()):
        out.backward(seed)
    close(stored(model), expected)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda m: sum(p.square().sum() for p in m.parameters()),
        lambda m: torch.stack([p.norm() for p in [*m.parameters(), m[0].bias]]).sum(),
        lambda m: (m[0].weight @ m[0].weight.T - 1).square().mean(),
        lambda m: ((bias := m[0].bias[:5])[:, None] - bias).square().sum(),  # as long as the batch
        lambda m: backjac.penalty(F.mse_loss(m[2].weight, torch.ones_like(m[2].weight))),
    ],
)
@pytest.mark.parametrize("parametrized", [False, True])
def test_a_weight_penalty_reaches_grad_but_no_sample(penalty, parametrized, device):
    model, x, y = mlp(device)
    if parametrized:
        nn.utils.parametrizations.weight_norm(model[0])
        backjac.extend(model)
    shares = shares_of(model(x), y)
    loss = shares.sum() + 0.1 * penalty(model)
    expected = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_batch_grad(model, shares, loss)
    close([p.grad for p in model.parameters()], expected)


def test_backward_with_inputs_serves_only_those(device):
    model, x, y = mlp(device)
    shares = shares_of(model(x), y)
    expected = loop(shares, model)
    with backjac.extract(BatchGrad()):
        shares.sum().backward(inputs=[model[0].bias])
    close(model[0].bias.grad_batch, expected["0.bias"])
    assert model[2].weight.grad is None and not hasattr(model[2].weight, "grad_batch")


def test_autograd_grad(device):
    model, x, y = mlp(device)
    shares = shares_of(model(x.requires_grad_()), y)
    expected = loop(shares, model)
    with backjac.extract(BatchGrad()):
        torch.autograd.grad(shares.sum(), x, retain_graph=True)  # reaches no parameter, so it is left alone
        assert not hasattr(model[0].bias, "grad_batch")
        grads = torch.autograd.grad(shares.sum(), list(model.parameters()))
    close(stored(model), expected)
    close(grads, [g.sum(0) for g in expected.values()])
    assert all(p.grad is None for p in model.parameters())


def test_second_backward_replaces_results_and_adds_to_grad(device):
    model, x, y = mlp(device)
    shares = shares_of(model(x), y)
    expected, extension = loop(shares, model), BatchGrad()
    with backjac.extract(extension, retain_graph=True):
        shares.sum().backward()
    with backjac.extract(extension):
        (2 * shares.sum()).backward()
    close(stored(model), {name: 2 * g for name, g in expected.items()})
    close(stored(model, "grad"), {name: 3 * g.sum(0) for name, g in expected.items()})
    with pytest.raises(RuntimeError, match="second time"):
        shares.sum().backward()


def test_inputs_hooks_and_other_parameters_get_their_gradients_once(device):
    model, x, y = mlp(device)
    stem, calls = nn.Linear(3, 3).to(x), []
    hidden = stem(x.requires_grad_())
    hidden.retain_grad()
    shares = shares_of(model(hidden), y)
    leaves = [x, stem.weight, model[0].weight]
    expected = torch.autograd.grad(shares.sum(), leaves, retain_graph=True)
    model[0].weight.register_hook(lambda grad: calls.append("tensor"))
    model[0].weight.register_post_accumulate_grad_hook(lambda p: calls.append("accumulated"))
    with backjac.extract(BatchL2Grad()):
        shares.sum().backward()
    close([leaf.grad for leaf in leaves], expected)
    assert calls == ["tensor", "accumulated"] and hidden.grad is not None and not vars(stem.weight)


def test_a_hook_that_reverses_the_gradient_is_honoured(device):
    def reverse(_, x):
        x = x.tanh()
        x.register_hook(torch.neg)
        return x

    model, x, y = mlp(device, Net(reverse))
    assert_batch_grad(model, shares_of(model(x), y))


def test_dropout_in_training(device):
    model, x, y = mlp(device, nn.Dropout(0.5), nn.Tanh())
    assert_batch_grad(model, shares_of(model.train()(x), y))


def test_a_batch_of_one_has_no_other_samples_to_depend_on(device):
    model = backjac.extend(nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh()).to(device, torch.float64))
    assert_batch_grad(model, model(torch.randn(1, 2, 6).to(device, torch.float64)).square().sum((1, 2)))


def test_an_output_that_is_a_view_may_be_changed_in_place(device):
    model, x, _ = mlp(device)
    out = model(x[:, None].repeat(1, 2, 1))
    out /= 3
    assert_batch_grad(model, out.relu_().sum((1, 2)))


def test_an_output_that_is_shared_by_the_samples(device):
    model = Net(lambda m, x: (w := 2 * m.rows, x @ w.T), rows=nn.Parameter(torch.randn(5, 3))).to(device, torch.float64)
    with pytest.raises(backjac.errors.UnattributableError, match="'rows'"), backjac.extract(BatchGrad()):
        sum(out.sum() for out in backjac.extend(model)(mlp(device)[1])).backward()


def test_batch_dim(device):
    model = backjac.extend(nn.LSTM(2, 3).to(device, torch.float64), batch_dim=1)
    out, (hidden, _) = model(torch.randn(4, 4, 2).to(device, torch.float64))
    assert_batch_grad(model, out.square().sum((0, 2)) + hidden.sum((0, 2)))


def test_submodules_called_directly_and_several_models(device):
    model, x, y = mlp(device)
    assert_batch_grad(model, shares_of(model.forward(x), y))
    both = nn.Sequential(backjac.extend(nn.Linear(3, 3).to(x)), model)
    assert_batch_grad(both, shares_of(both(x), y))


def test_a_module_that_returns_a_scalar_is_a_loss(device):
    inner, x, y = mlp(device)
    wrapper = backjac.extend(Net(lambda m, x: F.cross_entropy(m.inner(x), y), inner=inner))
    assert_batch_grad(wrapper, shares_of(inner(x), y), wrapper(x))


def test_dictionary_and_distribution_outputs(device):
    def forward(m, x):
        hidden = m.a(x).tanh()
        return {"hidden": [hidden], "policy": torch.distributions.Normal(m.b(hidden), m.scale.exp())}

    _, x, _ = mlp(device)
    model = backjac.extend(Net(forward, a=nn.Linear(3, 2), b=nn.Linear(2, 3), scale=nn.Parameter(torch.zeros(3))).to(x))
    out = model(x=x)
    assert_batch_grad(model, out["hidden"][0].sum(1) - out["policy"].log_prob(x).sum(1))


def test_a_graph_thousands_of_operations_deep(device):
    def deep(m, x):
        for _ in range(1500):
            x = x + 0.001 * x.sin()
        return x

    model, x, y = mlp(device, Net(deep))
    assert_batch_grad(model, shares_of(model(x), y))


def test_bf16_autocast(device):
    model = backjac.extend(nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 3)).to(device))
    x = torch.randn(8, 2, 8, device=device)
    expected = loop(model.double()(x.double()).square().sum((1, 2)), model)
    with torch.autocast(device.type, torch.bfloat16):
        shares = model.float()(x).float().square().sum((1, 2))
        rounded = loop(shares, model)
        plain = torch.autograd.grad(shares.sum(), list(model.parameters()), retain_graph=True)
        with backjac.extract(BatchGrad(), Variance()):
            shares.sum().backward()
    for (name, p), grad in zip(model.named_parameters(), plain):
        assert p.grad_batch.dtype == p.variance.dtype == p.grad.dtype == torch.float32
        assert (p.grad_batch - expected[name]).norm() < 1.5 * (rounded[name] - expected[name]).norm()
        assert torch.equal(p.grad, grad)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "name",
    [
        "basic/cnn",
        "norm/layer",
        "norm/group",
        "param/weight_norm",
        "attn/encoder_batch_first",
        "share/tied_embedding_head",
        "axis/sorted_then_unsorted",
        "graph/checkpoint",
        "param/layer_scale",
    ],
)
def test_results_are_differentiable_under_create_graph(name, device):
    def gradient_of(case, variances):
        return torch.autograd.grad(
            sum(v.sum() for v in variances), list(case.model.parameters()), materialize_grads=True
        )

    plain, case = CASES[name](), CASES[name]().to(device)
    with reference.twice_differentiable(plain.model):
        grads = loop(reference.loss_shares(plain.loss, plain.model(plain.x), plain.y), plain.model, create_graph=True)
    with backjac.extract(Variance(), BatchL2Grad()):
        case.loss(backjac.extend(case.model)(case.x), case.y).backward(create_graph=True)
    found = [p.variance.sum() + p.batch_l2[0] for p in case.model.parameters()]
    expected = [g.var(0, correction=0).sum() + g[0].square().sum() for g in grads.values()]
    close(gradient_of(case, found), gradient_of(plain, expected), check_device=False)


def test_two_models_in_two_threads(device):
    barrier = threading.Barrier(2, timeout=60)

    def work(job):
        (model, x, y), extension = job
        with backjac.extract(extension):
            barrier.wait()
            for _ in range(10):
                F.cross_entropy(model(x), y).backward()
            barrier.wait()

    jobs = [(mlp(device), BatchGrad()), (mlp(device), BatchL2Grad())]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, jobs))
    (model, x, y), _ = jobs[0]
    close(stored(model), loop(shares_of(model(x), y), model))
    assert [list(vars(job[0][0][0].weight)) for job in jobs] == [["grad_batch"], ["batch_l2"]]


def test_backward_and_its_hooks_in_another_thread(device):
    (model, x, y), (other, *_) = mlp(device), mlp(device)
    shares = shares_of(model(x), y)
    expected = loop(shares, model)
    with backjac.extract(BatchGrad(), DiagGGNExact()), ThreadPoolExecutor(1) as pool:
        pool.submit(shares.sum().backward).result()
        pool.submit(lambda: other(x).sum().backward()).result()  # that thread's own business
    close(stored(model), expected)
    assert other[0].weight.grad is not None and not vars(other[0].weight)


def test_an_observer_and_extract_share_a_pass(device):
    model, x, y = mlp(device)
    received = []
    observer = Observer(backjac.unextend(model), lambda: [BatchGrad()], received.append)
    shares = shares_of(backjac.extend(model)(x), y)
    with backjac.extract(BatchGrad()):
        shares.sum().backward()
    observer.close()
    expected = loop(shares_of(model(x), y), model)
    close(stored(model), expected)
    close([received[0][0][p] for p in model.parameters()], list(expected.values()))
    assert len(received) == 1 and not backjac.unextend(model)._forward_hooks


@pytest.mark.parametrize(
    "name",
    [
        "basic/cnn",
        "convT/2d_groups_dilation",
        "norm/batch_eval",
        "attn/encoder_seq_first",
        "param/class_token",
        "share/tied_embedding_head",
    ],
)
def test_paths_that_read_no_values_run_on_the_meta_device(name):
    case = CASES[name]().to("meta")
    extensions = (
        BatchGrad(),
        Variance(),
        BatchL2Grad(),
        DiagGGNExact(),
        backjac.extensions.KFAC(),
        backjac.extensions.ClippedGradSum(1),
    )
    with backjac.extract(*extensions):
        F.cross_entropy(backjac.extend(case.model)(case.x), case.y, reduction="sum").backward()
    for p in case.model.parameters():
        assert p.grad_batch.shape == (len(case.x), *p.shape) and p.diag_ggn_exact.shape == p.shape
        assert all(t.is_meta for t in (p.grad, p.grad_batch, p.variance, p.batch_l2, p.clipped_grad_sum, *p.kfac))


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x.to_sparse()),
        lambda m, x: (p := torch.eye(4).to(x).roll(1, 0)).T.to_sparse() @ (p @ m.a(x)),
        lambda m, x: torch.cdist(x, F.normalize(m.a.weight)),
    ],
)
def test_sparse_factors_and_a_computed_weight_in_the_shape_of_the_output(forward, device):
    model = backjac.extend(Net(forward, a=nn.Linear(4, 4)).to(device, torch.float64))
    assert_batch_grad(model, model(torch.randn(4, 4, dtype=torch.float64).to(device)).square().sum(1))


@pytest.mark.skipif(not hasattr(torch.utils.checkpoint, "GraphExecGroup"), reason="needs a newer PyTorch")
def test_a_checkpointed_region_is_recomputed_once_more_however_deep(device):
    core, runs = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(6, 6), nn.LayerNorm(6)))), []
    core[0].register_forward_hook(lambda *_: runs.append(None))
    region = Net(lambda m, x: torch.utils.checkpoint.checkpoint(m.core, x, use_reentrant=False), core=core)
    model, x, y = mlp(device, region)
    shares = shares_of(model(x), y)
    expected = loop(shares, model)
    runs.clear()
    with backjac.extract(BatchGrad()):
        shares.sum().backward()
    close(stored(model), expected)
    assert len(runs) == 2
