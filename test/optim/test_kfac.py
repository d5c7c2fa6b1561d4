import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.errors import UnsupportedError
from backjac.optim import KFAC, SkippedStepWarning
from test import reference
from test.optim.training import batch, flat, mlp, train
from test.zoo import CASES

PLAIN = {"fisher": "exact", "momentum": 0.0, "norm_constraint": None}


def layer_jacobians(model, x, y):
    """For each layer of `mlp`: inputs with a 1 [N, I], output gradients [V, N, O] of a root, the gradient [O, I]."""
    first = model[0](x)
    out = model[2](first.tanh())
    p = out.detach().softmax(1)
    values, vectors = torch.linalg.eigh((p.diag_embed() - p[:, :, None] * p[:, None]) / len(x))
    root = (vectors * values.clamp_min(0).sqrt()[:, None]).permute(2, 0, 1)
    result = []
    for layer, inputs, outputs in [(model[0], x, first), (model[2], first.detach().tanh(), out)]:
        pulled = torch.stack([torch.autograd.grad(out, outputs, column, retain_graph=True)[0] for column in root])
        weight, bias = torch.autograd.grad(F.cross_entropy(out, y), list(layer.parameters()), retain_graph=True)
        result.append((F.pad(inputs, (0, 1), value=1.0), pulled, torch.cat([weight, bias[:, None]], 1)))
    return result, root.square().sum()


def dense_direction(model, x, y, damping, corrected=False):
    """The natural gradient by its definition, its squared norm, and the trace of the loss's Hessian."""
    layers, loss_trace = layer_jacobians(model, x, y)
    factors = [(torch.einsum("vni,vnj->ij", g, g), a.T @ a / len(a)) for a, g, _ in layers]
    damping = damping * sum(b.trace() * a.trace() for b, a in factors) / len(flat(model))
    parts, norm = [], 0
    for (b, a), (inputs, pulled, gradient) in zip(factors, layers):
        pi = (a.diagonal().mean() / b.diagonal().mean()).sqrt()
        eye_b, eye_a = torch.ones_like(b[0]).diag(), torch.ones_like(a[0]).diag()
        block = torch.kron(b + damping.sqrt() / pi * eye_b, a + damping.sqrt() * pi * eye_a)
        if corrected:
            basis = torch.kron(torch.linalg.eigh(b)[1].contiguous(), torch.linalg.eigh(a)[1].contiguous())
            rows = torch.einsum("vno,ni->vnoi", pulled, inputs).reshape(-1, len(basis))
            error = basis.T @ (rows.T @ rows - torch.kron(b, a)) @ basis
            block = block + basis @ error.diagonal().diag() @ basis.T
        direction = torch.linalg.solve(block, gradient.flatten()).view_as(gradient)
        parts += [direction[:, :-1].flatten(), direction[:, -1]]
        norm += (direction * gradient).sum()
    return torch.cat(parts), norm, loss_trace


@pytest.mark.parametrize("ekfac", [False, True])
def test_the_step_is_the_damped_natural_gradient(ekfac, device):
    model = mlp(device)
    expected = flat(model) - 0.15 * dense_direction(model, *batch(device), 0.01)[0]
    torch.testing.assert_close(train(model, KFAC(model, ekfac=ekfac, **PLAIN), [0]), expected)


def test_ekfac_corrects_the_eigenvalues(device):
    model = mlp(device)
    expected = flat(model) - dense_direction(model, *batch(device), 0.01, corrected=True)[0]
    optimizer = KFAC(model, lr=0.0, ekfac=True, factor_decay=0.0, **PLAIN)
    train(model, optimizer, [0, 0])
    optimizer.param_groups[0]["lr"] = 1.0
    torch.testing.assert_close(train(model, optimizer, [0]), expected)


def test_sampling_converges_to_the_exact_step(device):
    model = mlp(device)
    start, direction = flat(model), dense_direction(model, *batch(device), 0.01)[0]
    step = start - train(model, KFAC(model, lr=1.0, norm_constraint=None, mc_samples=2000), [0])
    assert (step - direction).norm() < 0.04 * direction.norm()


def test_the_norm_constraint(device):
    model = mlp(device)
    direction, norm, loss_trace = dense_direction(model, *batch(device), 0.01)
    clip = 0.3 * (loss_trace / norm).sqrt()
    expected, optimizer = flat(model) - 0.15 * clip * direction, KFAC(model, fisher="exact", norm_constraint=0.3)
    torch.testing.assert_close(train(model, optimizer, [0]), expected)
    assert optimizer.clip_factor == pytest.approx(clip.item()) and clip < 1


def test_the_constraint_widens_for_distant_targets(device):
    model, (x, _) = nn.Linear(4, 1).to(device, torch.float64), batch(device, size=64)
    nn.init.zeros_(model.weight)
    optimizer, y = KFAC(model), 1000 + 300 * x[:, :1]
    for _ in range(120):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    assert F.mse_loss(model(x), y) < 1


def test_nesterov_momentum(device):
    """The curvature of a linear model is constant, so the steps follow a recurrence."""
    model, (x, _) = nn.Linear(4, 1).to(device, torch.float64), batch(device)
    inputs, y, theta = F.pad(x, (0, 1), value=1.0), x[:, 0].sin(), flat(model)
    optimizer, mean = KFAC(model, damping=1e-30, fisher="exact", norm_constraint=None), 0
    for step in range(1, 5):
        optimizer.zero_grad()
        F.mse_loss(model(x)[:, 0], y).backward()
        optimizer.step()
        gradient = inputs.T @ (inputs @ theta - y)
        mean = 0.8 * mean + 0.2 * gradient
        ahead = (0.8 * mean + 0.2 * gradient) / (1 - 0.8 ** (step + 1))
        theta = theta - 0.15 * torch.linalg.solve(inputs.T @ inputs, ahead)
    torch.testing.assert_close(flat(model), theta)


class InputMajor(nn.Module):
    """A layer that stores its weight as [in, out], like GPT-2's."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), copy.deepcopy(linear.bias)

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("ekfac", [False, True])
@pytest.mark.parametrize("kind", ["input-major", "convolution"])
def test_the_form_of_a_layer_does_not_matter(kind, ekfac, device):
    model, other, (x, _) = mlp(device), mlp(device), batch(device)
    if kind == "input-major":
        other[0], other[2] = InputMajor(other[0]), InputMajor(other[2])
    else:
        convolution = nn.Conv1d(2, 6, 2).to(x)
        convolution.load_state_dict({"weight": other[0].weight.view(6, 2, 2), "bias": other[0].bias})
        other[0] = nn.Sequential(nn.Unflatten(1, (2, 2)), convolution, nn.Flatten())
    for each in (model, other):
        train(each, KFAC(each, fisher="exact", ekfac=ekfac), range(3))
    torch.testing.assert_close(other(x), model(x))


@pytest.mark.parametrize("ekfac", [False, True])
def test_accumulation_equals_the_joined_batch(ekfac, device):
    model, joined = mlp(device), mlp(device)
    optimizer = KFAC(model, fisher="exact", ekfac=ekfac)
    for step in range(3):
        optimizer.zero_grad()
        for x, y in zip(*(part.split([3, 9]) for part in batch(device, seed=step))):
            (F.cross_entropy(model(x), y, reduction="sum") / 12).backward()
        optimizer.step()
    torch.testing.assert_close(flat(model), train(joined, KFAC(joined, fisher="exact", ekfac=ekfac), range(3)))


def test_factors_and_inverses_keep_their_periods(device):
    model = mlp(device)
    optimizer, changes = KFAC(model, factor_period=2, inverse_period=3), {"factors": [], "inverses": []}
    for step in range(28):
        before = dict(optimizer.state[model[0].weight])
        train(model, optimizer, [step])
        for name, steps in changes.items():
            steps += [step] * (optimizer.state[model[0].weight][name] is not before.get(name))
    assert changes["factors"] == [*range(10), *range(10, 28, 2)]
    assert changes["inverses"] == [*range(10), *range(10, 20, 2), 21, 24, 27]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 4, 3, padding=1), nn.Linear(4, 5)
        self.block = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)
        )

    def forward(self, ids):
        x = self.stem(ids.view(-1, 1, 2, 2).to(self.stem.weight.dtype))
        return self.head((x + self.block(x)).mean((2, 3)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(5, 8), nn.Parameter(torch.zeros(4, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head = nn.Linear(8, 5)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        return self.head(self.layer(self.tokens(ids) + self.positions)[:, 0])


@pytest.mark.parametrize("kind", [ResNet, Transformer])
@pytest.mark.parametrize("options", [{}, {"ekfac": True}, {"max_factor_size": 5, "ekfac": True}, {"closure": True}])
def test_every_parameter_is_trained(kind, options, device):
    model, ids = kind().to(device), torch.randint(5, (32, 4)).to(device)
    options = dict(options)
    use_closure = options.pop("closure", False)
    start, optimizer, losses = copy.deepcopy(model), KFAC(model, **options), []
    for _ in range(25):
        if use_closure:
            losses.append(optimizer.step(lambda: F.cross_entropy(model(ids), ids[:, 0])))
        else:
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(ids), ids[:, 0]))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < 0.6 * losses[0]
    assert not any(torch.equal(old, new) for old, new in zip(start.parameters(), model.parameters()))
    for name, buffer in model.named_buffers():
        assert "num_batches" not in name or buffer == 25


@pytest.mark.filterwarnings("error::backjac.optim.SkippedStepWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", sorted(set(CASES) - {"graph/checkpoint_reentrant"}))
def test_the_zoo_is_trained(name, device):
    case = CASES[name]().to(device)
    optimizer, losses = KFAC(case.model, lr=0.01, ekfac=True), []
    start = [parameter.detach().clone() for parameter in case.model.parameters()]
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(case.loss(case.model(case.x), case.y))
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
    for old, new in zip(start, case.model.parameters()):
        assert new.grad is None or new.grad.to_dense().abs().max() < 1e-9 or not torch.equal(old, new)


def test_a_weight_that_starts_at_zero(device):
    model = mlp(device)
    nn.init.zeros_(model[2].weight)
    start = flat(model)
    assert (train(model, KFAC(model), range(3)) != start).all()


def test_sparse_gradients(device):
    ids, results = torch.tensor([0, 2, 2, 1], device=device), []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = nn.Embedding(4, 3, sparse=sparse).to(device)
        optimizer = KFAC(model)
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        results.append(flat(model))
    torch.testing.assert_close(*results)


def test_a_loss_without_curvature_is_refused(device):
    model, (x, _) = mlp(device), batch(device)
    optimizer, start = KFAC(model), flat(model)
    F.huber_loss(model(x), 100 + x[:, :3]).backward()
    with pytest.raises(UnsupportedError, match="no curvature"):
        optimizer.step()
    assert torch.equal(flat(model), start)


def test_a_first_batch_without_labels_is_passed_over(device):
    model, (x, y) = mlp(device), batch(device)
    optimizer, start = KFAC(model), flat(model)
    F.cross_entropy(model(x), torch.full_like(y, -100), reduction="sum").backward()
    optimizer.step()
    assert not optimizer.accepted and torch.equal(flat(model), start)
    assert (train(model, optimizer, [0]) != start).all()


def test_rank_deficient_float32_factors(device):
    model, (x, y) = nn.Linear(64, 3).to(device), batch(device, size=2, dtype=torch.float32)
    optimizer = KFAC(model, damping=1e-30)
    F.cross_entropy(model(x.repeat(1, 16)), y).backward()
    optimizer.step()
    assert optimizer.accepted and flat(model).isfinite().all()


@pytest.mark.parametrize("broken", [{torch.float32}, {torch.float32, torch.float64}])
def test_a_failed_decomposition_is_retried_or_skipped(broken, monkeypatch, device):
    model, eigh = mlp(device, torch.float32), torch.linalg.eigh
    optimizer = KFAC(model, ekfac=True)
    start = train(model, optimizer, range(2))

    def failing(matrix):
        if matrix.dtype in broken:
            raise torch.linalg.LinAlgError("did not converge")
        return eigh(matrix)

    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", failing)
        if torch.float64 in broken:
            with pytest.warns(SkippedStepWarning, match="decomposed"):
                assert torch.equal(train(model, optimizer, [2]), start)
        else:
            assert (train(model, optimizer, [2]) != start).all()
    assert train(model, optimizer, [3]).isfinite().all() and optimizer.accepted


def test_a_natural_gradient_that_overflows_is_skipped(device):
    model, (x, y) = mlp(device, torch.float32), batch(device, dtype=torch.float32)
    optimizer, start = KFAC(model), flat(model)
    F.cross_entropy(model(x), y).backward()
    model[0].weight.grad.fill_(1e37)
    with pytest.warns(SkippedStepWarning, match="natural gradient"):
        optimizer.step()
    assert torch.equal(flat(model), start) and not any("mean" in state for state in optimizer.state.values())


def test_a_closure_minimises_the_quadratic_model(device):
    model, twin, (x, y) = mlp(device), mlp(device), batch(device)
    optimizer, basis, ratios = KFAC(model, fisher="exact", damping=3.0, factor_decay=0.0), [], []
    for _ in range(2):
        twin.load_state_dict(model.state_dict())
        ggn = reference.ggn(twin(x), lambda out: F.cross_entropy(out, y), twin)
        before = F.cross_entropy(twin(x), y)
        gradient = reference.gradient(before, twin)
        layers, _ = layer_jacobians(twin, x, y)
        damping = optimizer.damping * sum(a.square().sum() / 12 * g.square().sum() for a, g, _ in layers) / 51
        curvature = ggn + damping * torch.ones_like(gradient).diag()
        span = torch.stack([dense_direction(twin, x, y, optimizer.damping)[0], *basis], 1)
        basis = [-span @ torch.linalg.solve(span.T @ curvature @ span, span.T @ gradient)]
        torch.testing.assert_close(train(model, optimizer, [0], closure=True), flat(twin) + basis[0])
        ratio = (before - F.cross_entropy(model(x), y)) / (-gradient @ basis[0] / 2)
        assert optimizer.reduction_ratio == pytest.approx(ratio.item())
        ratios.append(ratio)
    assert min(ratios) > 0.25 and optimizer.damping == pytest.approx(3 * 1.2 ** -sum(r.item() > 0.75 for r in ratios))
    assert optimizer.damping < 3


@pytest.mark.parametrize("trial", [10.0, math.nan, KeyboardInterrupt])
def test_a_bad_trial_is_undone(trial, device):
    model, (x, y) = mlp(device), batch(device)
    optimizer, start = KFAC(model), flat(model)

    def closure():
        moved = not torch.equal(flat(model), start)
        if moved and trial is KeyboardInterrupt:
            raise trial
        return F.cross_entropy(model(x), y) + (trial if moved else 0.0)

    if trial is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step(closure)
    else:
        optimizer.step(closure)
        assert optimizer.damping == pytest.approx(0.04)
    assert torch.equal(flat(model), start) and not optimizer.accepted


def test_a_step_that_is_too_long_is_cut(device):
    model, other, (x, y) = mlp(device), mlp(device), batch(device)
    optimizer, start = KFAC(model, damping=3.0), flat(model)
    full = train(other, KFAC(other, damping=3.0), [0], closure=True) - start
    optimizer.step(lambda: F.cross_entropy(model(x), y) + 9.0 * ((flat(model) - start).norm() > full.norm() / 2))
    torch.testing.assert_close(flat(model) - start, full / 4)
    assert optimizer.accepted and optimizer.reduction_ratio < 0 and optimizer.damping == 12


def test_a_trial_sees_the_same_dropout_and_leaves_no_trace(device):
    model, (x, y), masks = mlp(device), batch(device), []
    optimizer = KFAC(model)

    def closure():
        masks.append(F.dropout(torch.ones_like(x)))
        return F.cross_entropy(model(x * masks[-1]), y)

    expected = torch.autograd.grad(closure(), model[0].weight)[0]
    mlp(device)  # reseeds, and draws as before
    optimizer.step(closure)
    assert torch.equal(masks[1], masks[2])
    torch.testing.assert_close(model[0].weight.grad, expected)


@pytest.mark.parametrize("factor", [0.0, 0.25])
def test_a_scheduler_shortens_a_closure_step(factor, device):
    model, other = mlp(device), mlp(device)
    optimizer, start = KFAC(model, damping=3.0), flat(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor)
    full = train(other, KFAC(other, damping=3.0), [0], closure=True) - start
    assert full.all()
    torch.testing.assert_close(train(model, optimizer, [0], closure=True) - start, factor * full)


def test_a_lazy_layer_steps_as_the_one_that_it_becomes(device):
    plain, lazy = mlp(device), mlp(device)
    lazy[0] = nn.LazyLinear(6, device=device, dtype=torch.float64)
    optimizer = KFAC(lazy, **PLAIN)
    lazy.load_state_dict(plain.state_dict())
    torch.testing.assert_close(train(lazy, optimizer, range(3)), train(plain, KFAC(plain, **PLAIN), range(3)))
