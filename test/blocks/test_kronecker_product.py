"""The algebra of a Kronecker product, against the dense matrix."""

import functools

import pytest
import torch
from torch.testing import assert_close

from backjac.blocks import KroneckerProduct
from backjac.blocks.kronecker_product import bordered, inverse_roots


def factor(size, diagonal, device):
    root = torch.randn(size, size + 1, dtype=torch.float64, device=device)
    return root.square().sum(1) if diagonal else root @ root.T


def kron(factors):
    return functools.reduce(torch.kron, [f.diag() if f.dim() == 1 else f.contiguous() for f in factors])


@pytest.fixture(params=[(False,), (True,), (False, False), (True, False), (False, True)], ids=str)
def product(request, device):
    return KroneckerProduct([factor(size, diagonal, device) for size, diagonal in zip((3, 4), request.param)])


def basis_of(product):
    return kron([torch.ones_like(f) if basis is None else basis for f, basis in zip(product.factors, product.bases)])


@pytest.mark.parametrize("corrected", [False, True])
def test_algebra(product, corrected):
    product, matrix = product.decomposed(), kron(product.factors)
    if corrected:
        product = product._replace(spectrum=torch.rand_like(product.spectrum), corrected=True)
        matrix = basis_of(product) * product.spectrum.flatten() @ basis_of(product).T
    vectors, identity = torch.randn(2, len(matrix)).to(matrix), torch.eye(len(matrix)).to(matrix)
    assert_close(product.multiply(vectors), vectors @ matrix)
    assert_close(product.multiply(vectors[0].view(product.sizes)), (vectors[0] @ matrix).view(product.sizes))
    assert_close(product.solve(vectors, 0.5), torch.linalg.solve(matrix + 0.5 * identity, vectors.T).T)
    assert_close(product.diagonal().flatten(), matrix.diagonal())
    assert_close(product.eigenvalues().flatten().sort().values, torch.linalg.eigvalsh(matrix))
    other = KroneckerProduct([factor(len(f), f.dim() == 1, f.device) for f in product.factors]).decomposed()
    assert_close(product.spectrum_in(other.bases).flatten(), (basis_of(other).T @ matrix @ basis_of(other)).diagonal())


def test_a_stack_acts_with_each_matrix_on_its_own_vector(product):
    """As many layers as rows, so that a stack of diagonals looks like a matrix."""
    layers = [[factor(len(f), f.dim() == 1, f.device) for f in product.factors] for _ in range(3)]
    stacks, matrices = [torch.stack(each) for each in zip(*layers)], torch.stack([kron(layer) for layer in layers])
    vectors = torch.randn(3, *(*product.sizes, 1)[:2]).to(matrices)
    columns, identity = vectors.view(3, -1, 1), torch.eye(matrices.shape[1]).to(matrices)
    assert_close(KroneckerProduct(stacks, stacked=True).multiply(vectors), (matrices @ columns).view_as(vectors))

    roots = KroneckerProduct([inverse_roots(stack, [1, 2, 3], [6, 3, 2]) for stack in stacks], stacked=True)
    damped = [kron([f + 6 if f.dim() == 1 else f + 6 * torch.eye(len(f)).to(f) for f in layer]) for layer in layers]
    expected = torch.linalg.solve(torch.stack(damped), columns)
    assert_close(roots.transposed().multiply(roots.multiply(vectors)), expected.view_as(vectors))

    parts = [KroneckerProduct(layer).decomposed() for layer in layers]
    bases = [None if each[0] is None else torch.stack(each) for each in zip(*(part.bases for part in parts))]
    spectrum = torch.stack([part.spectrum for part in parts]).view_as(vectors)
    stack = KroneckerProduct([], bases=bases, spectrum=spectrum, corrected=True, stacked=True)
    assert_close(stack.solve(vectors, 0.5), torch.linalg.solve(matrices + 0.5 * identity, columns).view_as(vectors))


def test_a_bias_is_the_weight_of_a_constant_input(device):
    x = torch.randn(7, 4, dtype=torch.float64, device=device)
    product = KroneckerProduct([factor(3, False, device), x.T @ x / 7], 1, x.mean(0), 7)
    padded = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    assert_close(bordered(product.factors[1], product.input_mean), padded.T @ padded / 7)
    assert product.takes_bias(3) and not product.takes_bias(4)
