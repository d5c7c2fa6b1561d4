"""K-FAC's bounds and damping for each layer, its stacks, likelihoods, and checkpoints of the earlier method."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.utils._python_dispatch import TorchDispatchMode

from backjac.optim import KFAC, DiagonalNewton, _kronecker, _stacks
from test.optim.test_kfac import layer_jacobians
from test.optim.training import batch, flat, mlp, train


def damped(factor, multiple):
    return factor + multiple * factor.diagonal().mean() * torch.ones_like(factor[0]).diag()


def deep(depth, device):
    torch.manual_seed(0)
    hidden = [module for _ in range(depth) for module in (nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(4, 3)).to(device, torch.float64)


@pytest.mark.parametrize("ekfac", [False, True])
@pytest.mark.parametrize("weights", [0.05, 1.0, 3.0])
def test_each_layer_is_damped_and_bounded_by_itself(weights, ekfac, device):
    model = mlp(device)
    model[0].weight.data *= weights
    layers, loss_trace = layer_jacobians(model, *batch(device))
    parts = []
    for layer, (inputs, pulled, gradient) in zip(model[::2], layers):
        factors = torch.einsum("vni,vnj->ij", pulled, pulled), inputs.T @ inputs / len(inputs)
        block = torch.kron(*(damped(factor, 0.1).contiguous() for factor in factors))
        direction = torch.linalg.solve(block, gradient.flatten()).view_as(gradient)
        least, most = (12 * inputs.shape[1]) ** -0.5, (3 * inputs.square().sum(1).mean().item()) ** -0.5
        reach = 1.3 * layer.weight.detach().square().mean().sqrt().clamp(least, most)
        output_change = ((direction * gradient).sum() / loss_trace).sqrt()
        direction = direction * min(1, reach / direction.square().mean().sqrt(), 0.2 / output_change)
        parts += [direction[:, :-1].flatten(), direction[:, -1]]
    expected, optimizer = flat(model) - 0.15 * torch.cat(parts), KFAC(model, fisher="exact", ekfac=ekfac)
    torch.testing.assert_close(train(model, optimizer, [0]), expected)
    assert optimizer.clip_factor < 1


def test_a_bound_follows_the_inputs_and_not_the_type_of_a_layer(device):
    """A lookup is a linear layer on one-hot rows. The small head lets the bound on the weights hold the step."""
    ids, lengths = torch.arange(24, device=device) % 12, []
    for first, x in [(nn.Embedding(12, 4), ids), (nn.Linear(12, 4, bias=False), F.one_hot(ids).double())]:
        model = nn.Sequential(first, nn.Linear(4, 1)).to(device, torch.float64)
        start = nn.init.normal_(first.weight, std=2.0).detach().clone()
        nn.init.constant_(model[1].weight, 1e-3)
        optimizer = KFAC(model, fisher="exact")
        F.mse_loss(model(x), ids[:, None].double()).backward()
        optimizer.step()
        lengths.append((first.weight - start).square().mean().sqrt().item())
    assert lengths == pytest.approx([0.15 * 1.3 / 3**0.5] * 2)


def test_momentum_starts_low(device):
    model, means = mlp(device), []
    optimizer = KFAC(model)
    for step in range(2):
        train(model, optimizer, [step])
        means.append(model[0].weight.grad.clone())
    torch.testing.assert_close(optimizer.state[model[0].weight]["mean"], means[0] / 9 + means[1] * 8 / 9)


@pytest.mark.parametrize(("inputs", "outputs"), [(20, 16), (16, 20)])
def test_the_large_singular_values_of_the_whitened_gradient_are_cut(inputs, outputs, device):
    model = nn.Linear(inputs, outputs, bias=False).to(device, torch.float64)
    x, y = (torch.randn(40, size).to(model.weight) for size in (inputs, outputs))
    optimizer, start = KFAC(model, fisher="exact"), flat(model)
    F.mse_loss(model(x), y + 5 * x[:, :1]).backward()
    optimizer.step()
    root = torch.linalg.cholesky(damped(x.T @ x, 0.1).inverse())  # the other factor is a multiple of the identity
    left, values, right = torch.linalg.svd(model.weight.grad @ root, full_matrices=False)
    cut = values / values.norm()
    for _ in range(2):
        cut = 3.4445 * cut - 4.775 * cut**3 + 2.0315 * cut**5
    expected = F.normalize((left * cut @ right @ root.T).flatten(), dim=0)
    torch.testing.assert_close(F.normalize(start - flat(model), dim=0), expected)
    assert values[0] > 5 * values[1] and cut[0] < 2 * cut[1]


def test_a_higher_lr_does_not_lengthen_a_bounded_step(device):
    first, second = mlp(device), mlp(device)
    torch.testing.assert_close(train(first, KFAC(first, lr=0.2), [0]), train(second, KFAC(second, lr=20.0), [0]))


def test_bounds_do_not_widen_during_a_warm_up(device):
    model, (x, _) = nn.Linear(4, 1).to(device, torch.float64), batch(device, size=64)
    optimizer, lengths = KFAC(model), []
    for step in range(1, 11):
        optimizer.param_groups[0]["lr"], before = 0.01 * step, flat(model)
        optimizer.zero_grad()
        F.mse_loss(model(x), 1000 + x[:, :1]).backward()
        optimizer.step()
        lengths.append((flat(model) - before).norm() / step)
    assert max(lengths) < 1.5 * lengths[0]  # one widening would be that much


def test_steps_shrink_while_they_overshoot(device):
    """Eight layers do the same job, so the sum of their natural gradients is eight times too long."""
    x, _ = batch(device, size=64)
    layers = nn.ModuleList(nn.Linear(4, 1) for _ in range(8)).to(device, torch.float64)
    layers.forward = lambda x: sum(layer(x) for layer in layers)
    optimizer = KFAC(layers, lr=1.0, momentum=0.0, fisher="exact")
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(layers(x), x[:, :1]).backward()
        optimizer.step()
    assert F.mse_loss(layers(x), x[:, :1]) < 1e-6


def test_small_batches_get_more_damping(device):
    dampings = []
    for size in (2, 256):
        model = mlp(device)
        optimizer = KFAC(model, lr=0.01)
        for step in range(8):
            x, y = batch(device, size, step)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        dampings.append(optimizer.damping)
    assert dampings[0] > 10 * dampings[1] and dampings[1] < 0.01


def test_setting_the_damping_makes_it_one_for_all(device):
    first, second = mlp(device), mlp(device)
    options = {"lr": 0.0, "fisher": "exact", "factor_period": 10, "inverse_period": 10}
    optimizers = KFAC(first, **options), KFAC(second, damping=1.0, **options)
    for model, optimizer in zip((first, second), optimizers):
        train(model, optimizer, range(11))
        optimizer.damping = 0.01
        train(model, optimizer, [11])  # no decomposition is due
    inverses = [[state["inverses"] for state in each.state.values() if "inverses" in state] for each in optimizers]
    torch.testing.assert_close(*inverses)


@pytest.mark.parametrize("options", [{}, {"ekfac": True}, {"max_factor_size": 3}])
def test_a_stack_steps_as_its_layers_would_alone(options, monkeypatch, device):

    model, alone = deep(3, device), deep(3, device)
    expected = train(model, KFAC(model, **options), range(3))
    one_each = lambda layers, states: [_stacks.stacks_of([layer], states)[0] for layer in layers]  # noqa: E731
    monkeypatch.setattr(_kronecker, "stacks_of", one_each)
    torch.testing.assert_close(train(alone, KFAC(alone, **options), range(3)), expected)


def test_bfloat16_roots_give_the_direction_of_the_inverses(device):
    model = mlp(device, torch.bfloat16)
    optimizer = KFAC(model)
    train(model, optimizer, [0])
    for layer in model[::2]:
        state = optimizer.state[layer.weight]
        left, right = (inverse.double() for inverse in state["inverses"])
        expected = left @ torch.cat([layer.weight.grad, layer.bias.grad[:, None]], 1).double() @ right
        found = torch.cat([state["direction"], optimizer.state[layer.bias]["direction"][:, None]], 1)
        assert state["roots"][0].dtype == torch.bfloat16
        assert (found / found.norm() - expected / expected.norm()).norm() < 0.03


class Kernels(TorchDispatchMode):
    """Counts the operations that compute on tensors, but for the checks that only a CPU makes tensor by tensor."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and func.overloadpacket.__name__ not in ("aminmax", "promote_types")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("make", [KFAC, DiagonalNewton])
def test_a_step_has_as_many_kernels_at_any_depth(make, device):
    counts = []
    for depth in (2, 5):
        model = deep(depth, device)
        optimizer, (x, y) = make(model), batch(device)
        train(model, optimizer, range(11))
        F.cross_entropy(model(x), y).backward()
        with Kernels() as kernels:
            optimizer.step()
        counts.append(kernels.count)
    assert counts[0] == counts[1] < 60


@pytest.mark.parametrize(
    ("make", "options", "tolerance"), [(KFAC, {"fisher": "exact"}, 1e-9), (DiagonalNewton, {"mc_samples": 500}, 0.1)]
)
def test_a_policy_gradient_takes_the_fisher_matrix_of_its_likelihood(make, options, tolerance, device):
    """That matrix is the GGN of a cross-entropy, whose gradient is then replaced."""
    model, twin, (x, actions) = mlp(device), mlp(device), batch(device)
    start, options = flat(model), {**options, **({"rho": 1e3} if make is DiagonalNewton else {})}
    optimizer, plain = make(model, likelihood=lambda z: Categorical(logits=z), **options), make(twin, **options)
    (-x[:, 3] * Categorical(logits=model(x)).log_prob(actions)).mean().backward()
    F.cross_entropy(twin(x), actions).backward()
    for mine, theirs in zip(model.parameters(), twin.parameters()):
        theirs.grad = mine.grad.clone()
    optimizer.step()
    plain.step()
    assert (flat(model) - flat(twin)).norm() < tolerance * (flat(twin) - start).norm()


def test_a_likelihood_is_checked():
    with pytest.raises(TypeError, match="likelihood"):
        KFAC(mlp(), likelihood=Categorical)
    with pytest.raises(ValueError, match="likelihood"):
        DiagonalNewton(mlp(), curvature="hessian", likelihood=lambda z: Categorical(logits=z))


class Heat(nn.Module):
    """The residuals of u_t = u_xx / 4 inside, and of the known solution on the edge."""

    def __init__(self):
        super().__init__()
        self.u = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, inside, edge):
        inside = inside.clone().requires_grad_()
        (first,) = torch.autograd.grad(self.u(inside).sum(), inside, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), inside, create_graph=True)
        known = (math.pi * edge[:, 0]).sin() * (-(math.pi**2) / 4 * edge[:, 1]).exp()
        return first[:, 1] - second[:, 0] / 4, self.u(edge)[:, 0] - known


def test_interior_and_boundary_residuals_are_trained(device):
    inside, edge = torch.rand(64, 2).to(device), torch.rand(30, 2).to(device)
    edge[:10, 1], edge[10:20, 0], edge[20:, 0] = 0, 0, 1
    model = Heat().to(device)
    optimizer, losses = KFAC(model), []
    for _ in range(50):
        optimizer.zero_grad()
        losses.append(sum(residual.square().mean() for residual in model(inside, edge)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10 and max(losses) < 2 * losses[0]


@pytest.mark.parametrize("name", ["plain", "ekfac", "closure"])
def test_a_version_1_checkpoint_goes_on_as_its_release_did(name, device):
    """``kfac_1.pt`` holds `mlp` and ``KFAC(fisher="exact")`` after 13 steps, and the weights after 12 more."""
    weights, state, expected = torch.load(Path(__file__).with_name("kfac_1.pt"), weights_only=True)[name]
    model, before = mlp(device), copy.deepcopy(state["shared"])
    optimizer = KFAC(model)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert state["version"] == 1 and state["shared"].keys() == before.keys()
    result = train(model, optimizer, range(13, 25), closure=name == "closure")
    torch.testing.assert_close(result, expected.to(device), rtol=1e-9, atol=1e-9)
