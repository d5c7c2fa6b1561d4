"""`ClippedGradSum`: groups, other factors, empty batches, checkpointing, and losses that break its bound."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions import BatchGrad, BatchL2Grad, ClippedGradSum, Variance
from test.checks import assert_refused, mlp, stored
from test.reference import loop

close = torch.testing.assert_close


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def losses(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def clipped(model, x, y, *arguments, **options):
    with backjac.extract(ClippedGradSum(*arguments, **options)):
        losses(model, x, y).sum().backward()
    return stored(model, "clipped_grad_sum")


def weighted(grads, names, factor):
    weights = factor(sum(grads[name].flatten(1).square().sum(1) for name in names).sqrt())
    return {name: torch.tensordot(weights, grads[name], 1) for name in names}


def to(bound):
    return lambda norms: (bound / norms).clamp(max=1)


@pytest.fixture(params=[nn.Sequential, Checkpointed])
def case(request, device):
    model, x, y = mlp(device)
    model = backjac.extend(request.param(*model))
    return model, x, y, loop(losses(model, x, y), model)


@pytest.mark.parametrize("bounds", [0.7, [0.5, 1.5], torch.tensor([0.5, 1.5]), np.array([0.5, 1.5])], ids=str)
def test_each_group_is_clipped_by_its_own_norm(bounds, case):
    model, x, y, grads = case
    frozen = nn.Parameter(x, requires_grad=False)
    found = clipped(model, x, y, bounds, groups=[model[0].parameters(), [*model[2].parameters(), frozen]])
    first, second = (0.7, 0.7) if isinstance(bounds, float) else (0.5, 1.5)
    expected = weighted(grads, ["0.weight", "0.bias"], to(first)) | weighted(grads, ["2.weight", "2.bias"], to(second))
    close(found, expected)
    close(stored(model, "grad"), {name: g.sum(0) for name, g in grads.items()})


def test_a_factor_gives_the_weights(case):
    model, x, y, grads = case
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = clipped(model, x, y, 1.0, factor=lambda norms: 1 / (norms + 0.01))
    close(found, weighted(grads, grads, lambda norms: 1 / (norms + 0.01)))
    with pytest.raises(ValueError, match="above max_norm"):
        clipped(model, x, y, 1.0, factor=lambda norms: 2 / norms)


def test_normalising_skips_a_sample_without_a_gradient(case):
    model, x, y, grads = case
    y[0] = -100
    rest = {name: g[1:] for name, g in grads.items()}
    close(clipped(model, x, y, 1.0, factor=torch.reciprocal), weighted(rest, rest, torch.reciprocal))


def test_a_parameter_in_two_groups_or_in_none_is_an_error(case):
    model, x, y, _ = case
    with pytest.raises(ValueError, match="groups 0 and 1"):
        ClippedGradSum(1.0, groups=[model.parameters(), [model[2].bias]])
    partial = ClippedGradSum(1.0, groups=[model[0].parameters()])
    assert_refused(model, losses(model, x, y).sum(), ValueError, "'2.weight'.*none of the groups", partial)


P = nn.Parameter(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("word", "error", "arguments"),
    [
        ("max_norm", TypeError, {"max_norm": None}),
        ("max_norm", TypeError, {"max_norm": "1"}),
        ("max_norm", ValueError, {"max_norm": float("nan")}),
        ("max_norm", ValueError, {"max_norm": [1.0, 2.0]}),
        ("max_norm", ValueError, {"max_norm": [1.0, 2.0], "groups": [[P]]}),
        ("max_norm", ValueError, {"max_norm": [0.0], "groups": [[P]]}),
        ("groups", TypeError, {"groups": [P]}),
        ("groups", TypeError, {"groups": [{"params": [P]}]}),
        ("groups", TypeError, {"groups": [["weight"]]}),
        ("groups", ValueError, {"groups": []}),
        ("factor", TypeError, {"factor": 2.0}),
    ],
)
def test_a_wrong_argument_is_named(word, error, arguments):
    with pytest.raises(error, match=word):
        ClippedGradSum(**{"max_norm": 1.0} | arguments)


def test_a_factor_of_the_wrong_shape_is_named(case):
    model, x, y, _ = case
    wrong = ClippedGradSum(1.0, factor=torch.mean)
    assert_refused(model, losses(model, x, y).sum(), ValueError, "factor must return one weight", wrong)


def test_an_empty_batch_gives_zeros(case):
    model, x, y, grads = case
    clipped(model, x, y, 1.0)
    with backjac.extract(ClippedGradSum(1.0), BatchL2Grad(), BatchGrad()):
        losses(model, x[:0], y[:0]).sum().backward()
    for p in model.parameters():
        close([p.clipped_grad_sum, p.batch_l2, p.grad_batch], [0 * p, p.new_zeros(0), p.new_zeros(0, *p.shape)])
    model.zero_grad()
    with backjac.extract(ClippedGradSum(1.0), BatchL2Grad(), accumulate=True):
        for rows in (slice(0), slice(2), slice(0), slice(2, 5)):
            losses(model, x[rows], y[rows]).sum().backward()
    close(stored(model, "clipped_grad_sum"), weighted(grads, grads, to(1.0)))
    assert len(model[0].bias.batch_l2) == 5
    with pytest.raises(BatchError, match="empty"), backjac.extract(ClippedGradSum(1.0), Variance()):
        losses(model, x[:0], y[:0]).sum().backward()


def test_under_checkpointing_no_layer_outlives_its_turn(device):
    """The first layer is the last to be reached, and by then the gradients of the upper ones are gone."""
    model = backjac.extend(Checkpointed(*(nn.Linear(16, 16) for _ in range(6))).to(device))
    x, storages, alive = torch.randn(4, 7, 16, device=device), [], []

    def watch(module, inputs, output):
        def note(grad):
            alive.append(sum(not storage.expired() for storage in storages))
            storages.append(torch.multiprocessing.reductions.StorageWeakRef(grad.untyped_storage()))

        output.register_hook(note)

    for layer in model:
        layer.register_forward_hook(watch)
    with backjac.extract(ClippedGradSum(1.0)):
        model(x).square().sum().backward()
    assert len(alive) == 6 and max(alive) <= 1


def test_under_checkpointing_dropout_is_replayed(device):
    model, x, y = mlp(device, nn.Dropout(0.5))
    twin = backjac.extend(Checkpointed(*copy.deepcopy(model)))
    torch.manual_seed(1)
    grads = loop(losses(model, x, y), model)
    torch.manual_seed(1)
    close(clipped(twin, x, y, 0.5), weighted(grads, grads, to(0.5)))


def test_under_checkpointing_a_hook_that_changes_gradients_is_refused(device):
    model, x, y = mlp(device)
    model = backjac.extend(Checkpointed(*model))
    output = model(x)
    output.register_hook(lambda grad: 2 * grad)
    loss = F.cross_entropy(output, y, reduction="sum")
    assert_refused(model, loss, UnsupportedError, "a hook changes them", ClippedGradSum(1.0))


@pytest.mark.parametrize("cause", ["hook", "factor"])
def test_a_refusal_after_the_pass_leaves_accumulated_gradients(cause, device):
    model, x, y = mlp(device)
    model = backjac.extend(Checkpointed(*model)) if cause == "hook" else model
    losses(model, x, y).sum().backward()
    before = [p.grad.clone() for p in model.parameters()]
    output = model(x)
    output.register_hook(lambda grad: 2 * grad)
    extension = ClippedGradSum(1.0, factor=None if cause == "hook" else torch.mean)
    with pytest.raises((UnsupportedError, ValueError), match=cause), backjac.extract(extension):
        F.cross_entropy(output, y, reduction="sum").backward()
    close([p.grad for p in model.parameters()], before)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("per_layer", [False, True])
def test_opacus_clips_alike(per_layer, device):
    """Opacus adds 1e-6 to each norm."""
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer

    layers = nn.Embedding(7, 4), nn.LayerNorm(4), nn.Conv1d(3, 2, 2), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(6, 4)
    model = nn.Sequential(*layers).to(device, torch.float64)
    x, y = torch.randint(7, (5, 3), device=device), torch.randint(4, (5,), device=device)
    theirs, groups = GradSampleModule(copy.deepcopy(model), loss_reduction="sum"), [[p] for p in model.parameters()]
    bound = [0.2 * (index + 1) for index in range(len(groups))] if per_layer else 3.0
    optimizer = (DPPerLayerOptimizer if per_layer else DPOptimizer)(
        torch.optim.SGD(theirs.parameters()), noise_multiplier=0, max_grad_norm=bound, expected_batch_size=5
    )
    losses(theirs, x, y).sum().backward()
    optimizer.clip_and_accumulate()
    found = clipped(backjac.extend(model), x, y, bound, groups=groups if per_layer else None)
    close(list(found.values()), [p.summed_grad for p in theirs.parameters()], rtol=1e-5, atol=1e-5)
