"""Every case of the zoo, crossed with every quantity that plain autograd can state exactly."""

import functools

import pytest
import torch

import backjac
from backjac import extensions as ext
from backjac.errors import UnsupportedError
from test import reference
from test.zoo import AWKWARD, CASES, FLOAT32_INSIDE

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

ALL = CASES | AWKWARD
REFUSED = "graph/checkpoint_reentrant"
MAX_NORM = 0.3


def flat(per_sample):
    return per_sample.reshape(len(per_sample), -1)


def clipped_sums(grads):
    norms = sum(flat(g).square().sum(1) for g in grads.values()).sqrt()
    return {name: torch.tensordot((MAX_NORM / norms).clamp(max=1), g, 1) for name, g in grads.items()}


def each(statistic):
    return lambda grads: {name: statistic(g) for name, g in grads.items()}


FIRST_ORDER = [
    (ext.BatchGrad(), each(lambda g: g)),
    (ext.BatchL2Grad(), each(lambda g: flat(g).square().sum(1))),
    (ext.SumGradSquared(), each(lambda g: g.square().sum(0))),
    (ext.Variance(), each(lambda g: g.var(0, correction=0))),
    (ext.BatchDotGrad(), each(lambda g: flat(g) @ flat(g).T)),
    (ext.ClippedGradSum(MAX_NORM), clipped_sums),
]


@functools.lru_cache(maxsize=1)
def batch_grad(name):
    return reference.batch_grad(ALL[name]())


def loss_of(case, extensions):
    """Clipping refuses a mean. So it gets a sum with the same gradient, in which the weights are constants."""
    output = backjac.extend(case.model)(case.x)
    loss = backjac.extend(case.loss)(output, case.y)
    if not any(isinstance(extension, ext.ClippedGradSum) for extension in extensions):
        return loss
    return (output * torch.autograd.grad(loss, output)[0]).sum()


def extracted(name, device, *extensions, **options):
    case = ALL[name]().to(device)
    loss = loss_of(case, extensions)
    with backjac.extract(*extensions):
        loss.backward(**options)
    return reference.trainable(case.model)


def assert_matches(name, found, expected):
    tolerance = 1e-5 if name in FLOAT32_INSIDE else 1e-10
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("name", [name for name in ALL if name != REFUSED])
def test_first_order(name, device):
    grads = batch_grad(name)
    for group in [FIRST_ORDER, *([quantity] for quantity in FIRST_ORDER)]:
        parameters = extracted(name, device, *(extension for extension, _ in group))
        for extension, expected in group:
            found = {key: getattr(p, extension.attribute) for key, p in parameters.items()}
            assert_matches(name, found, expected(grads))
        totals = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in parameters.items()}
        assert_matches(name, totals, each(lambda g: g.sum(0))(grads))


@pytest.mark.parametrize("name", [name for name in ALL if name != REFUSED])
def test_ggn(name, device):
    exact = ext.DiagGGNExact(), ext.BatchDiagGGNExact(), ext.SqrtGGNExact()
    parameters = extracted(name, device, *exact)
    for key, diagonal in reference.diag_ggn(ALL[name]()).items():
        p = parameters[key]
        assert_matches(name, p.diag_ggn_exact, diagonal)
        assert_matches(name, p.diag_ggn_exact_batch.sum(0), diagonal)
        assert_matches(name, p.sqrt_ggn_exact.square().sum(0), p.diag_ggn_exact_batch)


@pytest.mark.parametrize("name", [name for name in ALL if name != REFUSED and not name.startswith("loss/nll")])
def test_each_sample_has_its_own_ggn_block(name, device):
    case = ALL[name]()
    (jacobian, hessian), samples = reference.ggn_parts(case), len(case.x)
    root = torch.cat(
        [
            p.sqrt_ggn_exact.reshape(-1, samples, p.numel())
            for p in extracted(name, device, ext.SqrtGGNExact()).values()
        ],
        2,
    )
    for n, rows in enumerate(torch.arange(len(hessian)).view(samples, -1)):
        assert_matches(name, root[:, n].T @ root[:, n], jacobian[rows].T @ hessian[rows][:, rows] @ jacobian[rows])


@pytest.mark.parametrize("extension", [ext.BatchGrad(), ext.DiagGGNExact(), ext.KFAC()])
def test_reentrant_checkpointing_is_refused_with_the_remedy(extension, device):
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        extracted(REFUSED, device, extension)
