"""Every case of the zoo, as one batch and as uneven ones, against plain autograd."""

import pytest
import torch

from backjac.errors import UnsupportedError
from backjac.operators import GGN, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense
from test.zoo import CASES, FLOAT32_INSIDE

REFUSED = [name for name in CASES if name.endswith("checkpoint_reentrant")]


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_products(name, device):
    case, tolerance = CASES[name]().to(device), 1e-4 if name in FLOAT32_INSIDE else 1e-9
    (jacobian, hessian), root = reference.ggn_parts(case), reference.fisher_root(case)
    vectors = torch.randn(root.shape[1], 2).to(root)
    expected = {
        GGN: jacobian.T @ (hessian @ (jacobian @ vectors)),
        Hessian: reference.hessian_times(case, vectors),
        Fisher: root.T @ (root @ vectors),
    }
    for kind, products in expected.items():
        operator = dense.build(kind, case)
        dense.close(operator @ vectors, products, tolerance)
        dense.close(operator @ vectors[:, 1], products[:, 1], tolerance)  # on the kept linearisation
    dense.close(dense.build(GGN, case, dense.batches(case)) @ vectors, expected[GGN], tolerance)
    # In any orthogonal basis, the corrected eigenvalues add up to the trace.
    corrected = dense.build(Kronecker, case, dense.batches(case), kind="ggn", ekfac=True)
    dense.close(corrected.trace(), (jacobian * (hessian @ jacobian)).sum(), tolerance)
    assert all(parameter.grad is None for parameter in case.model.parameters())


@pytest.mark.parametrize("kind", [GGN, Hessian, Fisher])
def test_reentrant_checkpointing_is_refused(kind, device):
    (name,) = REFUSED
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        dense.matrix(dense.build(kind, CASES[name]().to(device)))
