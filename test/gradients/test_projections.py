"""`GradDot` and `ProjectedGrad`."""

import pytest
import torch
from torch import nn

import backjac
from backjac.extensions import GradDot, ProjectedGrad
from test import reference
from test.blocks.test_linear_maps import flat, projection_matrix
from test.zoo import CASES, FLOAT32_INSIDE

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")


def extract(model, x, *extensions, create_graph=False, **options):
    with backjac.extract(*extensions, **options):
        torch.autograd.grad(
            backjac.extend(model)(x).square().sum(), list(model.parameters()), create_graph=create_graph
        )


def gradients(model, x, parameter, **options):
    return reference.gradients([model(row[None]).square().sum() for row in x], parameter, **options)[0]


@pytest.mark.parametrize("name", [name for name in CASES if name != "graph/checkpoint_reentrant"][::2])
def test_zoo(name, device):
    grads, case = reference.batch_grad(CASES[name]()), CASES[name]().to(device)
    parameters = reference.trainable(case.model)
    vectors = {p: torch.randn(2, *p.shape, dtype=p.dtype) for p in parameters.values()}
    with backjac.extract(GradDot(vectors), ProjectedGrad(3, seed=1)):
        case.loss(backjac.extend(case.model)(case.x), case.y).backward()
    tolerance = 1e-5 if name in FLOAT32_INSIDE else 1e-10
    for key, p in parameters.items():
        expected = [
            flat(grads[key], 1) @ matrix for matrix in (flat(vectors[p], 1).T, projection_matrix(p.shape, 3, 1))
        ]
        found = [p.grad_dot, p.projected_grad]
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def test_a_parameter_without_vectors_gets_zeros_and_micro_batches_join():
    model, x, vectors = nn.Linear(4, 3).double(), torch.randn(5, 4).double(), torch.randn(2, 3, 4)
    backjac.extend(model)
    with backjac.extract(GradDot({model.weight: vectors}), accumulate=True):
        for part in x.split(3):
            model(part).square().sum().backward()
    expected = flat(gradients(model, x, model.weight), 1) @ flat(vectors, 1).double().T
    torch.testing.assert_close(model.weight.grad_dot, expected)
    assert torch.equal(model.bias.grad_dot, torch.zeros(5, 2, dtype=torch.float64))


def test_results_can_be_differentiated():
    model, x = nn.Linear(9, 7).double(), torch.randn(5, 2, 9).double()
    vectors = torch.randn(1, 7, 9, dtype=torch.float64, requires_grad=True)
    extract(model, x, GradDot({model.weight: vectors}), ProjectedGrad(2), create_graph=True)
    grads = flat(gradients(model, x, model.weight, create_graph=True), 1)
    expected = (grads @ flat(vectors, 1).T).sin().sum() + (grads @ projection_matrix((7, 9), 2, 0)).sin().sum()
    found = model.weight.grad_dot.sin().sum() + model.weight.projected_grad.sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, [vectors, model.weight]) for each in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_takes_vectors_of_any_scale(dtype, device):
    model, x = nn.Linear(40, 30).to(device), torch.randn(5, 6, 40, device=device)
    vectors, grads = 1e7 * torch.randn(1, 30, 40, device=device), flat(gradients(model, x, model.weight), 1)
    with torch.autocast(device.type, dtype):
        extract(model, x, GradDot({model.weight: vectors}), ProjectedGrad(16))
    matrices = flat(vectors, 1).T, projection_matrix((30, 40), 16, 0, device).float()
    for found, matrix in zip((model.weight.grad_dot, model.weight.projected_grad), matrices):
        assert (found - grads @ matrix).norm() < 0.02 * (grads @ matrix).norm()


def test_a_seed_fixes_the_projection_and_draws_no_global_random_numbers(device):
    """Users store projections and compare them with later ones, so these values must never change."""
    model, x = nn.Linear(5, 6, bias=False).to(device), torch.arange(1.0, 6, device=device)[None]
    backjac.extend(model)
    state, found = torch.get_rng_state(), []
    for seed in (0, 1, 0):
        with backjac.extract(ProjectedGrad(2, seed)):
            (model(x) * torch.arange(1.0, 7, device=device)).sum().backward()
        found.append(model.weight.projected_grad[0].tolist())
    assert found[0] == found[2] == [-15.0, 17.5] != found[1]
    assert torch.equal(state, torch.get_rng_state())


WEIGHT, BIAS = torch.zeros(3, 4), torch.zeros(3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GradDot([WEIGHT[None]]), TypeError, "dict\\(zip"),
        (lambda: GradDot({"weight": WEIGHT[None]}), TypeError, "not its name"),
        (lambda: GradDot({WEIGHT: None}), TypeError, "no real tensor"),
        (lambda: GradDot({WEIGHT: WEIGHT}), ValueError, "v\\[None\\]"),
        (lambda: GradDot({WEIGHT: WEIGHT[None], BIAS: BIAS.expand(2, 3)}), ValueError, "K is \\[1, 2\\]"),
        (lambda: GradDot({}), ValueError, "empty"),
        (lambda: extract(nn.Linear(4, 3), torch.ones(2, 4), GradDot({WEIGHT: WEIGHT[None]})), ValueError, "copies"),
        (lambda: ProjectedGrad(0), ValueError, "size"),
        (lambda: ProjectedGrad(2.0), ValueError, "size"),
        (lambda: ProjectedGrad(2, torch.Generator()), TypeError, "seed"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
