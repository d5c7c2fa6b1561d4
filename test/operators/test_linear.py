"""Operators as linear maps: derivatives of their products and solves, and their sums and multiples."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import backjac
from backjac.errors import ModifiedValueError, UnsupportedError
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker, StoredSum
from test import reference
from test.operators import dense

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def case(device):
    return dense.small(device)


def kronecker(case, **options):
    """With the dense matrix of its factors."""
    operator = dense.build(Kronecker, case, kind="ggn", **options)
    blocks = [
        f[0] if len(f) == 1 else torch.kron(*(each.contiguous() for each in f)) for f in operator.factors.values()
    ]
    return operator, torch.block_diag(*blocks)


def summed(first, second, weight=0.5):
    return first[0] + weight * second[0], first[1] + weight * second[1]


OPERATORS = {
    "ggn": lambda c: (dense.build(GGN, c), reference.ggn_matrix(c)),
    "hessian of batches": lambda c: (dense.build(Hessian, c, dense.batches(c, 4)), reference.hessian_matrix(c)),
    "fisher": lambda c: (dense.build(Fisher, c), reference.fisher_matrix(c)),
    "diagonal": lambda c: (dense.build(Diagonal, c), reference.ggn_matrix(c).diag().diag()),
    "kronecker": kronecker,
    "stored sum": lambda c: summed(kronecker(c), OPERATORS["diagonal"](c)),
    "mixed sum": lambda c: summed(kronecker(c), OPERATORS["ggn"](c)),
}
FORMS = {  # each applies a map to the rows [2, P]
    "flat": lambda op, apply, rows: torch.stack([apply(row) for row in rows]),
    "matrix": lambda op, apply, rows: apply(rows.T).T,
    "list": lambda op, apply, rows: torch.stack([op.flatten(apply(op.unflatten(row))) for row in rows]),
}


def derivatives(function, *inputs):
    """The value, and first and second derivatives of a scalar that is not quadratic."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    value = function(*inputs)
    first = torch.autograd.grad((value.sin() * inputs[0]).sum(), inputs, create_graph=True)
    return value, *first, *torch.autograd.grad(reference.flat(first).square().sum(), inputs)


def assert_same_derivatives(ours, plain, *inputs):
    for found, expected in zip(derivatives(ours, *inputs), derivatives(plain, *inputs), strict=True):
        dense.close(found.detach(), expected.detach(), 1e-8)


@pytest.mark.parametrize("form", [*FORMS, "from the left"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_product_is_differentiable_twice(name, form, case):
    (op, matrix), rows = OPERATORS[name](case), case.x.new_empty(2, 44).normal_()
    ours = (lambda r: r @ op) if form == "from the left" else lambda r: FORMS[form](op, op.__matmul__, r)
    assert_same_derivatives(ours, lambda r: r @ matrix, rows)


@pytest.mark.parametrize(("form", "damping"), [("flat", 9.0), ("matrix", [9.0, 7, 8, 6]), ("list", [9.0])])
@pytest.mark.parametrize("name", ["ggn", "diagonal", "kronecker", "stored sum"])
def test_a_solve_is_differentiable_twice_in_the_vector_and_the_damping(name, form, damping, case):
    (op, matrix), rows = OPERATORS[name](case), case.x.new_empty(2, 44).normal_()
    damping, sizes = rows.new_tensor(damping), case.y.new_tensor([15, 5, 20, 4])

    def ours(rows, damping=damping):
        return FORMS[form](op, lambda v: op.solve(v, damping), rows)

    def plain(rows, damping=damping):
        return rows @ (matrix + damping.expand(4).repeat_interleave(sizes).diag()).inverse()

    assert_same_derivatives(ours, plain, rows)
    assert_same_derivatives(ours, plain, rows, damping)


@pytest.mark.parametrize("name", ["ggn", "kronecker"])
def test_the_transforms_of_torch_func(name, case):
    (op, matrix), vector = OPERATORS[name](case), case.x.new_empty(44).normal_()
    dense.close(torch.func.hessian(lambda v: v @ op @ v / 2)(vector), matrix)
    inverse = (matrix + 2 * torch.eye(44).to(matrix)).inverse()
    slope = torch.func.jvp(lambda d: op.solve(vector, d), (vector.new_tensor(2),), (vector.new_ones(()),))[1]
    dense.close(slope, -inverse @ inverse @ vector, 1e-8)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_penalty_on_the_model_that_is_trained(name, case):
    (op, matrix), params = OPERATORS[name](case), list(case.model.parameters())
    anchors = [torch.randn_like(p) for p in params]
    moves = [p - anchor for p, anchor in zip(params, anchors)]
    penalty = op.flatten(moves) @ op @ op.flatten(moves) + sum((d * m).sum() for d, m in zip(moves, op @ moves))
    penalty.backward()
    dense.close(reference.flat([p.grad for p in params]), 4 * matrix @ reference.flat(moves).detach())


@pytest.mark.parametrize("name", ["ggn", "hessian of batches", "kronecker"])
def test_a_penalty_beside_per_sample_gradients(name, case):
    (op, matrix), params = OPERATORS[name](case), list(case.model.parameters())
    loss = case.loss(backjac.extend(case.model)(case.x), case.y)
    expected = reference.flat(torch.autograd.grad(loss, params, retain_graph=True))
    with backjac.extract(backjac.extensions.BatchGrad()):
        (loss + op.flatten(params) @ op @ op.flatten(params)).backward()
    dense.close(reference.flat([p.grad_batch.sum(0) for p in params]), expected)
    dense.close(reference.flat([p.grad for p in params]), expected + 2 * matrix @ reference.flat(params).detach())


@pytest.mark.parametrize("name", ["ggn", "kronecker"])
def test_the_curvature_of_a_loss_with_such_a_penalty(name, case):
    (op, matrix), params = OPERATORS[name](case), list(case.model.parameters())
    expected, data = reference.hessian_matrix(case) + 2 * matrix, (case.x, case.y)
    hessian = Hessian(case.model, lambda f, y: case.loss(f, y) + op.flatten(params) @ op @ op.flatten(params), data)
    dense.close(dense.matrix(hessian), expected)
    vector = case.x.new_ones(44).requires_grad_()
    dense.close(backjac.hessian(vector @ op @ vector / 2, vector), matrix)
    dense.close(backjac.jacobian(op @ vector, vector, mode="forward"), matrix)


def test_a_result_can_be_changed_in_place(case):
    op, matrix = kronecker(case)
    vector = case.x.new_ones(44).requires_grad_()
    total = (op @ vector).mul_(2).sum() + sum(part.mul_(2).sum() for part in op @ op.unflatten(vector))
    dense.close(torch.autograd.grad(total, vector)[0], 4 * matrix.sum(0))


def test_an_operator_that_changes_before_the_backward_pass_is_refused(case):
    vector, (stored, _), following = case.x.new_ones(44).requires_grad_(), kronecker(case), dense.build(GGN, case)
    products = [op @ vector for op in (stored, following, stored + following)]
    stored.load_state_dict((2 * stored).state_dict())
    case.model[0].weight.data.mul_(2)
    for product in products:
        with pytest.raises(ModifiedValueError, match="before the optimizer's step"):
            product.sum().backward()


def test_running_statistics_that_the_loss_does_not_read_may_change_before_it(case):
    case.model.insert(1, nn.BatchNorm1d(5).to(case.x))
    vector = case.x.new_ones(54).requires_grad_()
    product = dense.build(GGN, case) @ vector
    case.model(case.x)
    dense.close(torch.autograd.grad(product.sum(), vector)[0], reference.ggn_matrix(case).sum(0))


COMBINED = {
    "two tasks": lambda c: summed(OPERATORS["fisher"](c), OPERATORS["fisher"](second(c))),
    "diagonals": lambda c: summed(OPERATORS["diagonal"](c), OPERATORS["diagonal"](second(c))),
    "kroneckers": lambda c: summed(kronecker(c), kronecker(second(c))),
    "three": lambda c: summed(OPERATORS["diagonal"](c), COMBINED["kroneckers"](c), 2),
    "mixed": OPERATORS["mixed sum"],
    "mixed, the other way": lambda c: summed(OPERATORS["ggn"](c), OPERATORS["stored sum"](c)),
    "scaled": lambda c: tuple(each / 4 for each in kronecker(c)),
    "scaled ggn": lambda c: tuple(each * 3 for each in OPERATORS["ggn"](c)),
    "negated": lambda c: tuple(-0.01 * each for each in kronecker(c)),
    "difference": lambda c: (
        kronecker(c)[0] - OPERATORS["ggn"](c)[0] / 9,
        kronecker(c)[1] - reference.ggn_matrix(c) / 9,
    ),
    "sum()": lambda c: tuple(map(sum, zip(*(OPERATORS[name](c) for name in ("diagonal", "kronecker", "fisher"))))),
}
SAVED = ["diagonals", "kroneckers", "three", "scaled", "negated"]


def second(case):
    """Another task, with a copy of the model that has moved on."""
    case = copy.deepcopy(case)
    case.x, case.y = torch.randn_like(case.x), case.y.flip(0)
    case.model[0].weight.data.mul_(1.5)
    return case


@pytest.mark.parametrize("name", COMBINED)
def test_a_combination_is_a_full_operator(name, case):
    (op, matrix), vector = COMBINED[name](case), case.x.new_empty(44).normal_()
    inverse, spectrum = (matrix + torch.eye(44).to(matrix)).inverse(), torch.linalg.eigvalsh(matrix).flip(0)
    dense.close(dense.matrix(op), matrix)
    dense.close(op.solve(vector, 1.0), inverse @ vector, 1e-8)
    dense.close(op.diagonal(), matrix.diagonal())
    dense.close(op.trace(), matrix.trace())
    torch.testing.assert_close(op.eigenpairs(3)[0], spectrum[:3], rtol=1e-9, atol=1e-12)
    nodes, weights = op.spectral_density(44, 2)
    assert spectrum[-1] - 1e-9 < nodes[0] and nodes[-1] < spectrum[0] + 1e-9 and abs(weights.sum() - 1) < 1e-9
    assert op.sample(2, 1.0).shape == (2, 44)
    jacobian = reference.ggn_parts(case)[0].view(7, 4, 44)
    dense.close(op.predictive_variance(case.model, case.x, 1.0), jacobian @ inverse @ jacobian.mT, 1e-8)
    grads = reference.fisher_root(case) * 7**0.5
    scores = backjac.self_influence(case.model, case.loss, (case.x, case.y), curvature=op, damping=1.0)
    dense.close(scores, (grads @ inverse @ grads.T).diagonal(), 1e-8)
    if name in SAVED:
        dense.close(op.eigenvalues(), spectrum)
        dense.close(op.logdet(1.0), -inverse.logdet())
    else:
        with pytest.raises(UnsupportedError, match="only by its products"):
            op.logdet(1.0)


@pytest.mark.parametrize("name", SAVED)
def test_a_combination_of_stored_operators_is_saved(name, case):
    (op, matrix), file = COMBINED[name](case), io.BytesIO()
    assert type(op) is {"diagonals": Diagonal, "scaled": Kronecker, "negated": Kronecker}.get(name, StoredSum)
    torch.save(op.state_dict(), file)
    state, other = torch.load(io.BytesIO(file.getvalue()), weights_only=True), 3 * op
    other.load_state_dict(state)
    for loaded in other, type(op).from_state_dict(state), op:
        dense.close(dense.matrix(loaded), matrix)
        dense.close(loaded.eigenvalues(), torch.linalg.eigvalsh(matrix).flip(0))


@pytest.mark.parametrize("weight", [2, np.float32(2), torch.tensor(2.0)])
def test_a_multiple_of_corrected_eigenvalues(weight, case):
    op = dense.build(Kronecker, case, kind="ggn", ekfac=True)
    dense.close((weight * op).trace(), 2 * reference.ggn_matrix(case).trace())
    dense.close(dense.matrix(op * weight), 2 * dense.matrix(op))


def test_a_sum_follows_the_model_but_not_a_state_loaded_into_its_term(case):
    (stored, matrix), narrow = kronecker(case), copy.deepcopy(case)
    total = stored + dense.build(GGN, case)
    stored.load_state_dict((2 * stored).state_dict())
    narrow.model, narrow.x = narrow.model.float(), narrow.x.float()
    dense.close(dense.matrix(dense.build(GGN, narrow) + stored), reference.ggn_matrix(case) + 2 * matrix, 1e-6)
    case.model[0].weight.data.mul_(2)
    dense.close(dense.matrix(total), matrix + reference.ggn_matrix(case))


@pytest.mark.parametrize("kind", [GGN, Kronecker, Diagonal])
@pytest.mark.parametrize("params", [["2.bias"], ["4.bias", "2.bias"], ["2.bias", "0.bias"], ["2.bias", "2.weight"]])
def test_operators_on_other_parameters_are_refused(params, kind, case):
    case.model.extend([nn.Tanh(), nn.Linear(4, 4).to(case.x)])
    with pytest.raises(ValueError, match="same parameters"):
        dense.build(kind, case, params=["2.bias", "4.bias"]) + dense.build(kind, case, params=params)


def test_parameters_without_names_are_told_apart(case):
    case.model.extend([nn.Tanh(), nn.Linear(4, 4).to(case.x)])
    first, last = (GGN(lambda x: case.model(x), case.loss, (case.x, case.y), [case.model[i].bias]) for i in (2, 4))
    dense.close(dense.matrix(last + dense.build(GGN, case, params="4.bias")), 2 * reference.ggn_matrix(case)[-4:, -4:])
    with pytest.raises(ValueError, match="same parameters"):
        first + last


@pytest.mark.parametrize(
    ("combine", "error", "match"),
    [
        (lambda op: op + 0.1, TypeError, "damping="),
        (lambda op: op * op, TypeError, "use @"),
        (lambda op: torch.ones(44) * op, TypeError, "use @"),
        (lambda op: torch.ones((), requires_grad=True) * op, TypeError, r"weight \* \(op @ v\)"),
        (lambda op: op * torch.inf, ValueError, "finite"),
    ],
)
def test_other_arithmetic_is_refused(combine, error, match, case):
    with pytest.raises(error, match=match):
        combine(dense.build(GGN, case))
