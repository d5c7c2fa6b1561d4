"""What cannot be answered is refused by name, and leaves nothing behind."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import backjac
from backjac import _torch, errors
from backjac.extensions import BatchDotGrad, BatchGrad, BatchL2Grad, DiagGGNExact
from test.checks import assert_batch_grad, assert_refused, mlp, shares_of
from test.reference import loop
from test.zoo import Net
from test.zoo.awkward import Scale


@pytest.mark.parametrize("extension", [BatchL2Grad(), DiagGGNExact()])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_in_training(affine, extension, device):
    model, x, y = mlp(device, nn.BatchNorm1d(6, affine=affine))
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, errors.CoupledSamplesError, r"BatchNorm in training mode.*'1'.*eval", extension)
    assert_batch_grad(model, shares_of(model.eval()(x), y))


class Center(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x - x.mean(0))


COUPLINGS = {
    "centre": lambda m, x: x - x.mean(0),
    "only the mean": lambda m, x: x.mean(0).expand_as(x),
    "scale": lambda m, x: x / x.norm(),
    "softmax": lambda m, x: x.softmax(0),
    "cumsum": lambda m, x: x.cumsum(0),
    "mixup": lambda m, x: x + x.flip(0),
    "one pair": lambda m, x: x + x[[0, 1, 2, 3, 3]],
    "faint": lambda m, x: x + 1e-30 * x.roll(1, 0),
    "similarities": lambda m, x: x @ x.T @ x,
    "adjacency": lambda m, x: torch.ones(5, 5).to(x).triu() @ x,
    "sparse adjacency": lambda m, x: torch.ones(5, 5).to(x).triu().to_sparse() @ x,
    "attention": lambda m, x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    "scrambled": lambda m, x: x.T.reshape(5, 6) + x,
    "custom function": lambda m, x: Center.apply(x),
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_hand_written_coupling(name, device):
    model, x, y = mlp(device, Net(COUPLINGS[name]))
    assert_refused(model, F.cross_entropy(model(x), y), errors.CoupledSamplesError, "depend on each other.*module")


@pytest.mark.parametrize("name", ["centre", "softmax", "mixup", "custom function"])
def test_coupling_behind_numpy_is_found_without_labels(name, device):
    core, x, y = mlp(device, Net(COUPLINGS[name]))
    model = backjac.extend(Net(lambda m, x: m.core(x.new_tensor(x.cpu().numpy())), core=core), batch_dim=0)
    assert_refused(model, F.cross_entropy(model(x), y), errors.CoupledSamplesError, "depend on each other")


def test_recurrence_over_the_batch_by_mistake(device):
    model = backjac.extend(nn.GRU(2, 3).to(device))
    assert_refused(model, model(torch.randn(4, 5, 2, device=device))[0].sum(), errors.CoupledSamplesError, "batch_dim")


def test_no_extended_model(device):
    model, x, _ = mlp(device)
    with backjac.disable():
        loss = model(x).sum()
    assert_refused(model, loss, errors.NotExtendedError, "disable")
    assert_refused(model, backjac.unextend(model)(x).sum(), errors.NotExtendedError, "extend")


def _gradient_penalty(model, x, out):
    return torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum(1)


def _hooked(model, x, out):
    seen = []
    model[1].register_forward_hook(lambda *call: seen.append(call[2]))
    return model(x).sum(1) + seen[0].abs().mean(1)


def _disabled(model, x, out):
    with backjac.disable():
        return model(x[:2] + 1).sum()


#: The labels follow these from the input, row by row.
FOLLOWED = [
    _gradient_penalty,
    _hooked,
    lambda model, x, out: F.linear(x + 1, model[0].weight).sum(1),
    lambda model, x, out: (x[:, :1] + model[0].bias).square().sum(1),
    lambda model, x, out: x @ model[0].weight[0],
    lambda model, x, out: (out * model[2].bias).sum(1),
    lambda model, x, out: (out + model[2].bias).sum(1),
    lambda model, x, out: (out + model[2].bias[0]).square().sum(1),
]
LOST = [
    _disabled,
    lambda model, x, out: F.linear(x.detach() + 1, model[0].weight).sum(),
    lambda model, x, out: (x.detach()[:, :1] + model[0].bias).square().sum(),
    lambda model, x, out: (x.detach() @ model[0].weight[0]).sum(),
    lambda model, x, out: (out.detach().T * model[2].bias[:, None]).sum(),
    lambda model, x, out: (model[0].weight @ (x.detach() + 1).T).sum(),
    lambda model, x, out: torch.cdist(x.detach() + 1, model[0].weight).sum(),
    lambda model, x, out: model[0].weight.tanh()[out.argmax(1)].sum(),
    lambda model, x, out: model[2].bias.gather(0, out.argmax(1)).sum(),
    lambda model, x, out: (out.mean(0) * model[2].bias).sum(),
    lambda model, x, out: out.sum() * model[2].bias[0].exp(),
]


@pytest.mark.parametrize("term", FOLLOWED)
def test_a_term_that_bypasses_the_outputs(term, device):
    model, x, _ = mlp(device)
    out = model(x.requires_grad_())
    shares = out.sum(1) + term(model, x, out)
    assert_refused(model, shares.sum(), errors.UnattributableError, r"parameter '\d\.\w+'", DiagGGNExact())
    assert_batch_grad(model, shares)


@pytest.mark.parametrize("extension", [BatchGrad(), DiagGGNExact()])
@pytest.mark.parametrize("term", LOST)
def test_one_whose_samples_cannot_be_told(term, extension, device):
    model, x, _ = mlp(device)
    out = model(x.requires_grad_())
    loss = out.square().sum() + term(model, x, out)
    assert_refused(model, loss, errors.UnattributableError, r"parameter '\d\.\w+'", extension)


def test_bad_batches(device):
    model, x, _ = mlp(device)
    assert_refused(model, model(x).sum() + model(x[:2]).sum(), errors.BatchError, r"\[2, 5\]")
    assert_refused(model, model(x[:0]).sum(), errors.BatchError, "empty")
    assert_refused(model, model(x).sum(), errors.SubsamplingError, "index 5.*5 samples", BatchGrad([0, 5]))
    assert_refused(model, backjac.extend(model, batch_dim=2)(x).sum(), errors.BatchError, "batch_dim")


def test_bad_arguments():
    for extension, match in [(BatchGrad, r"BatchGrad\(\)"), ("BatchGrad", "instances")]:
        with pytest.raises(TypeError, match=match):
            backjac.extract(extension)
    with pytest.raises(TypeError, match="instance"):
        backjac.extend(nn.MSELoss)
    with pytest.raises(TypeError, match="batch_dim"):
        backjac.extend(nn.MSELoss(), batch_dim="time")
    with pytest.raises(TypeError, match="extension_hook"):
        backjac.extract(extension_hook=3)
    with pytest.raises(ValueError, match="grad_batch"):
        backjac.extract(BatchGrad(), BatchGrad([0]))
    with pytest.raises(ValueError, match="empty"):
        BatchGrad([])
    with pytest.raises(ValueError, match="max_norm"):
        backjac.extensions.ClippedGradSum(0)


def test_complex_dtypes(device):
    model = backjac.extend(nn.Linear(2, 2, dtype=torch.cfloat, device=device))
    assert_refused(model, model(model.weight.detach()).abs().sum(), errors.UnsupportedError, "'weight'.*complex")
    model, x, _ = mlp(device)
    backjac.extend(model.append(Net(lambda m, x: torch.fft.fft(x))))
    assert_refused(model, model(x).abs().sum(), errors.UnsupportedError, "output.*complex")


def test_a_stack_of_seeds(device):
    model, x, _ = mlp(device)
    with pytest.raises(errors.UnsupportedError, match="is_grads_batched"), backjac.extract(BatchGrad()):
        torch.autograd.grad(model(x).sum(1), model[0].weight, torch.eye(5).to(x), is_grads_batched=True)


@pytest.mark.parametrize(("changed", "match"), [(lambda m, x: x, "'0'"), (lambda m, x: m[2].weight, "'2'")])
def test_a_value_changed_in_place(changed, match, device):
    model, x, _ = mlp(device)
    loss = model(x).sum()
    with torch.no_grad():
        changed(model, x).add_(1)
    assert_refused(model, loss, errors.ModifiedValueError, match + ".*in place")


def test_a_graph_that_was_freed(device):
    model, x, _ = mlp(device)
    loss = model(x).sum()
    torch.autograd.grad(loss, list(model.parameters()))
    assert_refused(model, loss, errors.ModifiedValueError, "retain_graph")


def test_a_result_too_large_for_memory(device):
    model, x, _ = mlp(device)
    backjac.set_memory_limit(700)
    try:
        assert_refused(model, model(x).sum(), errors.MemoryLimitError, r"2\.1 kB.*BatchL2Grad")
        assert_refused(model, model(x).sum(), errors.MemoryLimitError, "BatchL2Grad", BatchDotGrad())
    finally:
        backjac.set_memory_limit(None)


def test_a_function_that_runs_a_backward_pass_of_its_own(device):
    class Hidden(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach().requires_grad_(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return ctx.x.grad, None

    model, x, _ = mlp(device, Net(lambda m, x: Hidden.apply(x, m.a), a=nn.Linear(6, 6)))
    assert_refused(model, model(x).sum(), errors.UnsupportedError, r"'1\.a\.\w+'.*backward pass of its own")


@pytest.mark.parametrize(
    "middle", [nn.Tanh(), nn.LayerNorm(6), nn.PReLU(6), Net(lambda m, x: Center.apply(x.T).T ** 3)]
)
def test_nan_stays_in_its_sample(middle, device):
    model, x, y = mlp(device, middle)
    clean = loop(shares_of(model(x), y), model)
    x[1, 0] = torch.nan
    with backjac.extract(BatchGrad(), BatchL2Grad()):
        shares_of(model(x), y).sum().backward()
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.grad_batch[[0, 2, 3, 4]], clean[name][[0, 2, 3, 4]])
        assert p.batch_l2.isnan().tolist() == [False, True, False, False, False]


def test_the_last_resort_warns_once_and_raises_on_nan(device, recwarn):
    model, x, y = mlp(device, Net(lambda m, x: Scale.apply(2, x[None], m.w)[0], w=nn.Parameter(torch.ones(6))))
    for _ in range(2):
        assert_batch_grad(model, shares_of(model(x), y))
    assert [str(w.message)[:15] for w in recwarn if w.category is errors.SlowPathWarning] == ["Parameter '1.w'"]
    before = [(p.grad.clone(), p.grad_batch) for p in model.parameters()]
    x[1, 0] = torch.nan
    with pytest.raises(errors.NonFiniteError, match="one sample at a time"), backjac.extract(BatchGrad()):
        model(x).sum().backward()
    torch.testing.assert_close([(p.grad, p.grad_batch) for p in model.parameters()], before)


def test_a_summary_of_the_batch_is_no_batch_of_one(device):
    model, x, _ = mlp(device)
    backjac.extend(model.append(Net(lambda m, x: (x, x.square().mean(0, keepdim=True)))))
    assert_refused(model, sum(out.sum() for out in model(x)), errors.BatchError, r"\[1, 5\]")


def test_a_loss_without_a_second_derivative(device):
    model, x, y = mlp(device)
    loss = F.ctc_loss(model(x).log_softmax(1).expand(2, -1, -1), y[:, None].clamp(min=1), [2] * 5, [1] * 5)
    assert_refused(model, loss, errors.UnsupportedError, "ctc_loss.*first-order", DiagGGNExact())


@pytest.mark.parametrize("is_mutable", [False, True])
def test_selective_checkpointing_whose_results_are_spoilt(is_mutable, device):
    def forward(m, x):
        contexts = lambda: selective([torch.ops.aten.addmm.default], is_mutable)  # noqa: E731
        return checkpoint(m.core, x, use_reentrant=False, context_fn=contexts)

    model, x, y = mlp(device, Net(forward, core=nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.Linear(6, 6))))
    loss = F.cross_entropy(model(x), y)
    if not is_mutable:
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_refused(model, loss, errors.UnsupportedError, "selective.*context_fn", DiagGGNExact())


def test_a_setting_that_autograd_does_not_record_is_not_guessed():
    node = F.leaky_relu(torch.ones(1, requires_grad=True), 0.5).grad_fn
    assert (_torch.option(node, "negative_slope"), _torch.option(node, "slope", None)) == (0.5, None)
    with pytest.raises(errors.UnsupportedError, match="'slope' for LeakyRelu"):
        _torch.option(node, "slope")
