"""Every model of the zoo, with the Hessian diagonals, the block products and the Kronecker factors."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import backjac
from backjac.errors import UnsupportedError
from backjac.extensions import GGNMP, HMP, KFAC, KFLR, BatchDiagHessian, DiagHessian, DiagHessianMC
from test import reference
from test.checks import assert_same, extracted
from test.reference import ggn_blocks, hessian, kronecker_factors
from test.zoo import CASES, FLOAT32_INSIDE

REFUSED = "graph/checkpoint_reentrant"

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")


def backward(case, *extensions):
    backjac.extend(case.model), backjac.extend(case.loss)
    with backjac.extract(*extensions):
        case.loss(case.model(case.x), case.y).backward()
    return reference.trainable(case.model)


def hessian_products(case, vectors):
    """By parameter, [V, N, *p.shape]: its block of each sample's Hessian, times its ``vectors``."""
    with reference.twice_differentiable(case.model):
        shares = reference.loss_shares(case.loss, case.model(case.x), case.y)
    parameters = reference.trainable(case.model)
    gradients = reference.loop(shares, case.model, create_graph=True)

    def products(name, v):
        return reference.gradients([(v * g).sum() for g in gradients[name]], parameters[name])[0]

    return {name: torch.stack([products(name, v) for v in vectors[name]]) for name in parameters}


@pytest.mark.parametrize("name", [name for name in CASES if name != REFUSED])
def test_curvature(name, device):
    plain, tolerance = CASES[name]().to(device), 1e-4 if name in FLOAT32_INSIDE else 1e-9
    case = CASES[name]().to(device)
    found = backward(case, DiagHessian(), BatchDiagHessian(), GGNMP(), HMP(), KFAC())
    # For each parameter, one random vector and two unit vectors.
    entries = {key: torch.randint(p.numel(), (2,), device=device) for key, p in found.items()}
    vectors = {
        key: torch.cat([torch.randn_like(p)[None], torch.eye(p.numel()).to(p)[entries[key]].view(2, *p.shape)])
        for key, p in found.items()
    }
    products = hessian_products(plain, vectors)
    with reference.twice_differentiable(plain.model):
        if isinstance(plain.loss, torch.nn.NLLLoss):
            ggn = ggn_blocks(plain.model, plain.model[:-1](plain.x), lambda f: plain.loss(plain.model[-1](f), plain.y))
        else:
            ggn = ggn_blocks(plain.model, plain.model(plain.x), lambda f: plain.loss(f, plain.y))
    for key, p in found.items():
        assert_same(p.hmp(vectors[key][:1])[0], products[key][0].sum(0), tolerance)
        assert_same(p.ggnmp(vectors[key][:1]).flatten(), ggn[key] @ vectors[key][0].flatten(), tolerance)
        for product, entry in zip(products[key][1:], entries[key]):
            samples = len(product)
            assert_same(
                p.diag_h_batch.reshape(samples, -1)[:, entry], product.reshape(samples, -1)[:, entry], tolerance
            )
        assert_same(p.diag_h, p.diag_h_batch.sum(0), tolerance)
        assert math.prod(map(len, p.kfac)) == p.numel()
        assert all(factor.isfinite().all() for factor in p.kfac)


class WatchedKFAC(KFAC):
    """Keeps its draw, so that the oracle can take the same."""

    def start(self, stacks):
        (self.draw,) = (stack.clone() for stack in stacks)


@pytest.mark.parametrize("name", [name for name in CASES if name != REFUSED])
def test_kronecker_factors(name, device):
    plain, tolerance = CASES[name]().to(device), 1e-4 if name in FLOAT32_INSIDE else 1e-9
    # The first query of causal attention has no gradient, and so counts as padding, unless a kernel leaves rounding.
    with sdpa_kernel(SDPBackend.MATH) if name == "hf/llama" else contextlib.nullcontext():
        found = backward(CASES[name]().to(device), sampled := WatchedKFAC(), KFLR())
    is_nll = isinstance(plain.loss, torch.nn.NLLLoss)
    with reference.twice_differentiable(plain.model), torch.backends.cudnn.flags(enabled=False):
        output = (plain.model[:-1] if is_nll else plain.model)(plain.x)
    cut, samples = output.detach().requires_grad_(), len(output)
    H = hessian(plain.loss(plain.model[-1](cut) if is_nll else cut, plain.y), cut)
    values, vectors = torch.linalg.eigh(torch.einsum("ninj->nij", H.view(samples, -1, samples, cut[0].numel())))
    roots = {"kflr": (vectors * values.clamp(min=0).sqrt()[:, None]).permute(2, 0, 1), "kfac": sampled.draw}
    ignores = name.startswith("loss/ce") and not plain.y.is_floating_point()
    counted = (plain.y != plain.loss.ignore_index).view(samples, -1).any(1) if ignores else None
    for attribute, root in roots.items():
        apart = torch.einsum("vni,nm->vmni", root.reshape(len(root), samples, -1), torch.eye(samples).to(root))
        for key, expected in kronecker_factors(plain.model, output, apart.reshape(-1, *output.shape), counted).items():
            factors = [each.diag() if each.dim() == 1 else each for each in getattr(found[key], attribute)]
            assert_same({key: factors}, {key: expected or [0 * each for each in factors]}, tolerance)


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian, DiagHessianMC, GGNMP, HMP, KFAC, KFLR])
def test_reentrant_checkpointing_is_refused(extension, device):
    case = CASES[REFUSED]().to(device)
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        extracted(case.model, lambda: case.loss(case.model(case.x), case.y), extension())
    assert all(p.grad is None for p in case.model.parameters())
